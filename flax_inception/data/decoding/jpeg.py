"""JPEG: decoded at a reduced size where that is allowed, and mended where its pixels are sound."""

import io
import math
import re
from contextlib import suppress
from typing import IO

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from .raster import Header, Raster, Shrink, orientation, shrink_factor

END = b"\xff\xd9"
SCAN = 0xDA
FRAMES = (0xC0, 0xC1, 0xC2, 0xC9, 0xCA)
PROGRESSIVE = (0xC2, 0xCA)
UNUSED = {*range(0xE2, 0xEE), 0xEF, 0xFE}  # all metadata but JFIF's, EXIF's and Adobe's colours
MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # not an escaped byte, a restart or padding
# A decoder that still wants data finds some here, whichever restart marker it waits for.
NOISE = b"".join(bytes([*range(7, 255, 3), 0xFF, marker]) for marker in [*range(0xD0, 0xD8)] * 2)


def read(file: IO[bytes], shrink: Shrink | None) -> Header:
    try:
        image, sound = JpegImageFile(file), True
    except Exception:  # Pillow also parses metadata that we have no use for
        if not (body := _without_extras(file)):
            raise
        image, sound = JpegImageFile(io.BytesIO(body)), False
    size, turn = image.size, orientation(image)
    factor = shrink_factor(shrink, size, turn) if shrink else 1

    def load() -> Raster:
        with suppress(OSError):
            if sound:
                return Raster(_loaded(image), turn)
        Image.Image.close(image)  # frees the pixels, and leaves the file open
        return Raster(_mended(_without_extras(file), factor), turn)

    _draft(image, factor)
    memory = 4 * image.width * image.height
    if image.info.get("progressive"):  # libjpeg then keeps every coefficient, in two bytes
        samples = [across * down for _, across, down, _ in image.layer]
        memory += 2 * math.prod(size) * sum(samples) // max(samples)
    return Header(size, memory, load)


def _draft(image: JpegImageFile, factor: float) -> JpegImageFile:
    if factor >= 2:
        image.draft(None, (max(int(image.width / factor), 1), max(int(image.height / factor), 1)))
    return image


def _loaded(image: JpegImageFile) -> JpegImageFile:
    image.decodermaxblock = 1 << 22  # libjpeg is quicker with a whole file at hand
    image.load()
    return image


def _mended(body: bytes, factor: float) -> JpegImageFile:
    """A file without its end marker is whole if what follows its last scan changes no pixel."""

    def ending_in(tail: bytes) -> JpegImageFile:
        return _loaded(_draft(JpegImageFile(io.BytesIO(body + tail)), factor))

    if body:
        checksum = _checksum(ending_in(NOISE + END))
        if _checksum(image := ending_in(END)) == checksum:
            return image
    raise ValueError("the file is truncated or damaged")


def _checksum(image: JpegImageFile) -> int:
    rows = (image.crop((0, y, image.width, y + 8)) for y in range(0, image.height, 8))
    return hash(tuple(hash(row.tobytes()) for row in rows))


def _without_extras(file: IO[bytes]) -> bytes:
    """Up to the end of the scan that completes the last coefficient. Empty if none does."""
    file.seek(0)
    data = file.read()
    kept, start = [data[:2]], 2
    missing: set[tuple[int, int]] = set()  # components and their coefficients
    progressive = False
    while marker := MARKER.search(data, start):
        kind, body = marker[0][1], marker.end() + 2
        start = marker.end() + int.from_bytes(data[marker.end() : body])
        segment = data[body:start]
        if start > len(data) or marker[0] == END:
            break
        if kind in FRAMES:
            missing = {(component, k) for component in segment[6::3] for k in range(64)}
            progressive = kind in PROGRESSIVE
        elif kind == SCAN:
            first, last, low_bit = (
                (*segment[-3:-1], segment[-1] & 15) if progressive else (0, 63, 0)
            )
            if not low_bit:
                missing -= {(c, k) for c in segment[1:-3:2] for k in range(first, last + 1)}
            following = MARKER.search(data, start)
            start = following.start() if following else len(data)
        if kind not in UNUSED:
            kept.append(data[marker.start() : start])
        if kind == SCAN and not missing:
            return b"".join(kept)
    return b""
