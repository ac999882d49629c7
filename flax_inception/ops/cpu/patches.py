"""A convolution as a loop that gathers a few patches and multiplies them with the kernel in cache.

A patch's row is one run of memory in the padded image, however few the channels.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..window import Window
from .copying import bits, narrowed
from .fusion import apart
from .product import product, product_gradients, sum_over_rows
from .sizes import turns_merged
from .taps import OUTSIDE, Taps, gather_sum

# What one turn of the loop takes on: enough to pay for packing the kernel, yet within the cache.
FEWEST_A_TURN = 200
BYTES_A_TURN = 2**19


class Patches(NamedTuple):
    """A batch's patches, dealt out to the turns of a loop."""

    rows: Array  # of all the padded images, as `bits`
    shape: tuple[int, int, int]  # of the output, less its channels
    channels: int
    window: Window
    turns: int

    @classmethod
    def of(cls, x: Array, window: Window, backward: bool = False) -> "Patches":
        channels, shape = x.shape[-1], (len(x), *window.output(x.shape))
        (top, bottom), (left, right) = window.padding
        padding = (0, 0, 0), (top, bottom, 0), (left * channels, right * channels, 0)
        rows = bits(x).reshape(*x.shape[:2], -1)
        rows = lax.pad(rows, rows.dtype.type(0), padding)
        fitting = BYTES_A_TURN // (math.prod(window.size) * channels * x.itemsize)
        count = math.prod(shape)
        least = -(-count // (max(fitting, turns_merged(backward) * FEWEST_A_TURN)))
        # Turns that come out even spare a copy of the result.
        turns = next((n for n in range(least, 2 * least) if count % n == 0), least)
        return cls(rows, shape, channels, window, turns)

    @property
    def a_turn(self) -> int:
        return -(-math.prod(self.shape) // self.turns)

    def gather(self, turn: Array) -> Array:
        """One turn's patches, as the rows of a matrix. Those past the last repeat real pixels."""
        (height, width), stride = self.window.size, self.window.stride

        def corners(turn: Array) -> Array:
            number = turn * self.a_turn + jnp.arange(self.a_turn, dtype=np.int32)
            rest, column = _divide(number, self.shape[2])
            image, row = _divide(rest, self.shape[1])
            top = image * self.rows.shape[1] + row * stride
            return jnp.stack([top, column * (stride * self.channels)], axis=-1)

        def cut(rows: Array, corners: Array) -> Array:
            boxes, size = lax.GatherDimensionNumbers((1, 2), (), (0, 1)), width * self.channels
            rows = rows.reshape(-1, rows.shape[-1])
            return narrowed(lax.gather(rows, corners, boxes, (height, size), mode="clip"))

        return apart(cut, self.rows, apart(corners, turn)).reshape(self.a_turn, -1)

    def deal(self, y: Array) -> Array:
        """An output image's pixels as [turns, pixels, K], with zeros past the last."""
        y = y.reshape(-1, y.shape[-1])
        y = jnp.pad(y, [(0, self.turns * self.a_turn - len(y)), (0, 0)])
        return y.reshape(self.turns, self.a_turn, -1)

    def collect(self, dealt: Array) -> Array:
        """The inverse of `deal`."""
        pixels = dealt.reshape(-1, dealt.shape[-1])[: math.prod(self.shape)]
        return pixels.reshape(*self.shape, -1)


def _divide(number: Array, by: int) -> tuple[Array, Array]:
    return lax.div(number, np.int32(by)), lax.rem(number, np.int32(by))


def convolve(x: Array, kernel: Array, window: Window) -> Array:
    """It has no gradient of its own."""
    patches = Patches.of(x, window)
    matrix = kernel.reshape(-1, kernel.shape[-1]).astype(x.dtype)

    def turn(number: Array) -> Array:
        return bits(product(patches.gather(number), matrix).astype(x.dtype))

    return narrowed(patches.collect(lax.map(turn, jnp.arange(patches.turns, dtype=np.int32))))


def gradients(x: Array, kernel: Array, gradient: Array, window: Window) -> tuple[Array, Array]:
    """The gradients of `convolve`. It gathers the patches again, which is quicker than storing."""
    patches = Patches.of(x, window, backward=True)
    matrix = kernel.reshape(-1, kernel.shape[-1]).astype(x.dtype)

    def turn(total: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array | None]:
        rows, gradient = patches.gather(inputs[0]), narrowed(inputs[1])
        if window.stride == 1:  # the patches' gradients would be many times the image
            return total + sum_over_rows(rows, gradient), None
        for_patches, for_matrix = product_gradients(rows, matrix, gradient)
        return total + for_matrix, bits(for_patches)

    inputs = jnp.arange(patches.turns, dtype=np.int32), patches.deal(bits(gradient))
    for_matrix, for_patches = lax.scan(turn, jnp.zeros_like(matrix, kernel.dtype), inputs)
    if for_patches is None:
        turned = kernel[::-1, ::-1].swapaxes(2, 3)
        for_x = convolve(gradient, turned, window.reversed())
    else:
        taps = Taps.of(window, x.shape)
        tap, step = taps.readers()
        pixels = narrowed(patches.collect(for_patches).reshape(len(x), taps.steps, taps.size, -1))
        for_x = gather_sum(np.where(tap == OUTSIDE, OUTSIDE, step * taps.size + tap), pixels)
    return for_x, for_matrix.reshape(kernel.shape)
