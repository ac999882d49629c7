"""Reading PyTorch's own objects: tensors, checkpoints and the files of `torch.save`."""

import argparse
import importlib
import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ..data.preprocessing import Preprocessing
from ..errors import UserError
from .recognise import StateDict, listed

# Where training scripts put the state dict in a checkpoint that holds several, by preference.
CHECKPOINT_ENTRIES = ("state_dict", "model_state_dict", "model", "net")


def require(package: str, purpose: str) -> ModuleType:
    """Import an optional package, or say how to get it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        wanted = (
            "pretrainedmodels six" if package == "pretrainedmodels" else "'flax-inception[torch]'"
        )
        raise UserError(f"{purpose} needs {package}: pip install {wanted}") from error


def read_pth(path: Path) -> StateDict:
    """The state dict in a file of `torch.save`. Only data is read: no code in the file runs."""
    torch = require("torch", f"Reading {path}")
    # Checkpoints often keep their script's arguments, and a score as a numpy number.
    numbers: list[np.number] = [np.float32(0), np.float64(0), np.int64(0)]
    harmless = [argparse.Namespace, np.dtype, *(type(number.dtype) for number in numbers)]
    scalar = numbers[0].__reduce__()[0]
    harmless += [scalar, (scalar, "numpy.core.multiarray.scalar")]
    try:
        with (
            torch.serialization.safe_globals(harmless),
            warnings.catch_warnings(action="ignore"),
            path.open("rb") as file,
        ):
            saved = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise nearly anything
        refused = re.search(r"GLOBAL ([\w.]+)", str(error))
        cause = (
            f"holds a Python object ({refused[1]}), and loading that could run code"
            if refused and isinstance(error, pickle.UnpicklingError)
            else "is damaged, or is no state dict (TorchScript is not read)"
        )
        raise UserError(
            f"{path} {cause}. Save only the weights: torch.save(model.state_dict(), path)."
        ) from error
    return state_dict_in(saved)


def state_dict_in(checkpoint: Any) -> StateDict:
    """A state dict as numpy arrays, from itself or from a checkpoint that wraps it."""
    if _is_state_dict(checkpoint):
        return {key: to_numpy(value) for key, value in checkpoint.items()}
    entries = checkpoint if isinstance(checkpoint, Mapping) else {}
    found = [name for name, entry in entries.items() if _is_state_dict(entry)]
    chosen = [name for name in CHECKPOINT_ENTRIES if name in found][:1] or found
    if len(chosen) == 1:
        return state_dict_in(entries[chosen[0]])
    if found:
        raise UserError(f"The checkpoint has several state dicts: {listed(found)}. Pass just one.")
    others = [str(name) for name, entry in entries.items() if not hasattr(entry, "shape")]
    raise UserError(
        f"Expected a PyTorch state dict, but got a {type(checkpoint).__name__}"
        + (f" whose entries {listed(others)} are not tensors." if others else " without one.")
    )


def to_numpy(tensor: Any) -> np.ndarray:
    """A tensor on any device as an array, which may share its memory."""
    if not hasattr(tensor, "detach"):
        return np.asarray(tensor)
    if tensor.is_meta or tensor.is_quantized or tensor.is_sparse:
        raise UserError("Meta, quantised and sparse tensors do not convert. Pass float weights.")
    narrow = tensor.is_floating_point() and tensor.element_size() < 4  # numpy has no bfloat16
    return (tensor.float() if narrow else tensor).numpy(force=True)


def timm_preprocessing(settings: Mapping[str, Any]) -> Preprocessing:
    """The preprocessing that one of timm's `pretrained_cfg` describes."""
    return Preprocessing(
        settings["input_size"][-1],
        settings["crop_pct"],
        settings["interpolation"],
        tuple(settings["mean"]),
        tuple(settings["std"]),
    )


def _is_state_dict(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and len(value) > 0
        and all(isinstance(key, str) and hasattr(entry, "shape") for key, entry in value.items())
    )
