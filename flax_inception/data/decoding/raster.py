"""What a format's reader gives: first a header, then the pixels as they are stored."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

# From a photo's upright width and height, the factor by which decoding may shrink it.
Shrink = Callable[[int, int], float]
Levels = tuple[float, float]  # the stored values that mean black and white

MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # by the number of channels


class Raster(NamedTuple):
    """An 8-bit PIL image, or an [H, W, C] array of any type with what its header says of it."""

    pixels: Image.Image | np.ndarray
    orientation: int = 1  # EXIF's
    mode: str | None = None  # Pillow's name for an array's first channels, if they are a picture
    levels: Levels | None = None
    inverted: bool = False  # zero is white

    @classmethod
    def of_array(
        cls, array: np.ndarray, orientation: int = 1, levels: Levels | None = None
    ) -> "Raster":
        array = np.atleast_3d(array)
        return cls(array, orientation, MODES.get(array.shape[2]), levels)

    @classmethod
    def of_image(cls, image: Image.Image) -> "Raster":
        image.load()
        if not image.mode.startswith(("I", "F")):
            return cls(image, orientation(image))
        return cls.of_array(np.asarray(image), orientation(image))

    @property
    def size(self) -> tuple[int, int]:
        if isinstance(self.pixels, Image.Image):
            return self.pixels.size
        return self.pixels.shape[1], self.pixels.shape[0]


class Header(NamedTuple):
    size: tuple[int, int]
    memory: float  # the bytes that `load` takes at its peak
    load: Callable[[], Raster]


def orientation(image: Image.Image) -> int:
    with suppress(Exception):  # damaged metadata does not spoil the pixels
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def shrink_factor(shrink: Shrink, size: tuple[int, int], orientation: int) -> float:
    """From orientation 5 on, the picture is stored on its side."""
    return shrink(*size[::-1]) if orientation >= 5 else shrink(*size)


def integer_levels(bits: int, signed: bool = False) -> Levels:
    black = -(2 ** (bits - 1)) if signed else 0
    return black, black + 2**bits - 1
