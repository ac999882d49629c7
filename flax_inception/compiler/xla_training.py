"""Batch norm's passes and the backward pass's nodes, as `lax` operations."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..layers.normalisation import alexnet_response_norm
from ..layers.window import Window
from .graph import BFLOAT16, FLOAT32, UINT8, ByChannel, Conv, KernelGradient, Pool, is_dense

PIXELS = (0, 1, 2)


def by_channel(node: ByChannel, *inputs: Array) -> list[Array]:
    if len(node.images) == 2:  # or XLA stores a bfloat16 gradient as float32, between two passes
        inputs = inputs[0], lax.optimization_barrier(inputs[1]), *inputs[2:]
    pairs = zip(inputs, node.inputs, strict=True)
    results = _by_channel(node, *(x.astype(FLOAT32).reshape(tensor.shape) for x, tensor in pairs))
    return [y.astype(tensor.dtype) for y, tensor in zip(results, node.outputs, strict=True)]


def _by_channel(node: ByChannel, x: Array, *others: Array) -> list[Array]:
    if node.kind == "moments":
        if node.images[0].dtype == BFLOAT16:
            return _moments_in_one_pass(x)
        return [x.mean(PIXELS, keepdims=True), x.var(PIXELS, keepdims=True)]
    if node.kind == "channel_sums":
        return [x.sum(PIXELS, keepdims=True)]
    if node.kind == "relu_gradient":
        return [jnp.where(x > 0, others[0], 0)]
    if node.kind == "response_norm_gradient":
        return list(jax.vjp(alexnet_response_norm, x)[1](others[0]))
    mean, variance, scale, offset, *sums = others[len(node.images) - 1 :]
    inverse = lax.rsqrt(variance + node.epsilon)
    standard = (x - mean) * inverse
    y = standard * scale + offset
    if node.kind == "normalise":
        return [jnp.where(y <= 0, 0, y) if node.relu else y]
    g = jnp.where(y > 0, others[0], 0) if node.relu else others[0]
    if node.kind == "norm_sums":
        return [each.sum(PIXELS, keepdims=True) for each in (g, g * standard, standard)]
    shift, slope, drift = (each / math.prod(x.shape[:3]) for each in sums)
    return [(g - shift - (standard - drift) * slope) * (scale * inverse)]


def _moments_in_one_pass(x: Array) -> list[Array]:
    """Squares around the first image's mean, which is within sqrt(N) deviations of the batch's. At
    worst the rounding grows N times, which float32 would notice and bfloat16 does not."""
    centre = lax.stop_gradient(x[:1].mean(PIXELS, keepdims=True))
    shift, square = (y.mean(PIXELS, keepdims=True) for y in (x - centre, jnp.square(x - centre)))
    return [centre + shift, jnp.maximum(square - jnp.square(shift), 0)]


def input_gradient(conv: Conv, g: Array) -> Array:
    if is_dense(conv):
        return _product("nhwk,hwck->nhwc", conv, g, conv.kernel)
    padding = _reversed_padding(conv.window, conv.out.shape, g.shape)
    return lax.conv_general_dilated(
        g.astype(conv.dtype),
        jnp.flip(conv.kernel.astype(conv.dtype), (0, 1)),
        (1, 1),
        padding,
        lhs_dilation=conv.window.strides,
        dimension_numbers=("NHWC", "HWOI", "NHWC"),
        precision=conv.precision,
    ).astype(FLOAT32)


def kernel_gradient(node: KernelGradient, x: Array, g: Array) -> Array:
    """A convolution too, in which the images take the place of the channels."""
    if is_dense(node):
        return _product("nhwc,nhwk->hwck", node, x, g)
    size, stride, padding = node.window
    axes = zip(node.x.shape[1:3], g.shape[1:3], size, padding, strict=True)
    used = [
        (before, (steps - 1) * stride + span - length - before)
        for length, steps, span, (before, _) in axes
    ]
    return lax.conv_general_dilated(
        x.astype(node.dtype),
        g.astype(node.dtype),
        (1, 1),
        used,
        rhs_dilation=node.window.strides,
        dimension_numbers=("CHWN", "IHWO", "HWNC"),
        precision=node.precision,
    ).astype(FLOAT32)


def _product(indices: str, node: Conv | KernelGradient, *factors: Array) -> Array:
    narrow = (each.astype(node.dtype) for each in factors)
    return jnp.einsum(indices, *narrow, precision=node.precision, preferred_element_type=FLOAT32)


def max_pool_with_argmax(pool: Pool, x: Array) -> tuple[Array, Array]:
    """XLA's own gradient finds each maximum again, in ten times the input's memory on a GPU."""
    sides = [(0, 0, 0), *((*each, 0) for each in pool.window.padding), (0, 0, 0)]
    padded = lax.pad(x, np.array(-np.inf, x.dtype), sides)
    greatest, *others = _taps(padded, pool.window.size, pool.window.stride, pool.out.shape)
    argmax = jnp.zeros_like(greatest, UINT8)
    for tap, value in enumerate(others, 1):
        # The first NaN wins. XLA would store `isnan(value)` for all taps, in a kernel of its own.
        wins = ~(value <= greatest) & ~jnp.isnan(greatest)
        greatest, argmax = jnp.where(wins, value, greatest), jnp.where(wins, np.uint8(tap), argmax)
    return greatest, argmax


def pool_gradient(pool: Pool, g: Array, argmax: Array | None) -> Array:
    """Each pixel gathers from the windows that it is in, so that nothing is scattered."""
    window = pool.window
    padding = _reversed_padding(window, pool.out.shape, g.shape)
    sides: Any = [(0, 0, 0), *((*each, window.stride - 1) for each in padding), (0, 0, 0)]

    def taps(x: Array) -> list[Array]:
        spread = lax.pad(x, np.zeros((), x.dtype), sides)
        return list(_taps(spread, window.size, 1, pool.out.shape))[::-1]

    terms = taps(g)
    if argmax is not None:
        pairs = enumerate(zip(taps(argmax), terms, strict=True))
        terms = [jnp.where(winner == tap, term, 0) for tap, (winner, term) in pairs]
    return jnp.asarray(sum(term.astype(FLOAT32) for term in terms))


def _taps(x: Array, size: Any, stride: int, out: tuple[int, ...]) -> Iterator[Array]:
    """What each tap of an unpadded window reads, for a result of the shape `out`."""
    height, width = ((steps - 1) * stride + 1 for steps in out[1:3])
    for i, j in np.ndindex(size):
        limits = x.shape[0], i + height, j + width, x.shape[3]
        yield lax.slice(x, (0, i, j, 0), limits, (1, stride, stride, 1))


def _reversed_padding(window: Window, x: tuple[int, ...], y: tuple[int, ...]) -> list[Any]:
    """Around a gradient of shape `y`, with zeros in the stride's gaps, to give the shape `x`."""
    axes = zip(x[1:3], y[1:3], window.size, window.padding, strict=True)
    return [
        (span - 1 - before, length + before - (steps - 1) * window.stride - 1)
        for length, steps, span, (before, _) in axes
    ]
