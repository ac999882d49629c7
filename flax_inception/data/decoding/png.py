"""PNG. The decoder gets only the chunks that hold pixels, so no metadata can spoil them."""

import io
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngImageFile

from .depth import trimmed_sample
from .raster import Header, Levels, Raster, integer_levels, orientation

SIGNATURE = b"\x89PNG\r\n\x1a\n"
END = b"\0\0\0\0IEND\xaeB`\x82"
PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
ORIENTATION_KEYS = (b"XML:com.adobe.xmp", b"Raw profile type exif")
CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by colour type
MAX_TEXT = 2**24


def read(file: IO[bytes]) -> Header:
    kept: list[bytes | memoryview] = [SIGNATURE]
    metadata: dict[str, bytes | str] = {}
    significant, transparent = None, False
    for kind, chunk in _chunks(memoryview(file.read())):
        if kind in PIXELS:
            kept.append(chunk)
            transparent |= kind == b"tRNS"
        elif kind == b"sBIT":
            significant = max(chunk[8:-4][: 1 if len(chunk) < 15 else 3], default=None)
        else:
            metadata |= _orientation_data(kind, bytes(chunk[8:-4]))
    data = b"".join([*kept, END])
    if data[12:16] != b"IHDR" or len(kept) < 3:
        raise ValueError("the file is truncated or damaged")
    width, height, bits, colours = struct.unpack_from(">IIBB", data, 16)
    turn, channels = _orientation(metadata), CHANNELS.get(colours, 4)

    def load() -> Raster:
        if bits < 16:
            (image := PngImageFile(io.BytesIO(data))).load()
            return Raster(image, turn)
        import imagecodecs  # Pillow keeps only the high byte of colours

        raster = Raster.of_array(values := imagecodecs.png_decode(data), turn)
        return raster._replace(levels=_levels(np.atleast_3d(values), significant))

    pixel_bytes = 2 * (channels + transparent) if bits == 16 else 1 if channels == 1 else 4
    return Header((width, height), width * height * pixel_bytes, load)


def _chunks(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Whole, with length and checksum. Like libpng, skip a damaged one that is optional."""
    start = len(SIGNATURE)
    while (kind := bytes(data[start + 4 : start + 8])) not in (b"", b"IEND"):
        chunk = data[start : start + 12 + int.from_bytes(data[start : start + 4])]
        start += len(chunk)
        if kind in PIXELS or zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:]):
            yield kind, chunk


def _orientation_data(kind: bytes, body: bytes) -> dict[str, bytes | str]:
    """EXIF or XMP, under the key where Pillow looks for it."""
    if kind == b"eXIf":
        return {"exif": body}
    key, _, text = body.partition(b"\0")
    if kind not in (b"tEXt", b"zTXt", b"iTXt") or key not in ORIENTATION_KEYS:
        return {}
    compressed = kind == b"zTXt" or (kind == b"iTXt" and text[:1] == b"\1")
    if kind != b"tEXt":
        text = text[1:] if kind == b"zTXt" else text[2:].split(b"\0", 2)[-1]
    with suppress(zlib.error):
        text = zlib.decompressobj().decompress(text, MAX_TEXT) if compressed else text
    return {key.decode(): text.decode("latin-1")}


def _orientation(metadata: dict[str, bytes | str]) -> int:
    if not metadata:
        return 1
    holder = Image.Image()
    holder.info.update(metadata.items())
    return orientation(holder)


def _levels(values: np.ndarray, significant: int | None) -> Levels | None:
    """The standard has fewer bits stretched to 16, but cameras leave them in the low ones."""
    if not significant or significant > 16:
        return None
    sample = trimmed_sample(values[..., : 1 if values.shape[2] < 3 else 3])
    spare = 16 - significant
    scaled = np.rint((sample >> spare) * (65535 / (2**significant - 1)))
    stretched = (sample % 2**spare == 0) | (sample == scaled)
    return integer_levels(16 if (sample >> significant).any() or stretched.all() else significant)
