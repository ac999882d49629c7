"""An image is known by a 64-bit digest of its content, whatever its name, place and tags."""

import hashlib
import io
import os
import stat
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import platformdirs
from PIL import ExifTags, Image

from .provenance import DIGEST

UNKNOWN = 0  # the digest of an empty or unreadable file, which no model has learned from
MAX_PARSED_BYTES = 2**28  # a larger file is streamed, tags and all
MIN_CACHED_BYTES = 2**26  # less is read again in a moment
READERS = 16  # a network drive is quick only with many reads in flight
SETTLED_SECONDS = 2  # a file this new could change again within one tick of its timestamps


def digest(content: bytes | np.ndarray) -> int:
    """Of an encoded image, or of an array of pixels."""
    if not len(content):
        return UNKNOWN
    hashed = hashlib.sha256()
    for part in _without_tags(content) if isinstance(content, bytes) else [content.tobytes()]:
        hashed.update(part)
    return _short(hashed.digest())


def file_digests(paths: Sequence[str], root: Path) -> np.ndarray:
    """Of the files in `root`. Those that have not been written to since last time are not read."""
    keys, sizes = np.zeros(len(paths), DIGEST), np.zeros(len(paths), np.int64)
    settled = time.time() - SETTLED_SECONDS
    for row, path in enumerate(paths):
        with suppress(OSError):
            status = os.stat(path)  # noqa: PTH116 (pathlib takes twice as long)
            sizes[row] = status.st_size if stat.S_ISREG(status.st_mode) else 0
            if status.st_ctime < settled:
                keys[row] = _cache_key(path, status)

    cache = cache_file(os.fsencode(root.resolve()))
    known = dict(read_cache(cache).tolist())
    digests = np.array([known.get(key, UNKNOWN) for key in keys.tolist()], DIGEST)
    new = np.flatnonzero((digests == UNKNOWN) & (sizes > 0))

    def read(rows: np.ndarray) -> None:
        digests[rows] = [file_digest(paths[row]) for row in rows]

    # Threads only fight over the interpreter's lock unless each read takes a while.
    readers = READERS if sizes[new].sum() > 2**14 * len(new) else 1
    with ThreadPoolExecutor(readers) as pool:
        list(pool.map(read, np.array_split(new, len(new) // 256 + 1)))
    if len(new) and sizes.sum() >= MIN_CACHED_BYTES:
        write_cache(cache, np.column_stack([keys, digests])[keys != 0])
    return digests


def cache_file(name: bytes) -> Path:
    folder = platformdirs.user_cache_path("flax-inception") / "digests"
    return folder / f"{hashlib.sha256(name).hexdigest()[:32]}.npz"


def read_cache(path: Any) -> np.ndarray:
    """Rows of two numbers; none if the file is missing, or fails the zip format's checksum."""
    with suppress(OSError, EOFError, ValueError, KeyError, BadZipFile):
        return np.load(io.BytesIO(path.read_bytes()))["version_1"]
    return np.zeros((0, 2), DIGEST)


def write_cache(path: Any, rows: np.ndarray) -> bool:
    """Write to a local or a remote path, and say whether that worked."""
    np.savez(content := io.BytesIO(), version_1=rows)
    with suppress(OSError):
        if not path.parent.exists():  # in a bucket, `mkdir` asks about the bucket itself
            path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.getvalue())
        return True
    return False


def _cache_key(path: str, status: os.stat_result) -> int:
    """No program can set the change time, so an edit shows even if it keeps the other two."""
    facts = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return _short(hashlib.sha256(ascii((path.rpartition(os.sep)[2], facts)).encode()).digest())


def file_digest(path: str | os.PathLike) -> int:
    with suppress(OSError), open(path, "rb", buffering=0) as file:  # noqa: PTH123
        if os.fstat(file.fileno()).st_size <= MAX_PARSED_BYTES:
            return digest(file.read())
        return _short(hashlib.file_digest(file, "sha256").digest())
    return UNKNOWN


def _without_tags(content: bytes) -> Iterator[bytes | memoryview]:
    """Photo managers write ratings and keywords into a file. Only an orientation changes it."""
    view, start = memoryview(content), 0
    if content.startswith(b"\xff\xd8"):  # a JPEG opens with its APPn and COM segments
        start = 2
        while b"\xff\xe0" <= (marker := content[start : start + 2]) <= b"\xff\xfe":
            end = start + 2 + int.from_bytes(content[start + 2 : start + 4])
            if marker == b"\xff\xe1" and content.startswith(b"Exif", start + 4):
                yield _orientation(content[start + 4 : end])
            start = end
    elif content.startswith(b"\x89PNG"):
        start = 8
        while (end := start + 12 + int.from_bytes(content[start : start + 4])) <= len(content):
            kind = content[start + 4 : start + 8]
            if kind in (b"IHDR", b"PLTE", b"tRNS", b"sBIT", b"IDAT"):
                yield view[start + 8 : end - 4]
            elif kind == b"eXIf":
                yield _orientation(content[start + 8 : end - 4])
            start = end
    yield view[start:]


def _orientation(exif: bytes) -> bytes:
    with suppress(Exception):  # damaged metadata does not spoil the pixels
        tags = Image.Exif()
        tags.load(exif)
        if (orientation := tags.get(ExifTags.Base.Orientation, 1)) in range(2, 9):
            return bytes([orientation])
    return b""


def _short(sha256: bytes) -> int:
    return int.from_bytes(sha256[:8], "little")
