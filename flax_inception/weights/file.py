"""Weights files: ours, and those that PyTorch's users have.

Ours are safetensors, in Flax's layout or in PyTorch's, with the rest of the model as JSON in the
metadata. docs/porting.md describes the format.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ..data.preprocessing import Preprocessing
from ..errors import UserError
from .atomic import replacing
from .pytorch import read_pth, timm_preprocessing
from .recognise import StateDict
from .state_dict import as_in_twin, filled, from_state_dict, to_state_dict
from .stored import StoredModel, from_json

VERSION = 1
METADATA_KEY = "flax_inception"


def write_file(path: str | os.PathLike[str], stored: StoredModel) -> None:
    """Write the whole model, with each variable under its path."""
    _write(path, stored, "flax", flatten_dict(stored.variables, sep="/"))


def write_state_dict(path: str | os.PathLike[str], stored: StoredModel) -> None:
    """Write the state dict of the model's PyTorch twin. `read_file` opens it as the same model."""
    _write(path, as_in_twin(stored), "pt", to_state_dict(stored))


def read_file(path: Path) -> StoredModel:
    """The model in a file of ours, or in a safetensors or `torch.save` file of a state dict."""
    arrays, metadata = read_arrays(path)
    if METADATA_KEY not in metadata:
        return from_state_dict(arrays, _preprocessing_beside(path))
    empty = partial(StoredModel, variables={})
    stored = from_json(empty, metadata[METADATA_KEY], f"The metadata of {path}", "version", VERSION)
    if metadata.get("format") == "pt":
        return filled(stored, arrays)
    return replace(stored, variables=unflatten_dict(arrays, sep="/"))


def read_arrays(path: Path) -> tuple[StateDict, dict[str, str]]:
    """A file's arrays and metadata. Its first bytes tell its kind, whatever its name."""
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] == b"{":
        try:
            with safe_open(path, "numpy") as tensors:
                arrays = {key: tensors.get_tensor(key) for key in tensors.offset_keys()}
                return arrays, tensors.metadata() or {}
        except (SafetensorError, TypeError, AttributeError) as error:
            raise UserError(
                f"Cannot read {path}: {error}. If it is incomplete, copy or download it again."
            ) from error
    if start.startswith((b"PK", b"\x80")):  # a zip archive, or the bare pickle of older versions
        return read_pth(path), {}
    raise UserError(
        f"{path} is not a weights file: it starts with {start!r}. "
        "Give a safetensors file, or a state dict that torch.save wrote."
    )


def _write(
    path: str | os.PathLike[str], stored: StoredModel, layout: str, arrays: Mapping[str, Any]
) -> None:
    description = {"version": VERSION, **asdict(replace(stored, variables={}))}
    del description["variables"]
    # safetensors copies an array's memory as it lies, so a transposed view must be laid out first.
    arrays = {key: np.asarray(value, order="C") for key, value in arrays.items()}
    with replacing(path) as draft:
        try:
            save_file(arrays, draft, {"format": layout, METADATA_KEY: json.dumps(description)})
        except SafetensorError as error:
            raise UserError(f"Cannot write {path}: {error}") from error


def _preprocessing_beside(path: Path) -> Preprocessing | None:
    """What timm's config.json says, if `path` is the weights file of a timm repository."""
    config = path.with_name("config.json")
    if path.name not in ("model.safetensors", "pytorch_model.bin") or not config.is_file():
        return None
    try:
        settings = json.loads(config.read_bytes()).get("pretrained_cfg")
        return timm_preprocessing(settings) if settings else None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"Cannot read the preprocessing in {config}: {error!r}.") from error
