"""Weights files: ours, and those that PyTorch's users have.

Ours are safetensors, in Flax's layout or in PyTorch's, with the rest of the model as JSON in the
metadata. docs/porting.md describes the format.
"""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors import SafetensorError
from safetensors.numpy import save_file

from ..data.provenance import Provenance
from ..errors import UserError
from .atomic import replacing
from .checksums import checked_json, checksum, with_checksum
from .containers import read_container
from .labels import ClassNumbers
from .port import from_checkpoint
from .state_dict import as_in_reference, filled, to_state_dict
from .stored import StoredModel, preprocessing_from_json, preprocessing_to_json

VERSION = 2
METADATA_KEY = "flax_inception"
MAX_METADATA = 99_000_000  # bytes: safetensors reads headers up to 100 MB, the tensors' list too


def write_file(path: str | os.PathLike[str], stored: StoredModel) -> None:
    """Write the whole model, with each variable under its path."""
    _write(path, stored, "flax", flatten_dict(stored.variables, sep="/"))


def write_state_dict(path: str | os.PathLike[str], stored: StoredModel) -> None:
    """Write the PyTorch model's state dict. `read_file` opens it as the same model."""
    _write(path, as_in_reference(stored), "pt", to_state_dict(stored))


def read_file(path: Path) -> StoredModel:
    """The model in a file of ours, or in a safetensors or `torch.save` file of a state dict."""
    content, metadata = read_container(path)
    if METADATA_KEY not in metadata:
        # Other programs keep settings such as id2label in the metadata, as JSON.
        return from_checkpoint(_json_entries(metadata) | content if metadata else content, path)
    name = f"The metadata of {path}"
    with checked_json(metadata[METADATA_KEY], name, "version", VERSION) as fields:
        stored = _described(fields)
        if fields["version"] > 1 and fields["tensors_checksum"] != checksum(content):
            raise UserError(
                f"{path} is damaged or was edited: its tensors do not match their checksum. "
                "Copy or save it again."
            )
        if metadata.get("format") == "pt":
            return filled(stored, content)
        return replace(stored, variables=unflatten_dict(content, sep="/"))


def is_model_file(path: Path) -> bool:
    """Whether we wrote it. The header starts with the metadata, so a damaged one counts too."""
    with path.open("rb") as file:
        start = file.read(256)
    return start[8:9] == b"{" and f'"{METADATA_KEY}":'.encode() in start


def _write(
    path: str | os.PathLike[str], stored: StoredModel, layout: str, arrays: Mapping[str, Any]
) -> None:
    # safetensors copies an array's memory as it lies, so a transposed view must be laid out first.
    arrays = {key: np.asarray(value, order="C") for key, value in arrays.items()}
    fields = _description(stored) | {"tensors_checksum": checksum(arrays)}
    description = json.dumps(with_checksum(fields))
    if len(json.dumps(description)) > MAX_METADATA:
        raise UserError(
            f"Cannot write {path}: the record of its {len(stored.trained_on.digests):,} training "
            "images is more than a safetensors header holds. Keep the run folder as the model."
        )
    with replacing(path, ours=is_model_file) as draft:
        try:
            save_file(arrays, draft, {"format": layout, METADATA_KEY: description})
        except SafetensorError as error:
            raise UserError(f"Cannot write {path}: {error}") from error


def _description(stored: StoredModel) -> dict[str, Any]:
    preprocessing = preprocessing_to_json(stored.preprocessing)
    return {
        "version": VERSION,
        "architecture": stored.architecture,
        "options": stored.options,
        "preprocessing": preprocessing,
        **({} if preprocessing else {"unstated": asdict(stored.preprocessing)}),
        "labels": stored.labels,
        "labels_stated": not isinstance(stored.labels, ClassNumbers),
        "wordnet_ids": stored.wordnet_ids,
        "batches_tracked": stored.batches_tracked,
        "trained_on": stored.trained_on.to_json(),
    }


def _described(fields: Mapping[str, Any]) -> StoredModel:
    """The model that `_description` describes, in this version or the first, without variables."""
    labels, wordnet_ids = tuple(fields["labels"]), fields["wordnet_ids"]
    numbers = ClassNumbers.up_to(len(labels))
    # In version 1, numbers are names only if a run took them from its class folders.
    stated = fields.get("labels_stated", labels != numbers or bool(fields["trained_on"]))
    return StoredModel(
        fields["architecture"],
        dict(fields["options"]),
        {},
        preprocessing_from_json(fields["preprocessing"] or fields["unstated"]),
        labels if stated else numbers,
        None if wordnet_ids is None else tuple(wordnet_ids),
        dict(fields["batches_tracked"]),
        Provenance.from_json(fields["trained_on"]),
    )


def _json_entries(metadata: Mapping[str, str]) -> dict[str, Any]:
    entries = {}
    for name, text in metadata.items():
        with suppress(ValueError):
            entries[name] = json.loads(text)
    return entries
