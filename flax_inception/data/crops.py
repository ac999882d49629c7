"""The test crops of the GoogLeNet paper (section 7): 1, 10 or 144 views of one picture."""

import numpy as np
from PIL import Image

from ..errors import UserError
from .decoding.bands import Decoded
from .images import Picture
from .preprocessing import Preprocessing

COUNTS = (1, 10, 144)
CORNERS_AND_CENTRE = [(0, 0), (1, 0), (0, 1), (1, 1), (0.5, 0.5)]
ALONG_THE_LONG_SIDE = [(0, 0), (0.5, 0.5), (1, 1)]
SCALES = (256, 288, 320, 352)  # short sides for 224-pixel crops; other sizes scale with them


def check_count(count: int) -> None:
    if count not in COUNTS:
        raise UserError(f"The number of crops must be 1, 10 or 144, not {count}.")


def crops(picture: Picture, preprocessing: Preprocessing, count: int) -> np.ndarray:
    """uint8 [count, H, W, C]. The second half mirrors the first."""
    check_count(count)
    if count == 1:
        return preprocessing.crop(picture)[None]
    image = preprocessing.decode(picture, preprocessing.shrink)
    if count == 10:
        views = _five(image, preprocessing, preprocessing.short_side)
    else:
        views = []
        for side in (round(scale * preprocessing.size / 224) for scale in SCALES):
            for square in preprocessing.windows(image, side, side, ALONG_THE_LONG_SIDE):
                whole = square.resize(preprocessing.shape[:2], preprocessing.filter)
                views += [*_five(square, preprocessing, side), whole]
    mirrors = [view.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for view in views]
    return np.stack([preprocessing.pixels(view) for view in views + mirrors])


def _five(image: Decoded, preprocessing: Preprocessing, short_side: int) -> list[Decoded]:
    return preprocessing.windows(image, short_side, preprocessing.size, CORNERS_AND_CENTRE)
