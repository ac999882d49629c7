"""Random changes to training images.

Nothing here draws a random number: each example brings its own row of uniform `draws`, so what
happens to it does not depend on the thread, the host or the batch that it falls in.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..errors import UserError
from . import checks
from .decoding.bands import Decoded
from .images import Picture
from .preprocessing import Preprocessing

# An example's uniform numbers, by use. A crop gets ten tries at an area and an aspect that fit.
DRAWS = np.dtype(
    [
        ("tries", float, (10, 2)),
        ("place", float, 2),
        ("colour", float, 3),
        ("flip", float),
        ("shift", float, 2),
        ("erase", float, 5),
    ]
)
Box = tuple[float, float, float, float]  # left, top, right, bottom
LUMA = np.array([0.299, 0.587, 0.114])


def draw(seed: int, start: int, count: int) -> np.ndarray:
    """The draws of `count` examples, from the `start`th of a run on. Seeking is immediate."""
    width = DRAWS.itemsize // 8
    stream = np.random.PCG64(seed).advance(start * width)
    return np.random.Generator(stream).random(count * width).view(DRAWS)


@dataclass(frozen=True)
class Augmentation:
    """Random changes to the training images. By default, training sees the evaluation crop.

    Args:
        min_area: a random resized crop covers from this share of the picture to all of it.
        max_aspect: its width over its height is between this and its inverse.
        flip: mirror half of the images.
        photometric: brightness, contrast and saturation each change by up to this share.
        shift: move by up to this many pixels each way, filling with black.
        erase: the chance of a grey rectangle over 2% to 33% of the image.

    Example:
        recipe = fi.Recipe(augmentation=fi.Augmentation(min_area=0.5, flip=True))
    """

    min_area: float = 1.0
    max_aspect: float = 1.0
    flip: bool = False
    photometric: float = 0.0
    shift: int = 0
    erase: float = 0.0

    def __post_init__(self) -> None:
        for name in ("min_area", "max_aspect", "photometric", "erase"):
            vars(self)[name] = checks.number(name, getattr(self, name))
        vars(self).update(
            flip=checks.flag("flip", self.flip), shift=checks.whole_number("shift", self.shift, 0)
        )
        shares = 0 < self.min_area <= 1 and 0 <= self.photometric <= 1 and 0 <= self.erase <= 1
        if not (shares and self.max_aspect >= 1):
            raise UserError(
                f"{self} is out of range: min_area, photometric and erase lie between 0 and 1, "
                "and max_aspect is at least 1."
            )

    @property
    def crops_at_random(self) -> bool:
        return self.min_area < 1 or self.max_aspect > 1

    def crop(self, picture: Picture, preprocessing: Preprocessing, draws: np.void) -> np.ndarray:
        """The first stage, picture by picture: the crop and its colours, as uint8 [H, W, C]."""
        size = preprocessing.size

        def shrink(width: int, height: int) -> float:
            left, top, right, bottom = self.box(width, height, draws)
            return min(right - left, bottom - top) / size

        if self.crops_at_random:
            image = preprocessing.decode(picture, shrink)
            pixels = _resize(image, self.box(*image.size, draws), preprocessing)
        else:
            pixels = preprocessing.crop(picture)
        if self.photometric:
            pixels = _recolour(pixels, *1 + self.photometric * (2 * draws["colour"] - 1))
        return pixels.reshape(preprocessing.shape)

    def box(self, width: int, height: int, draws: np.void) -> Box:
        """The random crop. If no try fits, it is the largest that does."""
        for area, aspect in draws["tries"].tolist():
            area = width * height * (self.min_area + area * (1 - self.min_area))
            aspect = self.max_aspect ** (2 * aspect - 1)
            wide, high = math.sqrt(area * aspect), math.sqrt(area / aspect)
            if wide <= width and high <= height:
                break
        else:
            wide, high = min(width, height * self.max_aspect), min(height, width * self.max_aspect)
        x, y = draws["place"].tolist()
        left, top = x * (width - wide), y * (height - high)
        return left, top, min(left + wide, width), min(top + high, height)

    def finish(self, images: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """The second stage, on uint8 [N, H, W, C] at once, which it may overwrite."""
        if self.flip:
            _flip(images, draws["flip"] < 0.5)
        if self.shift:
            images = _shift(images, self.shift, draws["shift"])
        if self.erase:
            _erase(images, self.erase, draws["erase"])
        return images


PAPER = Augmentation(min_area=0.08, max_aspect=4 / 3, flip=True, photometric=0.4)


def _resize(image: Decoded, box: Box, preprocessing: Preprocessing) -> np.ndarray:
    """Average whole blocks of pixels, and interpolate the rest of the way."""
    import cv2  # three times as quick at this as Pillow

    size, (start, end) = preprocessing.size, np.reshape(box, (2, 2))
    blocks = np.maximum((end - start) // size, 1).astype(int)
    around = np.concatenate([np.floor(start), np.ceil(end)]).astype(int)
    pixels = preprocessing.pixels(image.reduce(tuple(blocks.tolist()), tuple(around.tolist())))
    step = (end - start) / blocks / size
    to_source = np.column_stack([np.diag(step), start % 1 / blocks + (step - 1) / 2])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(pixels, to_source, (size, size), None, flags, cv2.BORDER_REPLICATE)


def _recolour(
    pixels: np.ndarray, brightness: float, contrast: float, saturation: float
) -> np.ndarray:
    """All three changes are affine in the channels, so they are one matrix and one pass."""
    import cv2

    if pixels.shape[2:] not in [(), (1,), (3,)]:  # data has no saturation
        changed = brightness * (contrast * pixels + (1 - contrast) * pixels.mean())
        return np.rint(changed.clip(0, 255)).astype(np.uint8)
    luma = LUMA if pixels.shape[2:] == (3,) else np.ones(1)
    grey = luma @ cv2.mean(pixels)[: len(luma)]
    mix = contrast * (saturation * np.eye(len(luma)) + (1 - saturation) * luma)
    shift = np.full(len(luma), (1 - contrast) * grey)
    return cv2.transform(pixels, brightness * np.column_stack([mix, shift]))


def _flip(images: np.ndarray, chosen: np.ndarray) -> None:
    import cv2  # NumPy is slow at copying 3 bytes at a time

    for row in np.flatnonzero(chosen):
        images[row] = cv2.flip(images[row], 1).reshape(images.shape[1:])


def _shift(images: np.ndarray, reach: int, draws: np.ndarray) -> np.ndarray:
    padded = np.pad(images, [(0, 0), (reach, reach), (reach, reach), (0, 0)])
    top, left = (draws * (2 * reach + 1)).astype(int).T
    windows = sliding_window_view(padded, images.shape[1:], axis=(1, 2, 3))
    return windows[np.arange(len(images)), top, left, 0]


def _erase(images: np.ndarray, chance: float, draws: np.ndarray) -> None:
    chosen, area, aspect, y, x = draws.T[..., None]
    area, aspect = 0.02 + 0.31 * area, 3.0 ** (2 * aspect - 1)

    def covered(length: int, share: np.ndarray, place: np.ndarray) -> np.ndarray:
        offsets = (np.arange(length) + 0.5) / length - place * (1 - share)
        return (offsets >= 0) & (offsets < share)

    rows = covered(images.shape[1], np.sqrt(area / aspect), y) & (chosen < chance)
    columns = covered(images.shape[2], np.sqrt(area * aspect), x)
    images[rows[:, :, None] & columns[:, None, :]] = 128
