"""What a model accepts. Anything else gets a message here, since it would get a wrong answer."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from ..data.images import Picture
from ..data.listing import image_files
from ..data.sources import Source
from ..errors import UserError
from .snapshots import Snapshot, Snapshots, copy_array, copy_image

# One picture, open file or folder, any number of them, or a uint8 [N, H, W, C] array.
Buffer = bytearray | memoryview
Images = Picture | BinaryIO | Buffer | Iterable[Picture | BinaryIO | Buffer] | Source
MAX_CHANNELS = 13  # a longer last axis is more likely the width of several grey images


def as_source(images: Images, channels: int = 3) -> Source:
    """The pictures in order and as they are now, each folder replaced by the images in it.

    `channels` are the network's, which an array may have however many they are.
    """
    if isinstance(images, Source):
        return images
    if hasattr(images, "ndim") and not _is_encoded(images):
        array = copy_array(images)
        if array.dtype.kind not in "OUST":  # not an array of paths
            return Snapshots([_pixels(x, channels) for x in (array if array.ndim > 3 else [array])])
    single = isinstance(images, str | Image.Image) or _is_encoded(images)
    items: Iterable[Any] = [images] if single or not isinstance(images, Iterable) else images
    if isinstance(items, Iterator):
        items = _refusing_rewritten_files(items)
    pictures: list[Any] = []
    for item in items:
        if isinstance(item, str | os.PathLike):
            pictures += _files(os.path.expanduser(item))  # noqa: PTH111 (keeps the spelling)
        else:
            pictures.append(_snapshot(item, channels))
    return Snapshots(pictures)


def as_calibration(images: Any, channels: int = 3) -> Any:
    """Calibration pictures, or their preprocessed batch, as they are now and for repeated use."""
    if getattr(images, "ndim", None) == 4 and np.asarray(images).dtype != np.uint8:
        return copy_array(images)
    return None if images is None else as_source(images, channels)


def _is_encoded(item: Any) -> bool:
    """Whether it is an open file, or holds a file's bytes."""
    flat_view = isinstance(item, memoryview) and item.ndim == 1
    return flat_view or isinstance(item, bytes | bytearray) or hasattr(item, "read")


def _snapshot(item: Any, channels: int) -> Snapshot:
    if isinstance(item, Image.Image):
        return copy_image(item)
    if isinstance(item, io.TextIOBase):
        raise UserError('An image file must be open in binary mode: open(path, "rb").')
    if _is_encoded(item):
        return bytes(item.read() if hasattr(item, "read") else item)
    if hasattr(item, "__array__") or isinstance(item, memoryview):
        return _pixels(copy_array(item), channels)
    raise UserError(
        f"An image is a path, a PIL image or a uint8 array, not a {type(item).__name__}."
    )


def _refusing_rewritten_files(items: Iterator[Any]) -> Iterator[Any]:
    """Files are read in their turn, when a generator that reuses one has written its last."""
    versions: dict[str, tuple[int, int]] = {}
    for item in items:
        version = None
        if isinstance(item, str | os.PathLike):
            with suppress(OSError):  # it is named with the unreadable ones
                status = Path(item).expanduser().stat()
                version = status.st_mtime_ns, status.st_size
        if version and versions.setdefault(os.fspath(item), version) != version:
            raise UserError(f"{item} was rewritten before it was read. Yield its bytes instead.")
        yield item


def _files(path: str) -> list[str]:
    if not Path(path).is_dir():
        return [path]  # if it is missing, it is named with the unreadable ones
    if files := list(image_files(path)):
        return files
    raise UserError(f"There are no images in the folder {path}.")


def _pixels(array: np.ndarray, channels: int) -> np.ndarray:
    if array.dtype != np.uint8:
        raise UserError(
            f"An image array must be uint8 from 0 to 255, not {array.dtype}. "
            "A batch that is already preprocessed goes to model.compile()."
        )
    if array.size and array.shape[2:] == (channels,):
        return array
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] > 4:
        raise UserError(
            f"An image of shape {array.shape} is channels-first (CHW or NCHW). "
            "Put the channels last: np.moveaxis(images, -3, -1)."
        )
    if not array.size or array.ndim not in (2, 3) or array.shape[2:] > (MAX_CHANNELS,):
        raise UserError(
            f"An image array is [H, W] or [H, W, C] with up to {MAX_CHANNELS} channels, "
            f"not {array.shape}. Several in one array are [N, H, W, C], also when they are grey."
        )
    return array
