"""Pictures as they were when they were handed over. Their owner may refill or close them next."""

import copy
import io
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import numpy as np
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import TiffImageFile

from ..data.images import Picture, UnreadableImage
from ..data.sources import Pictures

# A picture, or a function that gives it in its turn.
Snapshot = Picture | Callable[[], Picture]

MAX_MAP_BYTES = 2**28  # a larger memory map may not fit in memory


class Snapshots(Pictures):
    def __getitem__(self, index: int) -> tuple[Picture, int]:
        picture, label = super().__getitem__(index)
        return picture() if callable(picture) else picture, label


def copy_array(array: Any) -> np.ndarray:
    """A large memory map stays on disk. A read-only one counts as a file, and is not copied."""
    if not isinstance(array, np.memmap) or array.nbytes <= MAX_MAP_BYTES:
        return np.array(np.asarray(array))
    if array.mode == "r":
        return array
    with tempfile.TemporaryFile() as file:
        array.tofile(file)
        return np.memmap(file, array.dtype, "r", shape=array.shape)


def copy_image(image: Image.Image) -> Snapshot:
    """An image that is not yet decoded is kept as its file's bytes, which are far fewer."""
    with suppress(Exception):  # then its pixels will do
        if reopen := _reopener(image):
            return reopen
    try:
        return _decoded_copy(image)
    except Exception as error:  # Pillow's decoders raise a dozen types on damaged files
        return partial(_unreadable, str(error) or "it was closed before its pixels were read")


def _reopener(image: Any) -> Callable[[], Image.Image] | None:
    if image._im is not None or image.tell():  # decoded, or one of a file's many frames
        return None
    position = image.fp.tell()
    image.fp.seek(0)
    contents, kind, info = image.fp.read(), type(image), image.info.copy()
    image.fp.seek(position)

    def reopen() -> Image.Image:
        again = kind(io.BytesIO(contents))
        again.info.update(info)
        return again

    trial = reopen()  # `draft` may have changed how it decodes
    return reopen if (trial.size, trial.mode) == (image.size, image.mode) else None


def _decoded_copy(image: Any) -> Image.Image:
    """With the metadata that says how to read the pixels, which Pillow's `copy` drops."""
    pixels = image.copy()
    pixels.format = image.format
    with suppress(Exception):  # damaged metadata does not spoil the pixels
        tag = ExifTags.Base.Orientation
        pixels.getexif()[tag] = image.getexif().get(tag, 1)
    return _TiffPage(pixels, image) if isinstance(image, TiffImageFile) else pixels


class _TiffPage(TiffImageFile):
    """Decoded pixels with their tags, which state a deep picture's range, and with no file."""

    def __init__(self, pixels: Image.Image, original: TiffImageFile) -> None:
        vars(self).update(vars(pixels), tag_v2=copy.deepcopy(original.tag_v2), tile=[], fp=None)


def _unreadable(cause: str) -> NoReturn:
    raise UnreadableImage(cause)
