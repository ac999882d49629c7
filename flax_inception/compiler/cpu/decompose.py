"""Grouped and dilated convolutions, written with the plain ones that have kernels.

XLA's own gradient of a grouped convolution takes up to a hundred times as long.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from ..constants import avals

Convolve = Callable[[Array, Array], Array]
NHWC_HWIO = lax.ConvDimensionNumbers((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))
MIN_BLOCK = 16  # channels, which fill a vector


def decomposition(equation: JaxprEqn) -> Convolve | None:
    """A function with the convolution's result, if it is one of those two kinds."""
    p, (x, _, y) = equation.params, avals(equation)
    strides, padding = p["window_strides"], p["padding"]
    dilation, groups = p["rhs_dilation"], p["feature_group_count"]
    usual = p["dimension_numbers"] == NHWC_HWIO and x.dtype == y.dtype and np.min(padding) >= 0
    if not usual or strides[0] != strides[1] or max(p["batch_group_count"], *p["lhs_dilation"]) > 1:
        return None
    convolve = partial(
        lax.conv_general_dilated,
        window_strides=strides,
        dimension_numbers=NHWC_HWIO,
        precision=p["precision"],
    )
    if max(dilation) > 1:
        dense = partial(convolve, padding="VALID", feature_group_count=groups)
        return partial(_space_to_batch, dense, padding, dilation) if strides[0] == 1 else None
    return partial(_in_blocks, partial(convolve, padding=padding)) if groups > 1 else None


def _space_to_batch(dense: Convolve, padding: Any, dilation: Any, x: Array, kernel: Array) -> Array:
    """Each lattice of pixels that the taps keep to becomes an image."""
    (down, across), size = dilation, np.add(x.shape[1:3], np.sum(padding, 1))
    sides = np.add(padding, np.outer(-size % dilation, (0, 1)))
    x = jnp.pad(x, ((0, 0), *sides.tolist(), (0, 0)))
    images, height, width, channels = x.shape
    x = x.reshape(images, height // down, down, width // across, across, channels)
    y = dense(lax.collapse(x.transpose(0, 2, 4, 1, 3, 5), 0, 3), kernel)
    y = y.reshape(images, down, across, *y.shape[1:]).transpose(0, 3, 1, 4, 2, 5)
    rows, columns = size - np.subtract(kernel.shape[:2], 1) * dilation
    return lax.collapse(lax.collapse(y, 3, 5), 1, 3)[:, :rows, :columns]


def _in_blocks(convolve: Convolve, x: Array, kernel: Array) -> Array:
    """One convolution for each group. Small groups share one, whose kernel is block-diagonal."""
    (depth, features), dtype = kernel.shape[2:], x.dtype
    groups = x.shape[3] // depth
    shared = min(math.ceil(MIN_BLOCK / depth), groups)  # the groups in a block
    if shared > 1:
        place = np.arange(features) // (features // groups) % shared
        is_own = np.arange(shared * depth)[:, None] // depth == place
        kernel = jnp.where(is_own, jnp.tile(kernel, (1, 1, shared, 1)), 0)
        # In bfloat16 a tile's channels share their digits, and a faint group would lose its own.
        x, kernel = x.astype(jnp.float32), kernel.astype(jnp.float32)
    firsts = np.arange(shared, groups, shared)
    parts = jnp.split(x, firsts * depth, 3)
    kernels = jnp.split(kernel, firsts * (features // groups), 3)
    results = (convolve(a, b[:, :, : a.shape[3]]) for a, b in zip(parts, kernels, strict=True))
    return jnp.concatenate([y.astype(dtype) for y in results], 3)
