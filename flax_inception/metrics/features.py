"""The 2015 Inception network, from images to the features that the metrics read."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..errors import UserError
from ..inference.bulk import batch_size
from ..inference.compile import Compiled
from ..layers import activations
from ..models.inception_v3 import InceptionV3
from ..runtime import cores
from ..weights.checksums import checksum
from ..weights.fid import default_file, read_variables
from ..weights.recognise import FID_CLASSES
from .inputs import Reader
from .pixels import ValueRange, as_pixels, checked_range
from .resize import SIZE, Resize, check_resize, resize_batch, resize_into

Precision = Literal["float32", "bfloat16"]
Weights = str | os.PathLike[str] | None
Features = dict[str, Any]

WIDTHS = {"pool": 2048, "spatial": 17 * 17 * 7, "logits": FID_CLASSES}


class Settings(NamedTuple):
    """What two sets' features must share. A field is None where another tool's file omits it."""

    resize: str | None = None
    weights: str | None = None  # the SHA-256 of the variables, whatever file held them
    precision: str | None = None


class FeatureNetwork(nn.Module):
    """Takes Inception-v3's variables, and gives the features of `WIDTHS` side by side."""

    def __call__(self, x: Array) -> Array:
        network = InceptionV3(FID_CLASSES, fid_pools=True, parent=None)
        layers = activations(network, self.variables, x)
        pool = layers["embedding"].astype(jnp.float32)
        spatial = layers["Mixed_6d.branch1x1"][..., :7].reshape(len(x), WIDTHS["spatial"])
        logits = pool @ self.variables["params"]["fc"]["kernel"]  # IS is defined without the bias
        return jnp.concatenate([pool, spatial, logits], 1, jnp.float32)


class FIDFeatures:
    """A pure function from images to their features, for your own `jit`, `pmap` or `shard_map`.

    It takes [..., H, W, 3] or [..., 3, H, W] images of any size, and gives a dict of float32
    arrays: `pool` [..., 2048], sFID's `spatial` [..., 2023], and the Inception Score's `logits`
    [..., 1008].

    Args:
        weights: a file of the 2015 network. By default it is downloaded, once.
        resize: "tensorflow", "pytorch" or "clean", after the tool to compare with.
        value_range: black and white in images that are not uint8, such as `(-1, 1)`. They are
            clipped and rounded to 256 levels, as saving them would.
        precision: "float32", or "bfloat16" to follow a trend sooner.

    Example:
        features = fi.FIDFeatures(value_range=(-1, 1))
        sample = jax.jit(lambda params, key: features(generate(params, key)))
    """

    def __init__(
        self,
        weights: Weights = None,
        resize: Resize = "tensorflow",
        *,
        value_range: ValueRange | None = None,
        precision: Precision = "float32",
    ) -> None:
        check_resize(resize)
        if precision not in ("float32", "bfloat16"):
            raise UserError(f"precision is float32 or bfloat16, not {precision!r}.")
        self.resize, self.value_range = resize, checked_range(value_range)
        path = default_file() if weights is None else _existing(weights)
        self._compiled, digest = _load(path, path.stat().st_mtime_ns, precision)
        self.settings = Settings(resize, digest, precision)

    def __call__(self, images: Any) -> Features:
        pixels = jnp.asarray(as_pixels(images, self.value_range))
        leading, image = pixels.shape[:-3], pixels.shape[-3:]
        rows = self._compiled(resize_batch(pixels.reshape(math.prod(leading), *image), self.resize))
        return _split(rows.reshape(*leading, rows.shape[-1]))

    def stream(self, readers: Iterator[Reader]) -> Iterator[Features]:
        """The features of each batch. Threads decode and resize one while the last one runs."""
        size = batch_size(SIZE, crops=1)

        def fill(out: np.ndarray, read: Reader) -> None:
            resize_into(out, read(), self.resize)

        running = []
        with ThreadPoolExecutor(cores()) as threads:
            while batch := list(islice(readers, size)):
                images = np.empty((size, SIZE, SIZE, 3), np.float32)
                images[len(batch) :] = 0  # a shorter batch would compile again
                list(threads.map(fill, images, batch))
                running.append((self._compiled.dispatch(images), len(batch)))
                if len(running) > 1:
                    yield _fetched(*running.pop(0))
        if running:
            yield _fetched(*running.pop())


def _fetched(rows: Array, count: int) -> Features:
    return _split(np.asarray(rows)[:count])


def _split(rows: Any) -> Features:
    ends = np.cumsum(list(WIDTHS.values())).tolist()
    return {
        name: rows[..., end - WIDTHS[name] : end] for name, end in zip(WIDTHS, ends, strict=True)
    }


def _existing(weights: Any) -> Path:
    if not (isinstance(weights, str | os.PathLike) and Path(weights).expanduser().is_file()):
        raise UserError(
            f"There is no weights file {weights!s:.200}. "
            "Name one, or leave the weights out to download them."
        )
    return Path(weights).expanduser().resolve()


@lru_cache(2)
def _load(path: Path, version: int, precision: Precision) -> tuple[Compiled, str]:
    """Kept, since a training loop scores again and again."""
    variables = read_variables(path)
    return Compiled(FeatureNetwork(), variables, precision), checksum(variables)
