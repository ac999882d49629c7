"""A user's module of stock Flax layers, and the same network in PyTorch."""

import flax.linen as nn
import numpy as np

from flax_inception.data.preprocessing import Preprocessing
from flax_inception.layers.foreign import adapt
from tests.inference.small_models import LABELS, model_of


class Residual(nn.Module):
    @nn.compact
    def __call__(self, x):
        shared = nn.Conv(x.shape[-1], (3, 3), name="conv")
        return x + shared(nn.relu(shared(x)))


class Own(nn.Module):
    num_classes: int = len(LABELS)
    block: type = Residual

    @nn.compact
    def __call__(self, x, train):
        x = nn.Conv(4, (3, 3), name="stem")(x)
        x = nn.tanh(nn.BatchNorm(not train, momentum=0.9, name="norm")(x))
        x = nn.max_pool(self.block(name="block")(x), (2, 2), (2, 2))
        x = nn.Dropout(0.5, deterministic=not train)(x.reshape(len(x), -1))
        return nn.Dense(self.num_classes, name="fc")(x)


def own_model(**options):
    return model_of(adapt(Own(**options)), Preprocessing(8))


def in_pytorch(model):
    import torch

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.Conv2d(4, 4, 3, padding=1)

        def forward(self, x):
            return x + self.conv(self.conv(x).relu())

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.norm = torch.nn.Conv2d(3, 4, 3, padding=1), torch.nn.BatchNorm2d(4)
            self.block, self.fc = Block(), torch.nn.Linear(64, len(LABELS))

        def forward(self, x):
            x = torch.nn.functional.max_pool2d(self.block(self.norm(self.stem(x)).tanh()), 2)
            return self.fc(torch.nn.functional.dropout(x.flatten(1), 0.5, self.training))

    params, norm = model.variables["params"], model.variables["batch_stats"]["norm"]
    state = {"norm.running_mean": norm["mean"], "norm.running_var": norm["var"]}
    state |= {"norm.weight": params["norm"]["scale"], "norm.bias": params["norm"]["bias"]}
    for name, layer in {**params, "block.conv": params["block"]["conv"]}.items():
        if "kernel" in layer:
            kernel = layer["kernel"].reshape(4, 4, 4, -1) if name == "fc" else layer["kernel"]
            weight = kernel.transpose(3, 2, 0, 1)
            state[f"{name}.weight"] = weight.reshape(len(weight), -1) if name == "fc" else weight
            state[f"{name}.bias"] = layer["bias"]
    network = Network()
    network.load_state_dict({key: torch.tensor(np.array(value)) for key, value in state.items()})
    return network.eval()
