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
    """Refuse all but grey or RGB images, and values whose range is not known."""
    if len(shape) < 3 or 0 in shape[-3:] or not (shape[-1] in (1, 3) or _is_channels_first(shape)):
        raise UserError(
            f"Images are [N, H, W, 3] or [N, 3, H, W], with 1 for 3 if grey, not shape {shape}."
        )
    if dtype != np.uint8 and value_range is None:
        raise UserError(
            f"These images are {dtype}, whose range is not known. State black and white, such as "
            "value_range=(-1, 1) in Python or --value-range 0,1 in the command."
        )


def as_pixels(images: Any, value_range: ValueRange | None) -> Any:
    """A NumPy or JAX array as [..., H, W, 3]. All but uint8 is clipped and rounded."""
    check_images(images.shape, images.dtype, value_range)
    if _is_channels_first(images.shape):
        images = images.swapaxes(-3, -1).swapaxes(-3, -2)
    if value_range and images.dtype != np.uint8:
        black, white = value_range
        images = (
            ((images.astype(np.float32) - black) * (255 / (white - black))).clip(0, 255).round()
        )
    return images.repeat(3, -1) if images.shape[-1] == 1 else images


def _is_channels_first(shape: tuple[int, ...]) -> bool:
    """A last axis of up to 4 is taken for channels, not for a width."""
    return shape[-3] in (1, 3) and shape[-1] > 4
