"""Which form a convolution takes on a CPU, by its shape and type."""

import itertools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..dtypes import wide, widen
from ..window import POINT, Pair, Window
from . import direct, patches, tiles, winograd
from .product import product

PATCH = (1, 1)  # the tile of one output, which needs no transform
# Costs, in the time of one float32 multiply-add inside a large matrix product.
TRANSFORM = 20  # to gather and transform one channel of one of a tile's points
GATHER = 8  # to copy one bfloat16 value into a patch
FETCH = 25  # to bring one float32 weight from memory
# Rounding error grows with the points along a tile's side. These limits, for a kernel with one
# long side or two, keep it near 1e-5 of a layer's largest output.
MOST_POINTS = {1: 12, 2: 8}


def choose_tile(x: Array, features: int, window: Window) -> Pair:
    """The tile of outputs that makes this convolution cheapest."""
    if window.stride > 1 or window.size == (1, 1):
        return PATCH
    channels, output = x.shape[-1], window.output(x.shape)

    def cost(tile: Pair) -> float:
        count = len(x) * math.prod(-(-n // m) for n, m in zip(output, tile, strict=True))
        points = math.prod(m + r - 1 for m, r in zip(tile, window.size, strict=True))
        products = points * channels * features * (count + FETCH)
        if tile != PATCH:
            return products + count * points * (channels + features) * TRANSFORM
        if x.dtype == jnp.bfloat16 and _patches_pay(x, window):
            return products / 2 + count * points * channels * GATHER
        return products

    most = MOST_POINTS[sum(r > 1 for r in window.size)]
    rows, columns = (range(2, most + 2 - r) if r > 1 else [1] for r in window.size)
    return min([PATCH, *itertools.product(rows, columns)], key=cost)


def _patches_pay(x: Array, window: Window) -> bool:
    """XLA's own convolution wins on few channels, and gains nothing from bfloat16."""
    return window.size[1] * x.shape[-1] >= (16 if x.dtype == jnp.bfloat16 else 192)


def _sums(x: Array, kernel: Array, window: Window, tile: Pair) -> Array:
    if window == POINT:
        y = product(x.reshape(-1, x.shape[-1]), kernel[0, 0])
        return y.reshape(*x.shape[:-1], kernel.shape[-1]).astype(x.dtype)
    if tile != PATCH:
        return tiles.convolve(x, winograd.transform_kernel(kernel, tile), window, tile)
    if _patches_pay(x, window):
        return patches.convolve(x, kernel, window)
    return direct.convolve(x, widen(kernel), window).astype(x.dtype)


def _backward(
    window: Window, tile: Pair, operands: tuple[Array, Array], gradient: Array
) -> tuple[Array, Array]:
    if tile == PATCH:
        return patches.gradients(*operands, gradient, window)
    # The transformed kernel is several times the size, so it is made again and not kept. Tied to
    # the gradient, it is not made early.
    kernel, gradient = lax.optimization_barrier((operands[1], gradient))
    transformed, pull = jax.vjp(lambda kernel: winograd.transform_kernel(kernel, tile), kernel)
    for_x, for_transformed = tiles.gradients(operands[0], transformed, gradient, window, tile)
    return for_x, pull(for_transformed)[0]


_windowed = jax.custom_vjp(_sums, nondiff_argnums=(2, 3))
_windowed.defvjp(lambda x, kernel, *form: (_windowed(x, kernel, *form), (x, kernel)), _backward)


def convolve(x: Array, kernel: Array, window: Window, tile: Pair | None = None) -> Array:
    tile = tile or choose_tile(x, kernel.shape[-1], window)
    return (_sums if window == POINT else _windowed)(x, kernel.astype(wide(x.dtype)), window, tile)
