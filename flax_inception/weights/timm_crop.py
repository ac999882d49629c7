"""The crops that a timm config can ask for beside the usual square from the centre."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data.decoding.bands import Decoded
from ..data.images import Picture
from ..data.preprocessing import EXACT_ASPECT, Preprocessing
from ..errors import UserError

CROP_MODES = ("center", "squash", "border")


@dataclass(frozen=True)
class TimmCrop(Preprocessing):
    """`squash` ignores the aspect ratio, and `border` pads with the mean. `size` is the height."""

    crop_mode: str = "center"
    width: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.crop_mode not in CROP_MODES:
            raise UserError(f"crop_mode is one of {', '.join(CROP_MODES)}, not {self.crop_mode!r}.")

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size, self.width or self.size, len(self.mean)

    def crop(self, picture: Picture) -> np.ndarray:
        image = self.decode(picture, self.shrink)
        wanted = np.array(self.shape[1::-1])  # width first, as Pillow has it
        scaled = np.floor(wanted / self.crop_fraction)
        if self.crop_mode != "squash":
            ratio = (max if self.crop_mode == "border" else min)(image.size / scaled)
            scaled = np.maximum(np.round(image.size / ratio), 1)
        spare = scaled - wanted
        corner = np.where(spare < 0, -(-spare // 2), np.round(spare / 2))
        if (scaled > EXACT_ASPECT * wanted).any():  # a thin strip, which could fill the memory
            box = np.r_[corner, corner + wanted] * np.tile(image.size / scaled, 2)
            return self.pixels(image.resize(_whole(wanted), self.filter, tuple(box)))
        resized = image.resize(_whole(scaled), self.filter)
        pixels = self.pixels(resized.crop((*_whole(corner), *_whole(corner + wanted))))
        columns, rows = (
            np.arange(side) + start for side, start in zip(wanted, corner, strict=True)
        )
        inside = np.outer((rows >= 0) & (rows < scaled[1]), (columns >= 0) & (columns < scaled[0]))
        return np.where(inside[..., None], pixels, np.round(255 * np.array(self.mean)).astype("u1"))

    def windows(self, *args: Any, **kwargs: Any) -> list[Decoded]:
        if self.shape[0] != self.shape[1]:
            raise UserError("Several crops need a square input. Take one, or give --image-size.")
        return super().windows(*args, **kwargs)


def _whole(pair: np.ndarray) -> tuple[int, int]:
    return math.floor(pair[0]), math.floor(pair[1])
