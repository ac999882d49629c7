"""TIFF. tifffile reads samples of any type and layout; Pillow, palettes, faxes and JPEG."""

import math
import re
from collections.abc import Callable
from typing import IO, Any

import numpy as np
from PIL.TiffImagePlugin import TiffImageFile

from .raster import Header, Levels, Raster, integer_levels

BITS, PHOTOMETRIC, DESCRIPTION, ORIENTATION = 258, 262, 270, 274
MIN, MAX, FORMAT, SMIN, SMAX = 280, 281, 339, 340, 341
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB, CMYK, YCBCR = 0, 1, 2, 5, 6
UNSIGNED, SIGNED = 1, 2
JPEG = (6, 7)
PREMULTIPLIED, ALPHA = 1, 2  # kinds of extra sample

Tags = Callable[[int], Any]  # a tag's value by its number, or None


def read(file: IO[bytes]) -> Header:
    import tifffile

    tiff = tifffile.TiffFile(file, name="picture")
    if not tiff.pages:
        raise ValueError("the file is truncated or damaged")
    pages = _first_picture(tiff)
    page = pages[0]
    size, bits = (page.imagewidth, page.imagelength), np.max(page.bitspersample)
    plain = page.photometric in (WHITE_IS_ZERO, BLACK_IS_ZERO, RGB, CMYK)

    def with_pillow() -> Raster:
        file.seek(0)
        (image := TiffImageFile(file)).seek(page.index)
        return Raster.of_image(image)

    def with_tifffile() -> Raster:
        parts = [each.asarray(squeeze=False, maxworkers=1)[:, 0] for each in pages]
        planes = np.concatenate(parts) if parts[1:] else parts[0]  # [planes, H, W, samples]
        values = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
        turn = page.tags.valueof(ORIENTATION)
        raster = Raster(values, turn if isinstance(turn, int) else 1, _mode(page, len(pages)))
        return declared(raster, page.tags.valueof)

    if bits == 1 or (bits <= 8 and (page.compression in JPEG or not plain)):
        pixel_bytes = 1 if page.samplesperpixel == 1 else 4
        copies = 2 if page.tags.valueof(ORIENTATION, 1) != 1 else 1  # Pillow turns it itself
        memory = (copies * math.prod(size) + math.prod(page.chunks[:2])) * pixel_bytes
        return Header(size, memory, with_pillow)
    if page.dtype is None or page.dtype.kind not in "uif" or not plain:
        raise ValueError(
            f"it is a TIFF whose {bits}-bit samples are not plain grey, RGB or CMYK; save it as one"
        )
    segment = 0 if page.is_contiguous else math.prod(page.chunks) * page.dtype.itemsize
    return Header(size, (2 * len(pages) if pages[1:] else 1) * page.nbytes + segment, with_tifffile)


def _first_picture(tiff: Any) -> list[Any]:
    """Its page, past any thumbnail. ImageJ and OME give each of its channels a page."""
    page = tiff.pages.first
    if page.is_reduced:
        page = next((other for other in tiff.pages if not other.is_reduced), page)
    text = page.description if page.samplesperpixel == 1 else ""
    # OME's channels come first only if no other axis before them has several planes.
    if order := re.search(r'DimensionOrder="XY(\w*)C', text):
        text = text if all(f'Size{axis}="1"' in text for axis in order[1]) else ""
    channels = re.search(r'(?s)(?:^ImageJ=.*\nchannels=|\bSizeC=")(\d+)', text)
    if channels and 1 < int(channels[1]) <= len(tiff.pages):
        return [tiff.pages[index] for index in range(int(channels[1]))]
    return [page]


def declared(raster: Raster, tags: Tags) -> Raster:
    """With what the tags say of black and white."""
    return raster._replace(levels=_levels(tags), inverted=tags(PHOTOMETRIC) == WHITE_IS_ZERO)


def _levels(tags: Tags) -> Levels | None:
    def first(tag: int, default: float) -> Any:
        return default if tags(tag) is None else np.ravel(tags(tag))[0].item()

    bits, kind = first(BITS, 1), first(FORMAT, UNSIGNED)
    integers = kind in (UNSIGNED, SIGNED)
    for low, high in [(SMIN, SMAX), (MIN, MAX)] if integers else [(SMIN, SMAX)]:
        if bits > 8 and tags(high) is not None:
            black, white = float(np.min(tags(low) or 0)), float(np.max(tags(high)))
            if 0 < white - black < 1e30:  # some writers give the type's own limits
                return black, white
    if bits > 8 and (ome := re.search(r'SignificantBits="(\d+)"', str(tags(DESCRIPTION)))):
        bits = int(ome[1]) or bits
    # Whole bytes are only a container, which may hold fewer bits.
    return integer_levels(bits, kind == SIGNED) if integers and bits not in (16, 32, 64) else None


def _mode(page: Any, pages: int) -> str | None:
    """Samples that are neither colours nor alpha count only for a network that takes them all."""
    if pages > 1:
        return "RGB" if pages == 3 else None
    extra, samples = tuple(page.extrasamples), page.samplesperpixel
    mode = {RGB: "RGB", CMYK: "CMYK"}.get(page.photometric, "L")
    alpha = extra[0] if extra else ALPHA if samples == len(mode) + 1 else None
    if mode != "CMYK" and alpha in (PREMULTIPLIED, ALPHA):
        return mode + ("a" if alpha == PREMULTIPLIED else "A")
    if mode == "L" and samples > 1:  # GDAL calls three deep bands grey
        return "RGB" if samples == 3 else None
    return mode
