"""Files with the keys and shapes of the 2015 network, whose own file is on no package index."""

from collections import OrderedDict

import numpy as np
from safetensors.numpy import load_file

from flax_inception.weights.pretrained import tag_file


def trained_state():
    """torchvision's ImageNet weights, with the head widened to 1,008 classes."""
    state = load_file(tag_file("inception_v3.tv_in1k"))
    state = {k: v for k, v in state.items() if not ("AuxLogits" in k or "num_batches" in k)}
    for key in "fc.weight", "fc.bias":
        state[key] = np.concatenate([state[key], -state[key][:8]])
    return state


def random_state():
    random, state = np.random.default_rng(0), {}
    for key, value in trained_state().items():
        if value.ndim > 1:
            value = random.standard_normal(value.shape, np.float32) * (2 / value[0].size) ** 0.5
        elif key.endswith(("weight", "var")):
            value = random.uniform(0.7, 1.3, value.shape)
        else:
            value = random.normal(0, 0.1, value.shape)
        state[key] = value.astype(np.float32)
    return state


def save(state, path):
    """In the format before PyTorch 1.6, as the 2015 file is."""
    import torch

    tensors = OrderedDict((key, torch.from_numpy(value)) for key, value in state.items())
    torch.save(tensors, path, _use_new_zipfile_serialization=False)
    return path
