"""The PyTorch twin of each network, and models from PyTorch's modules."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import UserError
from ..models import create
from . import labels
from .port import from_checkpoint
from .pytorch import require
from .state_dict import to_state_dict
from .stored import StoredModel

PACKAGES = {
    "lenet": "torch",
    "alexnet": "torchvision",
    "vgg16": "torchvision",
    "googlenet": "torch",
    "googlenet_bn": "torch",
    "googlenet_torchvision": "torchvision",
    "inception_v2": "pretrainedmodels",
    "inception_v3": "torchvision",
    "inception_v4": "timm",
    "inception_resnet_v2": "timm",
}
# What timm's, Lightning's, torchvision's and pretrainedmodels' modules, and users' own, say.
ATTRIBUTES = (
    *("pretrained_cfg", "hparams", "transform_input"),
    *("input_size", "input_space", "mean", "std"),
    *labels.ENTRIES,
)


def has_twin(stored: StoredModel) -> bool:
    return stored.architecture in PACKAGES


def to_module(stored: StoredModel) -> Any:
    """The twin as a `torch.nn.Module` in evaluation mode, with a copy of the model's weights."""
    if not has_twin(stored):
        raise UserError(
            f"This {stored.architecture or 'model'} has no twin in PyTorch. "
            f"These have one: {', '.join(PACKAGES)}. "
            "In Python, `compare(model, torch_module)` takes a twin of your own."
        )
    torch = require("torch", "A PyTorch twin")
    state = to_state_dict(stored)
    twin = _empty_twin(stored)
    tensors = {key: torch.from_numpy(np.array(value, order="C")) for key, value in state.items()}
    twin.load_state_dict(tensors, strict=True, assign=True)
    return twin.eval()


def from_module(module: Any) -> StoredModel:
    """The model in a `torch.nn.Module`, with the settings and the class names that it carries."""
    attributes: dict[str, Any] = {}
    for layer in module.modules():  # the outermost first
        carried = {
            name: value for name in ATTRIBUTES if (value := getattr(layer, name, None)) is not None
        }
        attributes = carried | attributes
    attributes["transform_input"] = bool(attributes.get("transform_input"))
    stored = from_checkpoint({"state_dict": module.state_dict(), **attributes})
    if any(type(layer).__name__.startswith("FIDInception") for layer in module.modules()):
        stored.options["fid_pools"] = True  # pytorch-fid's blocks, or ours
    return replace(stored, options=stored.options | _dropout_options(module))


def evaluation_copy(module: Any, dtype: Any) -> Any:
    """A copy of a user's module on the CPU, to run without changing the original."""
    torch = require("torch", "Running a PyTorch module")
    wrappers = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
    while isinstance(module, wrappers) or hasattr(module, "_orig_mod"):
        module = next(module.children())
    return copy.deepcopy(module).to("cpu", dtype).eval()


def _dropout_options(module: Any) -> dict[str, float]:
    """The rates of the classifier's dropout and, in GoogLeNet, of the auxiliary heads'."""
    return {
        "aux_dropout" if name.endswith(("aux1.dropout", "aux2.dropout")) else "dropout": layer.p
        for name, layer in module.named_modules()
        if type(layer).__name__ == "Dropout"
    }


def check_computes_as_reference(module: Any, stored: StoredModel) -> None:
    """Weights cannot show a changed padding, activation or epsilon, but one image does."""
    torch = require("torch", "Running a PyTorch module")
    height, width, channels = stored.preprocessing.shape
    image = torch.randn(1, channels, height, width, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = to_module(stored).float()(image)
        try:
            actual = _without_probabilities(evaluation_copy(module, torch.float32))(image)
            actual = actual[0] if isinstance(actual, tuple) else actual
            tolerance = 1e-4 * float(expected.nan_to_num().abs().max())
            torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
        except (AssertionError, RuntimeError) as error:
            raise UserError(
                f"This module has the weights of {stored.architecture}, but does not give its "
                f"logits on a {height}x{width} image. `from_torch(module.state_dict())` takes the "
                "weights alone, and `compare(model, module)` then shows which layer differs."
            ) from error


def _without_probabilities(module: Any) -> Any:
    """Heads often end in the function that `predict` applies to their logits."""
    nn = require("torch", "Running a PyTorch module").nn
    for head in module.modules():
        if isinstance(head, nn.Sequential) and len(head) > 1 and isinstance(head[-2], nn.Linear):
            kinds = nn.Sigmoid if head[-2].out_features == 1 else nn.Softmax | nn.LogSoftmax
            if isinstance(head[-1], kinds):
                head[-1] = nn.Identity()
    return module


def _empty_twin(stored: StoredModel) -> Any:
    torch = require("torch", "A PyTorch twin")
    from . import torch_networks

    architecture = str(stored.architecture)
    network: Any = create(architecture, **stored.options)
    classes = network.num_classes
    package = require(PACKAGES[architecture], f"The PyTorch twin of {architecture}")
    inception = {
        "aux_logits": stored.options.get("aux_heads", False),
        "transform_input": stored.options.get("transform_input", False),
        "init_weights": False,
    }
    with torch.device("meta"):  # no memory and no random numbers for weights that are replaced
        match architecture:
            case "lenet":
                twin = torch_networks.lenet(classes)
            case "alexnet" | "vgg16":
                twin = package.models.get_model(architecture, num_classes=classes)
            case "googlenet_torchvision" if network.width == 1 and not network.small_images:
                twin = package.models.googlenet(num_classes=classes, **inception)
            case "googlenet" | "googlenet_bn" | "googlenet_torchvision":
                twin = torch_networks.TorchGoogLeNet(network)
            case "inception_v3" if network.fid_pools:
                from .torch_fid import fid_inception_v3

                twin = fid_inception_v3(num_classes=classes, **inception)
            case "inception_v3":
                twin = package.models.inception_v3(num_classes=classes, **inception)
            case "inception_v2":
                twin = package.bninception(classes, pretrained=None)
                twin.global_pool = torch.nn.AdaptiveAvgPool2d(1)  # its own fits only 224 pixels
            case _:
                twin = package.create_model(architecture, num_classes=classes)
        stem = next(layer for layer in twin.modules() if isinstance(layer, torch.nn.Conv2d))
        stem.in_channels = stored.preprocessing.shape[-1]
        stem.weight = torch.nn.Parameter(
            torch.empty(stem.out_channels, stem.in_channels, *stem.kernel_size)
        )
    return twin
