"""Arrays of images as the whole numbers from 0 to 255 that a saved sample would hold."""

import math
from typing import Any

import numpy as np

from ..errors import UserError

ValueRange = tuple[float, float]


def checked_range(value_range: Any) -> ValueRange | None:
    if value_range is None:
        return None
    try:
        black, white = map(float, value_range)
        if -math.inf < black < white < math.inf:
            return black, white
    except (TypeError, ValueError):
        pass
    raise UserError(f"value_range is (black, white), such as (-1, 1), not {value_range!r}.")


def check_images(shape: tuple[int, ...], dtype: np.dtype, value_range: ValueRange | None) -> None:
    """Refuse all but [..., H, W, C] in grey or RGB, and values whose range is not known."""
    if len(shape) > 2 and shape[-3] in (1, 3) and shape[-1] > 4:
        raise UserError(
            f"Images of shape {shape} are channels-first (NCHW). "
            "Put the channels last: np.moveaxis(images, -3, -1)."
        )
    if len(shape) < 3 or shape[-1] not in (1, 3) or 0 in shape[-3:]:
        raise UserError(f"Images are [N, H, W, 3], or [N, H, W, 1] if grey, not shape {shape}.")
    if dtype != np.uint8 and value_range is None:
        raise UserError(
            f"These images are {dtype}, whose range is not known. Convert them to uint8, or state "
            "it in Python: value_range=(-1, 1), (0, 1) or (0, 255)."
        )


def as_pixels(images: Any, value_range: ValueRange | None) -> Any:
    """A NumPy or JAX array in RGB. uint8 is taken as it is, and the rest clipped and rounded."""
    check_images(images.shape, images.dtype, value_range)
    if value_range and images.dtype != np.uint8:
        black, white = value_range
        images = (
            ((images.astype(np.float32) - black) * (255 / (white - black))).clip(0, 255).round()
        )
    return images.repeat(3, -1) if images.shape[-1] == 1 else images
