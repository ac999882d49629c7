"""Pictures as users have them, decoded to upright 8-bit grey or RGB."""

import io
import os
import threading
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from ..errors import UserError

# A file's path or its bytes, a PIL image, or a uint8 [H, W] or [H, W, C] array.
Picture = str | os.PathLike | bytes | Image.Image | np.ndarray
# From a photo's upright width and height, the factor by which decoding may shrink it.
Shrink = Callable[[int, int], float]

# Named, because Pillow would otherwise hand a PostScript file called `cat.jpg` to Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
# What undoes each EXIF orientation. From 5 on, the picture is stored on its side.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

_loading = threading.Lock()  # a user's lazy image may stand twice in one list


class UnreadableImage(UserError):
    """An image that cannot be decoded. The others in its batch are unharmed."""


def decode(
    picture: Picture, shrink: Shrink | None = None, white: float | None = None
) -> Image.Image:
    """The picture as a viewer shows it, in mode L or RGB. `picture` itself is left as it is.

    With `shrink`, a JPEG file is decoded at a half, a quarter or an eighth of its size if allowed.
    """
    if isinstance(picture, np.ndarray):
        return _eight_bit(
            Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture)
        )
    try:
        if isinstance(picture, Image.Image):
            with _loading:
                picture.load()
            return _eight_bit(_upright(picture))
        file = io.BytesIO(picture) if isinstance(picture, bytes) else picture
        with Image.open(file, formats=FORMATS) as image:
            if shrink and isinstance(image, JpegImageFile):
                _draft(image, shrink)
            image.decodermaxblock = 1 << 22  # libjpeg is quicker with a whole file at hand
            image.load()
            return _eight_bit(_upright(image))
    except UnidentifiedImageError:
        raise UnreadableImage(f"empty, or not one of {', '.join(FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise a dozen types on damaged files
        raise UnreadableImage(getattr(error, "strerror", None) or str(error)) from error


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # damaged metadata does not spoil the pixels
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _upright(image: Image.Image) -> Image.Image:
    turn = TURNS.get(_orientation(image))
    return image if turn is None else image.transpose(turn)


def _draft(image: Image.Image, shrink: Shrink) -> None:
    width, height = image.size
    factor = shrink(height, width) if _orientation(image) >= 5 else shrink(width, height)
    if factor >= 2:
        image.draft(None, (max(int(width / factor), 1), max(int(height / factor), 1)))


def _eight_bit(image: Image.Image) -> Image.Image:
    if not image.width or not image.height:
        raise ValueError("it has no pixels")
    if image.mode.startswith(("I", "F")):
        return _scaled(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _scaled(image: Image.Image) -> Image.Image:
    """Deep grey, which Pillow would clip to white. 32-bit files do not say what white is."""
    values = np.asarray(image, np.float32)
    whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= whites[-1]:
        raise ValueError(f"its values run from {low:g} to {high:g}; save it with 8 or 16 bits")
    white = next(white for white in whites if high <= white)
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
