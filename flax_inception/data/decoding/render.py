"""From pixels as they are stored to an upright 8-bit picture."""

import math
from collections.abc import Callable
from itertools import product

import numpy as np
from PIL import Image

from .bands import Bands, Decoded
from .depth import alpha_levels, find_levels, to_uint8
from .raster import Raster, Shrink, shrink_factor

MAX_KEPT = 2**25  # pixels: a larger picture is reduced before it leaves the memory budget
TILE = 1024  # converting a whole picture would take several copies of it
# What undoes each EXIF orientation.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Box = tuple[int, int, int, int]
Convert = Callable[[Box | None], Decoded]  # a part of the picture, or all of it, in 8 bits


def render(
    raster: Raster, shrink: Shrink | None, white: float | None, bands: int | None
) -> Decoded:
    """Grey or RGB, or with `bands` exactly that many channels as they are."""
    pixels, count = raster.pixels, math.prod(raster.size)
    if not count:
        raise ValueError("it has no pixels")
    channels = len(pixels.getbands()) if isinstance(pixels, Image.Image) else pixels.shape[2]
    if bands and channels != bands:
        raise ValueError(f"the model takes {bands} channels, but it has {channels}")
    if isinstance(pixels, Image.Image):
        convert = _image_converter(pixels, bands)
    else:
        convert = _array_converter(pixels, raster, white, bands)
    if count > MAX_KEPT:
        allowed = shrink_factor(shrink, raster.size, raster.orientation) if shrink else 1
        factor = max(int(allowed), math.ceil(math.sqrt(count / MAX_KEPT)))
        image = _in_tiles(convert, raster.size, factor, bands)
    elif count > TILE**2 and (bands or not _is_plain(pixels)):
        image = _in_tiles(convert, raster.size, 1, bands)
    else:
        image = convert(None)
    turn = TURNS.get(raster.orientation)
    return image if turn is None else image.transpose(turn)


def _image_converter(image: Image.Image, bands: int | None) -> Convert:
    def convert(box: Box | None) -> Decoded:
        part = image.crop(box) if box else image
        return Bands(list(part.split())) if bands else _opaque(part)

    return convert


def _array_converter(
    values: np.ndarray, raster: Raster, white: float | None, bands: int | None
) -> Convert:
    mode = "" if bands else raster.mode
    if mode is None:
        raise ValueError(f"it has {values.shape[2]} channels, but the model takes grey or RGB")
    has_alpha = mode.endswith(("A", "a"))
    colours = bands or len(mode) - has_alpha
    levels = find_levels(values[..., :colours], raster.levels, white)
    opacity = alpha_levels(values[..., colours, None], levels[1]) if has_alpha else None

    def convert(box: Box | None) -> Decoded:
        part = values[box[1] : box[3], box[0] : box[2]] if box else values
        pixels = to_uint8(part[..., :colours], levels)
        pixels = 255 - pixels if raster.inverted else pixels
        if bands:
            return Bands.of(pixels)
        if opacity:
            pixels = np.dstack([pixels, to_uint8(part[..., colours], opacity)])
        return _opaque(Image.frombytes(mode, pixels.shape[1::-1], pixels.tobytes()))

    return convert


def _in_tiles(convert: Convert, size: tuple[int, int], factor: int, bands: int | None) -> Decoded:
    """Convert, and average blocks of `factor` pixels a side."""
    (width, height), side = size, factor * math.ceil(TILE / factor)
    canvas = None
    for top, left in product(range(0, height, side), range(0, width, side)):
        box = (left, top, min(left + side, width), min(top + side, height))
        tile = np.asarray(convert(box).reduce(factor))
        if canvas is None:
            shape = (math.ceil(height / factor), math.ceil(width / factor), *tile.shape[2:])
            canvas = np.empty(shape, np.uint8)
        canvas[top // factor :, left // factor :][: tile.shape[0], : tile.shape[1]] = tile
    assert canvas is not None
    return Bands.of(canvas) if bands else Image.fromarray(canvas)


def _is_plain(pixels: Image.Image | np.ndarray) -> bool:
    if isinstance(pixels, np.ndarray):
        return pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3)
    return pixels.mode in ("L", "RGB") and not pixels.has_transparency_data


def _opaque(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        straight = image.convert("LA") if image.mode == "La" else image
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, straight.convert("RGBA")).convert("RGB")
    return image if image.mode in ("L", "RGB") else image.convert("RGB")
