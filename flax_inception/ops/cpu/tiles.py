"""A convolution as a loop that gathers a few tiles and multiplies them in Winograd's form."""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..window import Pair, Window
from . import winograd
from .copying import bits, narrowed, widened
from .fusion import apart
from .sizes import turns_merged
from .taps import OUTSIDE, Taps, blanked, in_each_image, take

FAR_OUTSIDE = np.iinfo(np.int32).min  # still negative in the batch's last image
TILES_A_TURN = 50  # so that a turn's work stays in a core's own cache


class Tiling(NamedTuple):
    """How a convolution's tiles are dealt out to the turns of its loop."""

    images: int
    inputs: Taps
    outputs: Taps
    turns: int

    @classmethod
    def of(cls, x: Array, window: Window, tile: Pair, backward: bool = False) -> "Tiling":
        inputs, outputs = Taps.of(window, x.shape).tiled(tile)
        most = turns_merged(backward) * TILES_A_TURN
        return cls(len(x), inputs, outputs, -(-len(x) * inputs.steps // most))

    @property
    def a_turn(self) -> int:
        return -(-self.images * self.inputs.steps // self.turns)

    def table(self, taps: Taps) -> Array:
        """The pixels that each turn reads, as [turns, taps, tiles]."""
        reads = taps.reads().reshape(taps.size, -1).T.ravel()
        reads = np.where(reads == OUTSIDE, FAR_OUTSIDE, reads)
        places = apart(lambda: in_each_image(reads, self.images, taps.pixels)).ravel()
        # Negative, so outside. Were they all alike, XLA would make a slow pad of them.
        spare = np.arange(places.size - self.turns * self.a_turn * taps.size, 0, dtype=np.int32)
        dealt = jnp.concatenate([places, spare]).reshape(self.turns, self.a_turn, taps.size)
        return dealt.swapaxes(1, 2)

    def pieces(self, tiles: Array, taps: Taps) -> list[Array]:
        """The images that the turns' tiles cover: one, or several where the tiles overlap."""

        def piece(tap: np.ndarray, step: np.ndarray) -> Array:
            number, taken = in_each_image(step, self.images, taps.steps), tap[None].astype(np.int32)
            turn = lax.div(number, np.int32(self.a_turn))
            places = number + (turn * (taps.size - 1) + taken) * self.a_turn
            return blanked(take(tiles, places), tap)

        return list(map(piece, *taps.readers()))


def _gather(x: Array, places: Array) -> Array:
    return apart(lambda x, places: widened(blanked(take(bits(x), places), places)), x, places)


def convolve(x: Array, kernel: Array, window: Window, tile: Pair) -> Array:
    """With a kernel transformed for `tile`. It has no gradient."""
    tiling = Tiling.of(x, window, tile)

    def turn(places: Array) -> Array:
        sums = winograd.multiply(_gather(x, places), kernel, window.size, tile)
        return bits(sums.astype(x.dtype))

    tiles = lax.map(turn, tiling.table(tiling.inputs))
    return narrowed(tiling.pieces(tiles, tiling.outputs)[0])


def gradients(
    x: Array, kernel: Array, gradient: Array, window: Window, tile: Pair
) -> tuple[Array, Array]:
    """The gradients of `convolve`. It gathers the tiles again, which is quicker than storing."""
    tiling = Tiling.of(x, window, tile, backward=True)

    def multiply(pixels: Array, kernel: Array) -> Array:
        return winograd.multiply(pixels, kernel, window.size, tile)

    def turn(total: Array, places: tuple[Array, Array]) -> tuple[Array, Array]:
        _, pull = jax.vjp(multiply, _gather(x, places[0]), kernel)
        for_pixels, for_kernel = pull(_gather(gradient, places[1]))
        return total + for_kernel, bits(for_pixels.astype(x.dtype))

    def for_x(tiles: Array) -> Array:
        return reduce(lax.add, map(widened, tiling.pieces(tiles, tiling.inputs))).astype(x.dtype)

    tables = tiling.table(tiling.inputs), tiling.table(tiling.outputs)
    for_kernel, for_tiles = lax.scan(turn, jnp.zeros_like(kernel), tables)
    return apart(for_x, for_tiles), for_kernel
