"""What a model accepts. Anything else gets a message here, since it would get a wrong answer."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from ..data.folders import image_files
from ..data.images import Picture
from ..data.preprocessing import Preprocessing
from ..data.sources import Pictures, Source
from ..errors import UserError

# One picture, open file or folder, any number of them, or a uint8 [N, H, W, C] array.
Images = Picture | BinaryIO | Iterable[Picture | BinaryIO] | Source

# How far outside the range of normalised pixels a batch may lie: Gaussian noise, as in timings and
# tests, must pass, and unnormalised 0 to 255 must not.
SLACK = 8


def as_source(images: Images) -> Source:
    """The pictures in order, each folder replaced by the images in it."""
    if isinstance(images, Source):
        return images
    single = isinstance(images, str | bytes | Image.Image) or hasattr(images, "read")
    one = single or not isinstance(images, Iterable)
    if not one and hasattr(images, "ndim") and np.asarray(images).dtype.kind not in "OUST":
        one = images.ndim < 4  # not an array of paths
    pictures: list[Picture] = []
    for item in [images] if one else images:  # type: ignore[union-attr]
        if isinstance(item, str | os.PathLike):
            pictures += _files(os.path.expanduser(item))  # noqa: PTH111 (keeps the spelling)
        elif hasattr(item, "read"):
            pictures.append(item.read())
        else:
            pictures.append(item if isinstance(item, bytes | Image.Image) else _pixels(item))
    return Pictures(pictures)


def check_batch(batch: Any, preprocessing: Preprocessing) -> Any:
    """`batch` as float32, if it could have come from `model.preprocess`, at any image size."""
    if not hasattr(batch, "__array__") and not isinstance(batch, jax.Array):
        raise UserError(f"Expected the array of model.preprocess, not a {type(batch).__name__}.")
    batch = batch if isinstance(batch, jax.Array) else np.asarray(batch)
    channels = preprocessing.shape[2]
    if not jnp.issubdtype(batch.dtype, jnp.floating):
        raise UserError(f"Expected normalised floats, not {batch.dtype}: use model.preprocess.")
    if batch.ndim == 4 and batch.shape[1] == channels != batch.shape[3]:
        raise UserError(
            f"A batch of shape {batch.shape} is channels-first (NCHW). "
            "Pass [N, H, W, C]: batch.transpose(0, 2, 3, 1)."
        )
    if batch.ndim != 4 or batch.shape[3] != channels or 0 in batch.shape[1:]:
        raise UserError(f"Expected a batch of shape [N, H, W, {channels}], not {batch.shape}.")
    batch = batch.astype(np.float32, copy=False)
    if batch.size and not isinstance(batch, jax.core.Tracer):
        _check_range(batch, preprocessing)
    return batch


def _check_range(batch: Any, preprocessing: Preprocessing) -> None:
    ends = (np.array([[0], [1]]) - preprocessing.mean) / preprocessing.std
    low, high = map(float, _extremes(batch) if isinstance(batch, jax.Array) else _ends(batch))
    if not ends.min() - SLACK <= low <= high <= ends.max() + SLACK:
        raise UserError(
            f"The batch's values run from {low:g} to {high:g}, but this model's normalised pixels "
            f"from {ends.min():.3g} to {ends.max():.3g}. For pixels of 0 to 255, pass them as "
            "uint8 to model.preprocess."
        )


def _ends(batch: Any) -> tuple[Any, Any]:
    return batch.min(), batch.max()


_extremes = jax.jit(_ends)


def _files(path: str) -> list[str]:
    if not Path(path).is_dir():
        return [path]  # if it is missing, it is named with the unreadable ones
    if files := list(image_files(path)):
        return files
    raise UserError(f"There are no images in the folder {path}.")


def _pixels(item: Any) -> np.ndarray:
    if not hasattr(item, "__array__"):
        raise UserError(
            f"An image is a path, a PIL image or a uint8 array, not a {type(item).__name__}."
        )
    array = np.asarray(item)
    if array.dtype != np.uint8:
        raise UserError(
            f"An image array must be uint8 from 0 to 255, not {array.dtype}. "
            "A batch that is already preprocessed goes to model.compile()."
        )
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] > 4:
        raise UserError(
            f"An image of shape {array.shape} is channels-first (CHW or NCHW). "
            "Put the channels last: np.moveaxis(images, -3, -1)."
        )
    if not array.size or array.ndim < 2 or array.shape[2:] not in [(), (1,), (3,), (4,)]:
        raise UserError(
            f"An image array is [H, W] or [H, W, C] with 1, 3 or 4 channels, not {array.shape}. "
            "Several in one array are [N, H, W, C], also when they are grey."
        )
    return array
