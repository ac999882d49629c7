"""Reading PyTorch's own objects: tensors, and the state dict in a checkpoint."""

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from ..errors import UserError
from .pth import REMEDY, Opaque
from .recognise import AVERAGE, StateDict, listed, networks_in

# Where scripts put the state dict in a checkpoint that holds several, in timm's order.
CHECKPOINT_ENTRIES = (
    "state_dict_ema",
    "model_ema",
    "state_dict",
    "model_state_dict",
    "model",
    "net",
)


def require(package: str, purpose: str) -> ModuleType:
    """Import an optional package, or say how to get it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        wanted = (
            "pretrainedmodels six" if package == "pretrainedmodels" else "'flax-inception[torch]'"
        )
        raise UserError(f"{purpose} needs {package}: pip install {wanted}") from error


def state_dict_in(checkpoint: Any) -> StateDict:
    """The tensors of a state dict, or of the one in a checkpoint. They may share its memory."""
    found = _state_dicts(checkpoint)
    if not found:
        return _without_network(checkpoint)
    names = list(found)
    averages = [name for name in names if AVERAGE.search(name)]
    names = averages or names  # as timm and torchvision's scripts evaluate them
    usual = ([n for n in names if n.rpartition(".")[2] == entry] for entry in CHECKPOINT_ENTRIES)
    names = next(filter(None, usual), names)
    if len(names) > 1:
        raise UserError(f"The checkpoint has several state dicts: {listed(names)}. Pass just one.")
    return {key: to_numpy(value) for key, value in found[names[0]].items()}


def to_numpy(tensor: Any) -> np.ndarray:
    """A tensor on any device as an array, which may share its memory."""
    if not hasattr(tensor, "detach"):
        return np.asarray(tensor)
    if tensor.is_meta or tensor.is_quantized or tensor.is_sparse:
        raise UserError("Meta, quantised and sparse tensors do not convert. Pass float weights.")
    narrow = tensor.is_floating_point() and tensor.element_size() < 4  # numpy has no bfloat16
    return (tensor.float() if narrow else tensor).numpy(force=True)


def _tensors(entries: Mapping[Any, Any]) -> dict[str, Any]:
    return {k: v for k, v in entries.items() if isinstance(k, str) and hasattr(v, "shape")}


def _state_dicts(value: Any, path: tuple[str, ...] = ()) -> dict[str, dict[str, Any]]:
    """The tensors of each mapping that holds a known network, by its place in the checkpoint."""
    if isinstance(value, list | tuple) and not path:  # torch.save((weights, optimiser), path)
        value = dict(enumerate(value))
    if not isinstance(value, Mapping) or len(path) > 3:
        return {}
    tensors = _tensors(value)
    if networks_in({key: tensor.shape for key, tensor in tensors.items()}):
        unused = tensors.get("n_averaged", 1) == 0  # an average of nothing is the initial weights
        return {} if unused and path else {".".join(path): tensors}
    inner = (_state_dicts(entry, (*path, str(name))) for name, entry in value.items())
    return {name: state for found in inner for name, state in found.items()}


def _without_network(checkpoint: Any) -> StateDict:
    """The likeliest state dict, for the message that lists its keys; or why there is none."""
    entries = checkpoint if isinstance(checkpoint, Mapping) else {"model": checkpoint}
    for value in [*map(entries.get, CHECKPOINT_ENTRIES), *entries.values(), entries]:
        if isinstance(value, Mapping) and (tensors := _tensors(value)):
            return tensors
    if objects := [value.name for value in entries.values() if isinstance(value, Opaque)]:
        raise UserError(
            f"The file holds a Python object ({objects[0]!r}) in place of a state dict, and "
            f"loading that could run code. {REMEDY}"
        )
    others = f" of {listed(list(map(str, entries)))}" if entries is checkpoint else ""
    raise UserError(
        f"Expected a PyTorch state dict, but got a {type(checkpoint).__name__}{others}."
    )
