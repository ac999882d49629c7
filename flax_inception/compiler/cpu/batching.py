"""How a CPU takes a batch for inference: on one device, whose kernels use all the cores."""

import math
from collections.abc import Iterator

from ...runtime import cores

CORE_PIXELS, MAX_IMAGES = 16 * 224 * 224, 256  # the most of a call, for each core
EXACT_SIZES = 8  # there is a program for each batch up to this size, and for powers of two


def calls(count: int, pixels: int) -> Iterator[tuple[int, int]]:
    most = cores() * min(2 ** max(math.ceil(math.log2(CORE_PIXELS / pixels)), 0), MAX_IMAGES)
    while count:
        size = count if count <= EXACT_SIZES else 2 ** int(math.log2(count))
        size = most if count >= most else size
        count -= size
        yield 1, size


def full_batch() -> int:
    return 8 * cores()
