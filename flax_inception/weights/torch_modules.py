"""Each network as a PyTorch module, and models from PyTorch's modules."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import UserError
from ..models import ARCHITECTURES, create
from . import labels
from .port import from_checkpoint
from .pytorch import require
from .state_dict import to_state_dict
from .stored import StoredModel

# What timm's, Lightning's, torchvision's and pretrainedmodels' modules, and users' own, say.
ATTRIBUTES = (
    *("pretrained_cfg", "hparams", "transform_input"),
    *("input_size", "input_space", "mean", "std"),
    *labels.ENTRIES,
)


def has_reference(stored: StoredModel) -> bool:
    return bool(stored.architecture and ARCHITECTURES[stored.architecture].build)


def to_module(stored: StoredModel) -> Any:
    """The reference as a `torch.nn.Module` in evaluation mode, with a copy of the weights."""
    if not has_reference(stored):
        known = ", ".join(name for name, each in ARCHITECTURES.items() if each.build)
        raise UserError(
            f"This {stored.architecture or 'model'} has no reference in PyTorch. These have one: "
            f"{known}. In Python, `compare(model, torch_module)` takes a module of your own."
        )
    torch = require("torch", "A PyTorch model")
    state = to_state_dict(stored)
    module = _without_weights(stored)
    tensors = {key: torch.from_numpy(np.array(value, order="C")) for key, value in state.items()}
    module.load_state_dict(tensors, strict=True, assign=True)
    return module.eval()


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


def _without_weights(stored: StoredModel) -> Any:
    name = str(stored.architecture)
    architecture: Any = ARCHITECTURES[name]
    torch = require("torch", "A PyTorch model")
    require(architecture.package, f"The PyTorch model of {name}")
    with torch.device("meta"):  # no memory and no random numbers for weights that are replaced
        module = architecture.build(create(name, **stored.options))
        stem = module.get_submodule(architecture.stem.removesuffix(".weight"))
        stem.in_channels = stored.preprocessing.shape[-1]
        stem.weight = torch.nn.Parameter(
            torch.empty(stem.out_channels, stem.in_channels, *stem.kernel_size)
        )
    return module
