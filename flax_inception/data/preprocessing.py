"""How a picture becomes a network's input. It is stored with each set of weights."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ..errors import UserError
from . import checks
from .decoding.bands import Bands, Decoded
from .images import Picture, Shrink, decode, decode_bands

# Larger JPEGs are decoded at reduced size. Up to here, the pixels are exactly timm's.
EXACT_PIXELS = 4_000_000
# Longer pictures are cut before they are resized, or a thin strip could fill the memory.
EXACT_ASPECT = 16


@dataclass(frozen=True)
class Preprocessing:
    """How a picture becomes a network's input: resize the short side, crop the centre, normalise.

    Args:
        size: the side of the crop.
        crop_fraction: timm's `crop_pct`. The short side is resized to `size / crop_fraction`.
        interpolation: the filter, such as "bilinear" or "bicubic".
        mean, std: for values in [0, 1], one for each channel. One channel means grey and three
            mean RGB; with any other number, a picture must have exactly those, and none is alpha.
        bgr: the network takes blue first, and `mean` and `std` are in that order.
        white: the stored value that means white in images deeper than 8 bits.

    Example:
        steps = fi.Preprocessing(224, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    """

    size: int
    crop_fraction: float = 0.875
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)
    bgr: bool = False
    white: float | None = None

    def __post_init__(self) -> None:
        vars(self).update(
            size=checks.whole_number("size", self.size, 1),
            crop_fraction=checks.number("crop_fraction", self.crop_fraction),
            mean=checks.numbers("mean", self.mean),
            std=checks.numbers("std", self.std),
            bgr=checks.flag("bgr", self.bgr),
            white=None if self.white is None else checks.number("white", self.white),
        )
        if not 0 < self.crop_fraction <= 1:
            raise UserError(
                f"crop_fraction must be above 0 and at most 1, not {self.crop_fraction:g}."
            )
        if str(self.interpolation).upper() not in Image.Resampling.__members__:
            known = ", ".join(method.name.lower() for method in Image.Resampling)
            raise UserError(f"interpolation must be one of {known}, not {self.interpolation!r}.")
        if len(self.mean) != len(self.std):
            raise UserError(
                "mean and std must both have a number for each channel, "
                f"not {self.mean} and {self.std}."
            )
        if self.bgr and len(self.mean) not in (1, 3):
            raise UserError(f"bgr needs three channels, not {len(self.mean)}.")
        if min(self.std) <= 0:
            raise UserError(f"std must be above 0, not {self.std}.")
        if self.white is not None and self.white <= 0:
            raise UserError(f"white must be above 0, as 4095 is for 12 bits, not {self.white:g}.")

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size, self.size, len(self.mean)

    @property
    def short_side(self) -> int:
        """What the short side is resized to."""
        return math.floor(self.size / self.crop_fraction)

    @property
    def filter(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    def decode(self, picture: Picture, shrink: Shrink | None = None) -> Decoded:
        """The whole picture, upright and in 8 bits: a PIL image, unless the channels are data."""
        if len(self.mean) in (1, 3):
            return decode(picture, shrink, self.white)
        return decode_bands(picture, len(self.mean), shrink, self.white)

    def crop(self, picture: Picture) -> np.ndarray:
        """The centre of the resized picture, as uint8 [H, W, C].

        Args:
            picture: a path, a file's bytes, a PIL image or a uint8 array.

        Example:
            pixels = model.preprocessing.crop("cat.jpg")
        """
        image = self.decode(picture, self.shrink)
        return self.pixels(self.windows(image, self.short_side, self.size, [(0.5, 0.5)])[0])

    def normalise(self, images: Any) -> Any:
        """Crops as the float32 that the network takes. It also works under `jit`.

        Args:
            images: uint8 [..., H, W, C], of NumPy or JAX.

        Example:
            batch = model.preprocessing.normalise(model.preprocessing.crop("cat.jpg")[None])
        """
        # Whole rows, since NumPy is several times slower at broadcasting three values.
        mean, std = np.array([[self.mean], [self.std]], np.float32).repeat(images.shape[-2], 1)
        values = (images[..., ::-1] if self.bgr else images).astype(np.float32)
        values /= 255
        values -= mean
        values /= std
        return values

    def shrink(self, width: int, height: int) -> float:
        """How far decoding may shrink a photo: the resize still has twice the pixels it keeps."""
        return min(width, height) / (2 * self.short_side) if width * height > EXACT_PIXELS else 1

    def windows(
        self, image: Decoded, short_side: int, side: int, places: list[tuple[float, float]]
    ) -> list[Decoded]:
        """Squares of `side` pixels from the image, after resizing it to `short_side`.

        A place runs from (0, 0), the top left corner, to (1, 1). The rounding is torchvision's.
        """
        width, height = (int(short_side * length / min(image.size)) for length in image.size)
        corners = [(round((width - side) * x), round((height - side) * y)) for x, y in places]
        boxes = [(left, top, left + side, top + side) for left, top in corners]
        if max(width, height) <= EXACT_ASPECT * short_side:
            resized = image.resize((width, height), self.filter)
            return [resized.crop(box) for box in boxes]
        unscaled = np.array(boxes) * (image.size * 2) / ((width, height) * 2)
        return [image.resize((side, side), self.filter, tuple(box)) for box in unscaled]

    def pixels(self, image: Decoded) -> np.ndarray:
        """The image as uint8 [H, W, C], with the network's number of channels."""
        if isinstance(image, Bands):
            return np.asarray(image)
        mode = "L" if len(self.mean) == 1 else "RGB"
        return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
