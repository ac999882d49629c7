"""A model as a file that runs without this package."""

import json
import os
from functools import partial
from pathlib import Path
from typing import Literal

import jax
import jax.numpy as jnp

from ..errors import UserError
from ..ops import plain
from ..runtime import check_not_forked
from ..weights.atomic import replacing
from ..weights.file import write_state_dict
from ..weights.stored import preprocessing_to_json
from .export_onnx import is_our_onnx, to_onnx
from .model import Model, check_model

Format = Literal["safetensors", "stablehlo", "onnx"]

VERSION = 2  # of the description beside a program
PLATFORMS = ("cpu", "cuda", "tpu")


def export(model: Model, path: str | os.PathLike[str], format: Format) -> list[Path]:
    """Write `model` to `path`, and return the files written.

    StableHLO and ONNX hold the plain float32 network with its weights, from any number of
    preprocessed images to logits; the labels and preprocessing go beside them, in `path` + ".json".
    `safetensors` is the state dict of the network's PyTorch twin, with both in its metadata.
    Only an earlier export of the same format is replaced.
    """
    check_model(model, "export")
    if format == "safetensors":
        write_state_dict(path, model.to_stored())
        return [Path(path)]
    if format not in _FORMATS:
        raise UserError(f"Unknown format {format!r}. Choose safetensors, stablehlo or onnx.")

    check_not_forked()
    convert, ours = _FORMATS[format]
    beside = Path(f"{os.fspath(path)}.json")
    # Both drafts are complete before either takes its place.
    with replacing(beside, _is_our_description) as description, replacing(path, ours) as program:
        with plain():
            program.write_bytes(convert(model))
        # A byte of a name that was not UTF-8 becomes JSON's own escape.
        text = _describe(model, format)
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


_FORMATS = {"stablehlo": (_to_stablehlo, _is_our_stablehlo), "onnx": (to_onnx, is_our_onnx)}


def _is_our_description(path: Path) -> bool:
    keys = {"version", "format", "input_shape", "preprocessing", "labels", "wordnet_ids"}
    return json.loads(path.read_bytes()).keys() == keys


def _describe(model: Model, format: Format) -> str:
    description = {
        "version": VERSION,
        "format": format,
        "input_shape": [None, *model.preprocessing.shape],
        "preprocessing": preprocessing_to_json(model.preprocessing),
        "labels": model.labels,
        "wordnet_ids": model.wordnet_ids,
    }
    return json.dumps(description, indent=1, ensure_ascii=False) + "\n"
