"""Pictures whose channels are data. Pillow would take the last for alpha, and has four at most."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image


class Bands:
    """A grey image for each channel, with the methods of a PIL image that cropping needs."""

    def __init__(self, bands: list[Image.Image]) -> None:
        self.bands, self.size = bands, bands[0].size

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Bands":
        return cls([Image.fromarray(band) for band in np.moveaxis(pixels, -1, 0)])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.stack([np.asarray(band, dtype) for band in self.bands], -1)

    def crop(self, *arguments: Any) -> "Bands":
        return self._each(Image.Image.crop, arguments)

    def reduce(self, *arguments: Any) -> "Bands":
        return self._each(Image.Image.reduce, arguments)

    def resize(self, *arguments: Any) -> "Bands":
        return self._each(Image.Image.resize, arguments)

    def transpose(self, *arguments: Any) -> "Bands":
        return self._each(Image.Image.transpose, arguments)

    def _each(self, method: Callable[..., Image.Image], arguments: tuple[Any, ...]) -> "Bands":
        return Bands([method(band, *arguments) for band in self.bands])


Decoded = Image.Image | Bands
