"""A floating-point kernel that is made ready once, for inference on one platform."""

from flax import struct
from jax import Array

from .cpu import convolution as cpu
from .cpu import tiles
from .forms import may_take_cpu_forms
from .window import Pair, Window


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
