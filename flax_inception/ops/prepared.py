"""Kernels that are made ready once, for inference on one platform at one precision."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array

from .cpu import convolution as cpu
from .cpu import tiles
from .dtypes import widen
from .forms import may_take_cpu_forms
from .window import POINT, Pair, Window


class Arranged(struct.PyTreeNode):
    """A floating-point kernel, in the form that its convolution multiplies with."""

    values: Array
    tile: Pair | None = struct.field(pytree_node=False)  # None away from a CPU

    @classmethod
    def of(cls, kernel: Array, x: Array, window: Window) -> "Arranged":
        tile = cpu.choose_tile(x, kernel.shape[-1], window) if may_take_cpu_forms() else None
        if tile is None or tile == tiles.PATCH:
            return cls(kernel.astype(x.dtype), tile)
        return cls(cpu.arrange(kernel, tile), tile)

    def convolve(self, x: Array, window: Window) -> Array:
        if self.tile is None:
            return window.convolve(x, self.values)
        return cpu.sums(x, self.values, window, self.tile)


class Quantised(NamedTuple):
    """An int8 kernel with one scale for each output channel, and the grid of its int8 input."""

    values: Array
    input_scale: Array
    input_zero: Array  # the int8 value that stands for 0
    output_scale: Array
    output_zero: Array

    @classmethod
    def of(cls, kernel: Array, low: Array, high: Array) -> "Quantised":
        """`low` to `high` is the range of the input, which gets all 256 values."""
        low, high, tiny = jnp.minimum(low, 0), jnp.maximum(high, 0), 1e-12
        input_scale = jnp.maximum(high - low, tiny) / 255
        zero = jnp.round(-128 - low / input_scale)
        scale = jnp.maximum(abs(kernel).max((0, 1, 2)), tiny) / 127
        values = jnp.round(kernel / scale).astype(jnp.int8)
        output_zero = zero.astype(jnp.int32) * values.sum((0, 1, 2), jnp.int32)
        return cls(values, input_scale, zero, input_scale * scale, output_zero)

    def convolve(self, x: Array, window: Window) -> Array:
        steps = jnp.rint(widen(x) * (1 / self.input_scale)) + self.input_zero
        steps = jnp.clip(steps, -128, 127).astype(jnp.int8)
        if window == POINT:
            sums = cpu.sums(steps, self.values, window, tiles.PATCH)
        else:
            sums = tiles.convolve(steps, self.values, window, tiles.PATCH, self.input_zero)
        return (sums - self.output_zero).astype(jnp.float32) * self.output_scale
