"""One budget for all threads that decode. A file of a few kilobytes can describe gigabytes."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

from .raster import Header

MAX_PIXELS = 178_956_970  # Pillow's default limit
MAX_SIDE = 2**24  # Pillow keeps a pointer for each row
BUDGET = 2**30  # bytes
NEGLIGIBLE = BUDGET // 64

_taken = 0
_freed = threading.Condition()


@contextmanager
def reserved(header: Header) -> Iterator[None]:
    """Wait until the picture fits beside those that other threads are decoding."""
    width, height = header.size
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE or header.memory > BUDGET:
        raise ValueError(
            f"its size of {width:,} x {height:,} exceeds limits of {MAX_PIXELS:,} pixels, "
            f"{MAX_SIDE:,} a side or 1 GiB to decode; save it smaller"
        )
    if 2 * width * height > MAX_PIXELS:
        # Pillow warns from here on. Swapping the filters is safe for one thread at a time.
        quiet = warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)
        with _share(BUDGET), quiet:
            yield
    elif header.memory > NEGLIGIBLE:
        with _share(int(header.memory)):
            yield
    else:
        yield


@contextmanager
def _share(amount: int) -> Iterator[None]:
    global _taken
    with _freed:
        _freed.wait_for(lambda: _taken + amount <= BUDGET)
        _taken += amount
    try:
        yield
    finally:
        with _freed:
            _taken -= amount
            _freed.notify_all()
