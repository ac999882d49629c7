"""Opening a model from wherever it is stored, and moving it to and from PyTorch."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np

from ..data.preprocessing import Preprocessing
from ..errors import UserError
from ..weights.file import read_file
from ..weights.labels import Labels, as_labels
from ..weights.port import from_checkpoint, from_tag
from ..weights.pretrained import TAGS
from ..weights.run import DESCRIPTION, is_run, read_run
from ..weights.stored import StoredModel
from ..weights.torch_modules import check_computes_as_reference, from_module, to_module
from ..weights.unstated import restated
from .model import Model, check_model
from .transfer import with_channels, with_classes

Stated = Preprocessing | Mapping[str, Any] | None


def load(
    source: str | os.PathLike[str],
    module: nn.Module | None = None,
    *,
    labels: Labels | None = None,
    preprocessing: Stated = None,
    num_classes: int | None = None,
    channels: int | None = None,
) -> Model:
    """Open a pretrained tag, a run folder or a weights file.

    Args:
        source: the tag or the path.
        module: needed only for a model that was trained with a Flax module of your own.
        labels: a list in the head's order, a `class_to_idx` mapping, a text or JSON file, or the
            folder of classes that torchvision's `ImageFolder` read.
        preprocessing: a whole `Preprocessing`, or a dict of only the fields to change, such as
            `{"size": 128, "mean": 0.5, "std": 0.5}`. The crop and filter then stay the model's.
        num_classes: if the head has another number, a new random head takes its place.
        channels: adapts the first convolution, and the normalisation, as timm's `in_chans` does.

    Returns:
        A `Model`. `labels` and `preprocessing` state what the source does not, or override it.

    Example:
        model = fi.load("inception_v3.tv_in1k", num_classes=5, channels=1)
    """
    stored = _read(source)
    if num_classes is None and channels is None:
        return Model.from_stored(_told(stored, labels, preprocessing), module)
    # A normalisation may be that of the weights as they were trained, or of the new channels.
    is_new = channels in _channels_of(preprocessing)
    model = Model.from_stored(_told(stored, None, None if is_new else preprocessing), module)
    model = model if channels is None else with_channels(model, channels)
    model = model if num_classes is None else with_classes(model, num_classes)
    if labels is None and not is_new:
        return model
    stored = _told(model.to_stored(), labels, preprocessing if is_new else None)
    return Model.from_stored(stored, model.module)


def from_torch(
    source: Any,
    *,
    labels: Labels | None = None,
    preprocessing: Stated = None,
    transform_input: bool = False,
) -> Model:
    """Convert a PyTorch module, state dict or checkpoint.

    Args:
        source: any of those, of an architecture that `create` has.
        labels, preprocessing: as in `load`.
        transform_input: torchvision's option. A module knows its own; a state dict has to be told.

    Returns:
        A `Model`, whose `.module` takes the same numbers as the PyTorch model, as NHWC.

    Example:
        model = fi.from_torch(torchvision.models.inception_v3(weights="DEFAULT"))
    """
    is_module = hasattr(source, "state_dict") and not isinstance(source, Mapping)
    stored = from_module(source) if is_module else from_checkpoint(source, None, transform_input)
    if transform_input and "transform_input" not in stored.options:
        raise UserError("This module does not transform its input. Pass its state dict.")
    model = Model.from_stored(stored := _told(stored, labels, preprocessing))
    if is_module:
        check_computes_as_reference(source, stored)
    return model


def to_torch(model: Model) -> Any:
    """Convert a model to PyTorch.

    Args:
        model: a `Model`, of an architecture that has a PyTorch reference.

    Returns:
        A `torch.nn.Module` in evaluation mode, with a copy of the weights.

    Example:
        module = fi.to_torch(fi.load("runs/pets"))
    """
    check_model(model, "to_torch")
    return to_module(model.to_stored())


def _told(stored: StoredModel, labels: Labels | None, preprocessing: Stated) -> StoredModel:
    if labels is not None:
        names = as_labels(labels)
        wordnet_ids = stored.wordnet_ids if names == stored.labels else None
        stored = replace(stored, labels=names, wordnet_ids=wordnet_ids)
    return replace(stored, preprocessing=restated(stored.preprocessing, preprocessing))


def _channels_of(preprocessing: Stated) -> list[int]:
    fields = preprocessing if isinstance(preprocessing, Mapping) else {}
    fields = vars(preprocessing) if isinstance(preprocessing, Preprocessing) else fields
    return [np.size(fields[name]) for name in ("mean", "std") if name in fields]


def _read(source: str | os.PathLike[str]) -> StoredModel:
    if not isinstance(source, str | os.PathLike):
        raise UserError(
            f"load takes a tag or a path, not a {type(source).__name__}. "
            "from_torch takes PyTorch's modules and state dicts."
        )
    if isinstance(source, str) and (tag := source.removeprefix("timm/")) in TAGS:
        return from_tag(tag)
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
