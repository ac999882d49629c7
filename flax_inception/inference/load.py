"""Opening a model from any of its stored forms, and moving it to and from PyTorch."""

import difflib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import flax.linen as nn

from ..data.preprocessing import Preprocessing
from ..errors import UserError
from ..weights.file import read_file
from ..weights.pretrained import TAGS, read_tag
from ..weights.pytorch import state_dict_in
from ..weights.run import DESCRIPTION, is_run, read_run
from ..weights.state_dict import from_state_dict
from ..weights.stored import StoredModel
from ..weights.twins import from_module, to_twin
from .model import Model, check_model


def load(source: str | os.PathLike[str], module: nn.Module | None = None) -> Model:
    """Open a pretrained tag, a run folder or a weights file.

    `module` is needed only for a model that was trained with a Flax module of your own.
    """
    return Model.from_stored(_read(source), module)


def from_torch(
    source: Any,
    *,
    labels: Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
    transform_input: bool = False,
) -> Model:
    """Convert a PyTorch module, state dict or checkpoint. `.module` takes its numbers, as NHWC.

    Without `labels` and `preprocessing`, the model gets those of its architecture's released
    weights. A module knows its own `transform_input`; a state dict has to be told.
    """
    if hasattr(source, "state_dict"):
        stored = from_module(source, preprocessing)
        if transform_input and "transform_input" not in stored.options:
            raise UserError("This module does not transform its input. Pass its state dict.")
    else:
        stored = from_state_dict(state_dict_in(source), preprocessing, transform_input)
    if labels is not None:
        if len(labels) != len(stored.labels):
            raise UserError(f"Got {len(labels)} labels for a head of {len(stored.labels)} classes.")
        stored = replace(stored, labels=tuple(map(str, labels)), wordnet_ids=None)
    return Model.from_stored(stored)


def to_torch(model: Model) -> Any:
    """The model's PyTorch twin, in evaluation mode, with a copy of its weights."""
    check_model(model, "to_torch")
    return to_twin(model.to_stored())


def _read(source: str | os.PathLike[str]) -> StoredModel:
    if not isinstance(source, str | os.PathLike):
        raise UserError(
            f"load takes a tag or a path, not a {type(source).__name__}. "
            "from_torch takes PyTorch's modules and state dicts."
        )
    if isinstance(source, str) and (tag := source.removeprefix("timm/")) in TAGS:
        return read_tag(tag)
    path = Path(source).expanduser()
    if path.is_file():
        return read_file(path)
    if is_run(source):
        return read_run(source)
    if path.is_dir():
        raise UserError(
            f"{path} is a folder, but not a training run: it has no {DESCRIPTION}. "
            "Name a run folder, or a weights file."
        )
    nearest = difflib.get_close_matches(str(source), TAGS, n=1)
    raise UserError(
        f"There is no file, run folder or pretrained tag named {str(source)!r}. "
        + (f"Did you mean {nearest[0]}? " if nearest else "")
        + f"The tags are {', '.join(TAGS)}."
    )
