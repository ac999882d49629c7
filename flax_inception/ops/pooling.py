"""Maximum and average pooling."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .cpu import pooling as cpu
from .cpu.taps import OUTSIDE, Taps
from .dtypes import widen
from .forms import with_cpu_form
from .window import Pair, Window


def _reduce(x: Array, identity: float, combine: Callable, window: Window) -> Array:
    strides = (1, window.stride, window.stride, 1)
    padding = ((0, 0), *window.padding, (0, 0))
    start = np.array(identity, x.dtype)
    return lax.reduce_window(x, start, combine, (1, *window.size, 1), strides, padding)


@with_cpu_form(cpu.max_pool)
def max_pool(x: Array, *, window: Window) -> Array:
    return _reduce(x, -np.inf, lax.max, window)


@with_cpu_form(cpu.sum_pool)
def sum_pool(x: Array, *, window: Window) -> Array:
    return _reduce(x, 0, lax.add, window)


class Average(NamedTuple):
    """An average pool. `count_padding` is PyTorch's `count_include_pad`."""

    window: Window
    count_padding: bool = True

    def __call__(self, x: Array) -> Array:
        total = sum_pool(widen(x), window=self.window)
        counted = Taps.of(self.window, x.shape).reads(self.count_padding) != OUTSIDE
        return (total * (1 / counted.sum(0)[None, ..., None]).astype(total.dtype)).astype(x.dtype)


def adaptive_average_pool(x: Array, size: Pair) -> Array:
    """Average to a fixed height and width, with PyTorch's (possibly overlapping) cells."""
    for axis, cells in enumerate(size, start=1):
        length = x.shape[axis]
        if length != cells:
            edges = [(i * length // cells, -(-(i + 1) * length // cells)) for i in range(cells)]
            x = jnp.stack([lax.slice_in_dim(x, *e, axis=axis).mean(axis) for e in edges], axis)
    return x
