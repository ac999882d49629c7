"""Which reader a file's first bytes call for, and the readers that take a few lines."""

import math
import re
import struct
from importlib import import_module
from typing import IO

import numpy as np
from PIL import Image
from PIL.ImageFile import ImageFile

from . import jpeg, png, tiff
from .raster import Header, Raster, Shrink, integer_levels

FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF", "HEIC")
CODESTREAM = b"\xff\x4f\xff\x51"  # JPEG 2000's, bare or in its boxes
HEIF_BRANDS = re.compile(rb"he[iv][cxms]|mif1|msf1")


def read_header(file: IO[bytes], shrink: Shrink | None) -> Header:
    """The numbers here are each decoder's bytes a pixel at its peak, as measured."""
    start = file.read(64)
    file.seek(0)
    if start.startswith(b"\xff\xd8\xff"):
        return jpeg.read(file, shrink)
    if start.startswith(png.SIGNATURE):
        return png.read(file)
    if start.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return tiff.read(file)
    if start.startswith(b"RIFF") and start[8:12] == b"WEBP":
        return _header(_open("WebP", file), 18)
    if start.startswith(b"BM"):
        return _header(_open("Bmp", file), 4)
    if start.startswith((b"GIF87a", b"GIF89a")):  # opening one already fills a canvas
        size = struct.unpack_from("<HH", start, 6)
        return Header(size, 3 * math.prod(size), lambda: Raster.of_image(_open("Gif", file)))
    if re.match(rb"P[1-6f]\s", start):
        return _ppm(file)
    if start.startswith((CODESTREAM, b"\0\0\0\x0cjP  ")):
        return _jpeg2000(file)
    brands = start[8 : int.from_bytes(start[:4])] if start[4:8] == b"ftyp" else b""
    if b"avif" in brands or b"avis" in brands:
        return _header(_open("Avif", file), 16)
    if HEIF_BRANDS.search(brands):
        return _heic(file)
    raise ValueError(f"empty, or not one of {', '.join(FORMATS)}")


def _open(plugin: str, file: IO[bytes]) -> ImageFile:
    """Not `Image.open`, which warns of large pictures before we can judge them."""
    return getattr(import_module(f"PIL.{plugin}ImagePlugin"), f"{plugin}ImageFile")(file)


def _header(image: ImageFile, pixel_bytes: int) -> Header:
    return Header(image.size, pixel_bytes * math.prod(image.size), lambda: Raster.of_image(image))


def _ppm(file: IO[bytes]) -> Header:
    image = _open("Ppm", file)
    codec, _, offset, options = image.tile[0]
    maxval = 65535 if image.mode == "I" else 255
    if codec != "raw" and isinstance(options, tuple):
        maxval = options[-1]
    if maxval < 256:
        return _header(image, 12 if image.mode == "F" else 4)
    shape = (image.height, image.width, len(image.getbands()))

    def load() -> Raster:
        file.seek(offset)
        if codec == "ppm_plain":
            values = np.fromstring(re.sub(rb"#.*", b"", file.read()), np.uint16, sep=" ")
        else:
            data = file.read(2 * math.prod(shape))
            values = np.frombuffer(data, ">u2", len(data) // 2)
        if len(values) < math.prod(shape):
            raise ValueError("the file is truncated")
        # Most writers put 65535 for any 16-bit array, so that declares nothing.
        levels = (0, maxval) if maxval < 65535 else None
        return Raster.of_array(values[: math.prod(shape)].reshape(shape), levels=levels)

    return Header(image.size, 2 * math.prod(shape), load)


def _jpeg2000(file: IO[bytes]) -> Header:
    image = _open("Jpeg2K", file)
    file.seek(0)
    data = file.read()
    if (start := data.find(CODESTREAM)) < 0:
        raise ValueError("the file is truncated")
    signed, bits = divmod(data[start + 42] + 1, 128)
    header = _header(image, 7 * len(image.getbands()))

    def load() -> Raster:
        import imagecodecs  # Pillow keeps only the high byte of colours

        levels = None if bits == 16 else integer_levels(bits, bool(signed))
        return Raster.of_array(imagecodecs.jpeg2k_decode(data, planar=False), levels=levels)

    return header._replace(load=load) if bits > 8 else header


def _heic(file: IO[bytes]) -> Header:
    """libheif scales to 8 bits, and turns the picture as the container says: EXIF repeats that."""
    import pi_heif

    heif = pi_heif.open_heif(file, remove_stride=False)

    def load() -> Raster:
        data = heif.data  # decoding may correct the size
        return Raster(Image.frombytes(heif.mode, heif.size, data, "raw", heif.mode, heif.stride))

    return Header(heif.size, 8 * math.prod(heif.size), load)
