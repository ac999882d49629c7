"""A convolution as a loop that gathers a few tiles of the image and multiplies them in cache.

A tile of one output is a patch, which meets the kernel in one matrix product. Larger tiles take
Winograd's form.
"""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..dtypes import widen
from ..window import Pair, Window
from . import winograd
from .copying import bits
from .fusion import apart
from .product import product
from .taps import OUTSIDE, Taps, blanked, in_each_image, take

PATCH = (1, 1)
FAR_OUTSIDE = np.iinfo(np.int32).min  # still negative in the batch's last image
# What one turn of the loop takes on, so that its work stays in a core's own cache.
TILES_A_TURN = 50
PATCH_BYTES_A_TURN = 2**19
# The backward loop adds to the kernel's whole gradient at each turn, so it takes fewer turns.
BACKWARD_TURNS_MERGED = 4


class Tiling(NamedTuple):
    """How a convolution's tiles are dealt out to the turns of its loop."""

    images: int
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
        return cls(len(x), inputs, outputs, window.size, tile, -(-len(x) * inputs.steps // a_turn))

    @property
    def a_turn(self) -> int:
        return -(-self.images * self.inputs.steps // self.turns)

    def table(self, taps: Taps) -> Array:
        """The pixels of each turn: [turns, tiles, taps] for patches, else [turns, taps, tiles]."""
        reads = taps.reads().reshape(taps.size, -1).T.ravel()
        reads = np.where(reads == OUTSIDE, FAR_OUTSIDE, reads)
        places = apart(lambda: in_each_image(reads, self.images, taps.pixels)).ravel()
        # Negative, so outside. Were they all alike, XLA would make a slow pad of them.
        spare = np.arange(places.size - self.turns * self.a_turn * taps.size, 0, dtype=np.int32)
        dealt = jnp.concatenate([places, spare]).reshape(self.turns, self.a_turn, taps.size)
        return dealt if self.tile == PATCH else dealt.swapaxes(1, 2)

    def gather(self, x: Array, places: Array) -> Array:
        """One turn's input tiles, in the type that they are multiplied in."""
        return apart(_gather if self.tile == PATCH else _gather_wide, x, places)

    def multiply(self, pixels: Array, kernel: Array) -> Array:
        """One turn's output tiles."""
        if self.tile != PATCH:
            return winograd.multiply(pixels, kernel, self.size, self.tile)
        rows = pixels.reshape(len(pixels), -1)
        return product(rows, kernel.reshape(rows.shape[1], -1))[:, None]

    def assemble(self, tiles: Array, taps: Taps) -> Array:
        """The image that the turns' tiles cover, summed where they overlap."""

        def share(tap: np.ndarray, step: np.ndarray) -> Array:
            number, taken = in_each_image(step, self.images, taps.steps), tap[None].astype(np.int32)
            if self.tile == PATCH:
                places = number * taps.size + taken
            else:
                turn = lax.div(number, np.int32(self.a_turn))
                places = number + (turn * (taps.size - 1) + taken) * self.a_turn
            return widen(blanked(take(tiles, places), tap))

        return reduce(lax.add, map(share, *taps.readers()))


def _gather(x: Array, places: Array) -> Array:
    return blanked(take(x, places), places)


def _gather_wide(x: Array, places: Array) -> Array:
    return blanked(widen(take(x, places)), places)


def convolve(x: Array, kernel: Array, window: Window, tile: Pair) -> Array:
    """The wide sums of `x` and a kernel that is transformed for `tile`."""
    tiling = Tiling.of(x, window, tile)
    table = tiling.table(tiling.inputs)
    tiles = lax.map(lambda places: tiling.multiply(tiling.gather(x, places), kernel), table)
    return tiling.assemble(tiles, tiling.outputs)


def gradients(
    x: Array, kernel: Array, gradient: Array, window: Window, tile: Pair
) -> tuple[Array, Array]:
    """The gradients of `convolve`. It gathers the tiles again, which is quicker than storing."""
    tiling = Tiling.of(x, window, tile, BACKWARD_TURNS_MERGED)

    def turn(total: Array, places: tuple[Array, Array]) -> tuple[Array, Array]:
        _, pull = jax.vjp(tiling.multiply, tiling.gather(x, places[0]), kernel)
        for_pixels, for_kernel = pull(_gather_wide(gradient, places[1]))
        return total + for_kernel, bits(for_pixels)  # or each turn converts all the turns' results

    def for_x(tiles: Array) -> Array:
        tiles = tiles.view(x.dtype) if tile == PATCH else tiles
        return tiling.assemble(tiles, tiling.inputs).astype(x.dtype)

    tables = tiling.table(tiling.inputs), tiling.table(tiling.outputs)
    for_kernel, for_tiles = lax.scan(turn, jnp.zeros_like(kernel), tables)
    return apart(for_x, for_tiles), for_kernel
