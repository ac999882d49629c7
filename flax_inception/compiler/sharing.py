"""One copy of each layer's packed weights, however many programs use them."""

import threading
import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import jax
import numpy as np
import xxhash

from .graph import Weights, is_known


class Packed(NamedTuple):
    """A kernel as it is multiplied by. The true sums are those with `values`, `* scale + shift`."""

    values: Weights
    scale: Weights = np.float32(1)
    shift: Weights = np.float32(0)
    point_scales: Weights = np.float32(1)  # Winograd's kernel applies these itself


BLOCK_BYTES = 2**24

_blocks = threading.local()  # the block that is being filled, and how much of it is used
# An entry lasts as long as some program holds its values.
_packed: dict[tuple, tuple[Any, ...]] = {}


def shared(pack: Callable[..., Packed]) -> Callable[..., Packed]:
    """Remember what `pack(kernel, *settings)` gives for known arrays, by their content."""

    @wraps(pack)
    def remembering(*arguments: Any) -> Packed:
        leaves, structure = jax.tree.flatten(arguments)
        if not is_known(
            *(leaf for leaf in leaves if hasattr(leaf, "shape") and hasattr(leaf, "dtype"))
        ):
            return pack(*arguments)
        key = (pack, structure, *map(_identity, leaves))
        if (entry := _packed.get(key)) and (values := entry[0]()) is not None:
            return Packed(values, *entry[1:])
        values, *rest = pack(*arguments)
        with jax.ensure_compile_time_eval():
            values = jax.device_put(_on_huge_pages(values), may_alias=True)
        _packed[key] = (weakref.ref(values, lambda _: _packed.pop(key, None)), *rest)
        return Packed(values, *rest)

    return remembering


def _on_huge_pages(values: np.ndarray) -> np.ndarray:
    """A copy in a block that is large enough for NumPy to ask for huge pages. It starts on a line
    of the cache, so a CPU device uses it where it is."""
    free = getattr(_blocks, "free", lambda: None)()
    block, start = (free, _blocks.used) if free is not None else (np.empty(0, np.uint8), 0)
    if start + values.nbytes > len(block):
        block = np.empty(max(values.nbytes + 64, BLOCK_BYTES), np.uint8)
        start, _blocks.free = -block.ctypes.data % 64, weakref.ref(block)
    _blocks.used = start + -(-values.nbytes // 64) * 64
    copy = block[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def _identity(leaf: Any) -> Any:
    if not isinstance(leaf, np.ndarray):
        return leaf
    content = leaf.ravel("K").view(np.uint8)  # in its own order, which needs no copy
    return leaf.shape, leaf.strides, leaf.dtype, xxhash.xxh3_128_digest(content.data)
