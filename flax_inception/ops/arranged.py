"""A floating-point kernel that is made ready once, for inference on one platform."""

from flax import struct
from jax import Array

from .cpu import convolution as cpu
from .cpu.patches import Finish
from .dtypes import widen
from .forms import may_take_cpu_forms
from .window import Pair, Window


class Arranged(struct.PyTreeNode):
    """A floating-point kernel, in the form that its convolution multiplies with."""

    values: Array
    tile: Pair | None = struct.field(pytree_node=False)  # None away from a CPU

    @classmethod
    def of(cls, kernel: Array, x: Array, window: Window) -> "Arranged":
        tile = cpu.choose_tile(x, kernel.shape[-1], window) if may_take_cpu_forms() else None
        if tile is None or tile == cpu.PATCH:
            return cls(kernel.astype(x.dtype), tile)
        return cls(cpu.arrange(kernel, tile), tile)

    def convolve(self, x: Array, window: Window, finish: Finish = widen) -> Array:
        if self.tile is None:
            return finish(window.convolve(x, self.values))
        return cpu.apply(x, self.values, window, self.tile, finish)
