"""What a model accepts. Anything else gets a message here, since it would get a wrong answer."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from ..data.folders import image_files
from ..data.images import Picture
from ..data.sources import Pictures, Source
from ..errors import UserError

# One picture, open file or folder, any number of them, or a uint8 [N, H, W, C] array.
Images = Picture | BinaryIO | Iterable[Picture | BinaryIO] | Source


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
