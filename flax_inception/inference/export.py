"""A model as a file that runs without this package."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

import jax
import jax.numpy as jnp

from ..compiler.plain import plain
from ..errors import UserError
from ..runtime import check_not_forked
from ..weights.atomic import Recogniser, replacing
from ..weights.file import write_state_dict
from ..weights.stored import preprocessing_to_json
from ..weights.unstated import require_stated
from .export_onnx import is_our_onnx, to_onnx
from .model import Model, check_model

Format = Literal["safetensors", "stablehlo", "onnx"]

VERSION = 2  # of the description beside a program
PLATFORMS = ("cpu", "cuda", "tpu")


def export(
    model: Model, path: str | os.PathLike[str], format: Format, *, self_contained: bool = False
) -> list[Path]:
    """Write a model as a file that runs without this package.

    Args:
        model: a `Model`.
        path: the file. Only an earlier export of the same format is replaced.
        format: "stablehlo" and "onnx" hold the plain float32 network, from any number of
            preprocessed images to logits, with the labels and preprocessing in `path` + ".json".
            "safetensors" is PyTorch's state dict, with both in its metadata.
        self_contained: for ONNX, put the normalisation and the labels in the graph. It then takes
            uint8 pixels, and also gives `probabilities` and the likeliest `label`.

    Returns:
        The files written.

    Example:
        fi.export(model, "pets.onnx", "onnx", self_contained=True)
    """
    check_model(model, "export")
    if self_contained and format != "onnx":
        raise UserError(f"Only an onnx file can be self-contained, and not {format}.")
    if format == "safetensors":
        write_state_dict(path, model.to_stored())
        return [Path(path)]
    if format not in _FORMATS:
        raise UserError(f"Unknown format {format!r}. Choose safetensors, stablehlo or onnx.")

    check_not_forked()
    convert, ours = _FORMATS[format]
    if self_contained:
        require_stated(model.preprocessing)
        convert = partial(to_onnx, self_contained=True)
    beside = Path(f"{os.fspath(path)}.json")
    # Both drafts are complete before either takes its place.
    with replacing(beside, _is_our_description) as description, replacing(path, ours) as program:
        with plain():
            program.write_bytes(convert(model))
        # A byte of a name that was not UTF-8 becomes JSON's own escape.
        text = _describe(model, format, self_contained)
        description.write_text(text, encoding="utf-8", errors="backslashreplace")
    return [Path(path), beside]


def _to_stablehlo(model: Model) -> bytes:
    shape = (*jax.export.symbolic_shape("batch"), *model.preprocessing.shape)
    forward = jax.jit(partial(model.module.apply, model.variables))
    exporter = jax.export.export(forward, platforms=PLATFORMS)
    with jax.default_matmul_precision("highest"):  # or a GPU or TPU rounds float32 products
        return bytes(exporter(jax.ShapeDtypeStruct(shape, jnp.float32)).serialize())


def _is_our_stablehlo(path: Path) -> bool:
    exported = jax.export.deserialize(bytearray(path.read_bytes()))
    (images,) = exported.in_avals
    found = exported.fun_name, exported.platforms, images.ndim, str(images.shape[0])
    return found == ("apply", PLATFORMS, 4, "batch")


_FORMATS: dict[str, tuple[Callable[[Model], bytes], Recogniser]] = {
    "stablehlo": (_to_stablehlo, _is_our_stablehlo),
    "onnx": (to_onnx, is_our_onnx),
}


def _is_our_description(path: Path) -> bool:
    keys = {"version", "format", "input_shape", "preprocessing", "labels", "wordnet_ids"}
    return json.loads(path.read_bytes()).keys() - {"self_contained"} == keys


def _describe(model: Model, format: Format, self_contained: bool) -> str:
    description = {
        "version": VERSION,
        "format": format,
        "input_shape": [None, *model.preprocessing.shape],
        "preprocessing": preprocessing_to_json(model.preprocessing),
        "labels": model.labels,
        "wordnet_ids": model.wordnet_ids,
    }
    if self_contained:
        description["self_contained"] = True
    return json.dumps(description, indent=1, ensure_ascii=False) + "\n"
