"""A convolution as a loop that gathers a few tiles of the image and multiplies them in cache.

A tile of one output is a patch, which meets the kernel in one matrix product. Larger tiles take
Winograd's form.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..dtypes import widen
from ..window import Pair, Window
from . import winograd
from .fusion import apart
from .product import product
from .taps import OUTSIDE, Taps, take

PATCH = (1, 1)
# What one turn of the loop takes on, so that its work stays in a core's own cache.
TILES_A_TURN = 50
PATCH_BYTES_A_TURN = 2**19
# The backward loop adds to the kernel's whole gradient at each turn, so it takes fewer turns.
BACKWARD_TURNS_MERGED = 4


class Tiling(NamedTuple):
    """How a convolution's tiles are dealt out to the turns of its loop."""

    inputs: Taps
    outputs: Taps
    size: Pair  # the kernel's
    tile: Pair
    turns: int

    @classmethod
    def of(cls, x: Array, window: Window, tile: Pair, merged: int = 1) -> "Tiling":
        inputs, outputs = Taps.of(window, x.shape).tiled(tile)
        patches = PATCH_BYTES_A_TURN // (inputs.size * x.shape[-1] * x.dtype.itemsize)
        a_turn = merged * (max(patches, 4 * TILES_A_TURN) if tile == PATCH else TILES_A_TURN)
        return cls(inputs, outputs, window.size, tile, max(-(-inputs.steps // a_turn), 1))

    @property
    def a_turn(self) -> int:
        return -(-self.inputs.steps // self.turns)

    def table(self, taps: Taps) -> np.ndarray:
        """The pixels of each turn: [turns, tiles, taps] for patches, else [turns, taps, tiles]."""
        places = np.full((taps.size, self.turns * self.a_turn), OUTSIDE, np.int32)
        places[:, : taps.steps] = taps.reads().reshape(taps.size, -1)
        dealt = places.reshape(taps.size, self.turns, self.a_turn)
        return dealt.transpose((1, 2, 0) if self.tile == PATCH else (1, 0, 2))

    def multiply(self, pixels: Array, kernel: Array) -> Array:
        """One turn's output tiles."""
        if self.tile != PATCH:
            return winograd.multiply(widen(pixels), kernel, self.size, self.tile)
        rows = pixels.reshape(len(pixels), -1)
        return product(rows, kernel.reshape(rows.shape[1], -1))[:, None]

    def assemble(self, tiles: Array, taps: Taps) -> Array:
        """The image that the turns' tiles cover, summed where they overlap."""
        tap, step = taps.readers()
        if self.tile == PATCH:
            places = step * taps.size + tap
        else:
            turn, tile = np.divmod(step, self.a_turn)
            places = (turn * taps.size + tap) * self.a_turn + tile
        first, *others = (take(tiles, share) for share in np.where(tap == OUTSIDE, OUTSIDE, places))
        return sum(map(widen, others), widen(first))


def convolve(x: Array, kernel: Array, window: Window, tile: Pair) -> Array:
    """The wide sums of `x` and a kernel that is transformed for `tile`."""
    tiling = Tiling.of(x, window, tile)
    table = tiling.table(tiling.inputs)
    tiles = lax.map(lambda places: tiling.multiply(apart(take, x, places), kernel), table)
    return tiling.assemble(tiles, tiling.outputs)


def gradients(
    x: Array, kernel: Array, gradient: Array, window: Window, tile: Pair
) -> tuple[Array, Array]:
    """The gradients of `convolve`. It gathers the tiles again, which is quicker than storing."""
    tiling = Tiling.of(x, window, tile, BACKWARD_TURNS_MERGED)

    def turn(total: Array, places: Any) -> tuple[Array, Array]:
        _, pull = jax.vjp(tiling.multiply, apart(take, x, places[0]), kernel)
        for_pixels, for_kernel = pull(widen(take(gradient, places[1])))
        return total + for_kernel, for_pixels

    tables = tiling.table(tiling.inputs), tiling.table(tiling.outputs)
    for_kernel, for_tiles = lax.scan(turn, jnp.zeros_like(kernel), tables)
    for_x = apart(lambda tiles: tiling.assemble(tiles, tiling.inputs).astype(x.dtype), for_tiles)
    return for_x, for_kernel
