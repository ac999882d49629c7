"""Maximum and average pooling."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .window import Pair, Window


def _reduce(x: Array, identity: float, combine: Callable, window: Window) -> Array:
    strides = (1, window.stride, window.stride, 1)
    padding = ((0, 0), *window.padding, (0, 0))
    start = np.array(identity, x.dtype)
    return lax.reduce_window(x, start, combine, (1, *window.size, 1), strides, padding)


def max_pool(x: Array, window: Window) -> Array:
    return _reduce(x, -np.inf, lax.max, window)


def average_pool(x: Array, window: Window, count_padding: bool) -> Array:
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    counts = window.size[0] * window.size[1] if count_padding else _reduce(jnp.ones((1, *x.shape[1:3], 1), wide.dtype), 0, lax.add, window)
    return (_reduce(wide, 0, lax.add, window) / counts).astype(x.dtype)


def adaptive_average_pool(x: Array, size: Pair) -> Array:
    """Average to a fixed height and width, with PyTorch's (possibly overlapping) cells."""
    for axis, cells in enumerate(size, start=1):
        length = x.shape[axis]
        if length != cells:
            edges = [(i * length // cells, -(-(i + 1) * length // cells)) for i in range(cells)]
            x = jnp.stack([lax.slice_in_dim(x, *e, axis=axis).mean(axis) for e in edges], axis)
    return x
