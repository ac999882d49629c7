"""Pictures as users have them, decoded to upright 8-bit grey or RGB."""

import io
import os
import stat
import threading
from typing import IO, cast

import numpy as np
from PIL import Image
from PIL.ImageFile import ImageFile

from ..errors import UserError
from .decoding import tiff
from .decoding.bands import Bands, Decoded
from .decoding.formats import FORMATS, read_header
from .decoding.memory import reserved
from .decoding.raster import Raster
from .decoding.raster import Shrink as Shrink
from .decoding.render import render
from .listing import SUFFIXES

# A file's path or its bytes, a PIL image, or a uint8 [H, W] or [H, W, C] array.
Picture = str | os.PathLike | bytes | Image.Image | np.ndarray

_loading = threading.Lock()  # a user's lazy image may stand twice in one list


class UnreadableImage(UserError):
    """An image that cannot be decoded. The others in its batch are unharmed.

    Example:
        try:
            model.predict(b"not an image")
        except fi.UnreadableImage as error:
            print(error)
    """


def decode(
    picture: Picture, shrink: Shrink | None = None, white: float | None = None
) -> Image.Image:
    """The picture as a viewer shows it, in mode L or RGB. `picture` itself is left as it is.

    With `shrink`, a JPEG file is decoded at a half, a quarter or an eighth of its size if allowed.
    `white` is the stored value that means white, if the picture is deeper than 8 bits.
    """
    return cast(Image.Image, _decode(picture, shrink, white, None))


def decode_bands(picture: Picture, count: int, shrink: Shrink | None, white: float | None) -> Bands:
    """As `decode`, for a picture whose `count` channels are data: none of them is alpha."""
    return cast(Bands, _decode(picture, shrink, white, count))


def open_file(path: str | os.PathLike) -> IO[bytes]:
    """The file, for reading. Where that would never end, an OSError."""
    mode = os.stat(path).st_mode  # noqa: PTH116
    if stat.S_ISREG(mode) or stat.S_ISDIR(mode):
        return open(path, "rb")  # noqa: PTH123
    # A shell's pipes have no suffix, and those that a folder's listing finds always have one.
    if not stat.S_ISFIFO(mode) or os.fspath(path).lower().endswith(SUFFIXES):
        raise OSError("it is a pipe, a socket or a device, not a file")
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:  # if none writes
        os.set_blocking(pipe.fileno(), True)
        return io.BytesIO(pipe.read())


def _file_bytes(image: Image.Image) -> bytes | None:
    """The file behind an image that is opened but not yet loaded. Loading loses its header."""
    if not (isinstance(image, ImageFile) and image.format in FORMATS):
        return None
    with _loading:
        if not (image.tile and image.fp) or image.tell() or image.decoderconfig:  # or is a draft
            return None
        place = image.fp.tell()
        image.fp.seek(0)
        data = image.fp.read()
        image.fp.seek(place)
        return data


def _decode(
    picture: Picture, shrink: Shrink | None, white: float | None, bands: int | None
) -> Decoded:
    try:
        if isinstance(picture, np.ndarray):
            return render(Raster.of_array(picture), shrink, white, bands)
        if isinstance(picture, Image.Image):
            if data := _file_bytes(picture):
                return _decode(data, None, white, bands)
            return render(_loaded(picture), shrink, white, bands)
        file = io.BytesIO(picture) if isinstance(picture, bytes) else open_file(picture)
        with file, reserved(header := read_header(file, shrink)):
            return render(header.load(), shrink, white, bands)
    except Exception as error:  # the decoders raise a dozen types on damaged files
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise UnreadableImage(cause) from error


def _loaded(image: Image.Image) -> Raster:
    """With as much of a deep picture's header as Pillow keeps."""
    with _loading:
        image.load()
    raster = Raster.of_image(image)
    if isinstance(raster.pixels, Image.Image):
        return raster
    if hasattr(image, "tag_v2"):
        return tiff.declared(raster, image.tag_v2.get)
    if image.format == "PPM" and image.mode == "I":  # scaled to 16 bits, and held in 32
        return raster._replace(pixels=raster.pixels.astype(np.uint16))
    return raster
