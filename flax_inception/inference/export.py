"""A model as a file that runs without this package."""

import json
import os
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Literal

import jax
import jax.numpy as jnp

from ..errors import UserError
from ..ops import plain
from ..weights.atomic import replacing
from ..weights.file import write_state_dict
from .export_onnx import to_onnx
from .model import Model, check_model

Format = Literal["safetensors", "stablehlo", "onnx"]

VERSION = 1  # of the description beside a program


def export(model: Model, path: str | os.PathLike[str], format: Format) -> list[Path]:
    """Write `model` to `path`, and return the files written.

    StableHLO and ONNX hold the plain float32 network with its weights, from any number of
    preprocessed images to logits; the labels and preprocessing go beside them, in `path` + ".json".
    `safetensors` is the state dict of the network's PyTorch twin, with both in its metadata.
    """
    check_model(model, "export")
    if format == "safetensors":
        write_state_dict(path, model.to_stored())
        return [Path(path)]
    if format not in _CONVERTERS:
        raise UserError(f"Unknown format {format!r}. Choose safetensors, stablehlo or onnx.")

    beside = Path(f"{os.fspath(path)}.json")
    # Both drafts are complete before either takes its place.
    with replacing(path) as program, replacing(beside) as description, plain():
        program.write_bytes(_CONVERTERS[format](model))
        description.write_text(_describe(model, format), encoding="utf-8")
    return [Path(path), beside]


def _to_stablehlo(model: Model) -> bytes:
    shape = (*jax.export.symbolic_shape("batch"), *model.preprocessing.shape)
    forward = jax.jit(partial(model.module.apply, model.variables))
    exporter = jax.export.export(forward, platforms=("cpu", "cuda", "tpu"))
    return bytes(exporter(jax.ShapeDtypeStruct(shape, jnp.float32)).serialize())


_CONVERTERS = {"stablehlo": _to_stablehlo, "onnx": to_onnx}


def _describe(model: Model, format: Format) -> str:
    description = {
        "version": VERSION,
        "format": format,
        "input_shape": [None, *model.preprocessing.shape],
        "preprocessing": asdict(model.preprocessing),
        "labels": model.labels,
        "wordnet_ids": model.wordnet_ids,
    }
    return json.dumps(description, indent=1, ensure_ascii=False) + "\n"
