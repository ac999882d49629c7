"""Convolution in int8."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .cpu.fusion import apart
from .cpu.patches import Finish
from .cpu.product import product
from .dtypes import widen
from .window import POINT, Window

FEWEST_CHANNELS = 12  # with fewer, int8 is slower than float32
TINY = 1e-12  # the least range, for a layer that is all zeros


def suits_int8(x: Array, window: Window) -> bool:
    return x.shape[-1] * window.stride**2 >= FEWEST_CHANNELS


class Seen(NamedTuple):
    """What calibration saw at a layer's input, in each image."""

    low: Array
    high: Array
    mean: Array  # of each channel

    @classmethod
    def of(cls, x: Array) -> "Seen":
        x = widen(x)
        return cls(x.min((1, 2, 3)), x.max((1, 2, 3)), x.mean((1, 2)))


class Quantised(NamedTuple):
    """An int8 kernel with one scale for each output channel, and the grid of its int8 input."""

    values: Array
    input_gain: Array
    input_zero: Array  # the int8 value that stands for 0
    output_scale: Array
    output_shift: Array

    @classmethod
    def of(cls, kernel: Array, stride: int, seen: Seen) -> "Quantised":
        """The input's range gets all 256 values. Clipping it, even by a fifth, loses accuracy."""
        low, high = seen.low.min(initial=0), seen.high.max(initial=0)
        gain = 255 / jnp.maximum(high - low, TINY)
        zero = jnp.round(-128 - low * gain)
        step = jnp.maximum(abs(kernel).max((0, 1, 2)), TINY) / 127
        values = jnp.round(kernel / step)
        # The shift takes the input's zero out again, and the mean error of the rounded weights.
        error = ((kernel - values * step) * seen.mean.mean(0)[:, None]).sum((0, 1, 2))
        scale = step / gain
        shift = error - zero * values.sum((0, 1, 2)) * scale
        if kernel.shape[2] < FEWEST_CHANNELS:  # the stem
            values = _space_to_depth(values.transpose(3, 0, 1, 2), stride).transpose(1, 2, 3, 0)
        return cls(values.astype(jnp.int8), gain, zero, scale, shift)

    def convolve(self, x: Array, window: Window, finish: Finish = widen) -> Array:
        return finish(self._sums(x, window) * self.output_scale + self.output_shift)

    def _sums(self, x: Array, window: Window) -> Array:
        if window == POINT:
            sums = product(self._round(x).reshape(-1, x.shape[-1]), self.values[0, 0])
            return sums.reshape(*x.shape[:-1], -1)
        height, width = window.output(x.shape)
        is_stem = x.shape[-1] < self.values.shape[2]
        # Fused with the stem's shuffle, rounding would take one value at a time.
        x = apart(self._round, x.ravel()).reshape(x.shape) if is_stem else self._round(x)
        zero = self.input_zero.astype(jnp.int8)
        x = jnp.pad(x, ((0, 0), *window.padding, (0, 0)), constant_values=zero)
        x, stride = (_space_to_depth(x, window.stride), 1) if is_stem else (x, window.stride)
        unpadded = Window((self.values.shape[0], self.values.shape[1]), stride, POINT.padding)
        return unpadded.convolve(x, self.values, jnp.int32)[:, :height, :width]

    def _round(self, x: Array) -> Array:
        steps = jnp.rint(widen(x) * self.input_gain) + self.input_zero
        return jnp.clip(steps, -128, 127).astype(jnp.int8)


def _space_to_depth(x: Array, block: int) -> Array:
    """Each square of `block` pixels a side as one pixel, which takes a stride of `block` to 1."""
    x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % block), (0, -x.shape[2] % block), (0, 0)))
    squares = x.reshape(len(x), x.shape[1] // block, block, x.shape[2] // block, -1)
    return jnp.concatenate([squares[:, :, row] for row in range(block)], axis=-1)
