"""The geometry that convolutions and pools share."""

from typing import Literal, NamedTuple

from jax import Array, lax
from jax.typing import DTypeLike

from ..errors import UserError

Pair = tuple[int, int]
# Pixels on both sides, as in PyTorch; TensorFlow's "same"; or PyTorch's unpadded ceil mode.
Padding = int | Pair | Literal["same", "ceil"]
LAYOUT = ("NHWC", "HWIO", "NHWC")


def pair(value: int | Pair) -> Pair:
    return (value, value) if isinstance(value, int) else value


class Window(NamedTuple):
    """A sliding window, with explicit (before, after) padding for rows and for columns."""

    size: Pair
    stride: int
    padding: tuple[Pair, Pair]

    @classmethod
    def over(
        cls, shape: tuple[int, ...], size: int | Pair, stride: int, padding: Padding
    ) -> "Window":
        """The window that `padding` describes on an [N, H, W, C] input."""
        if len(shape) != 4:
            raise UserError(f"Expected [batch, height, width, channels], but got shape {shape}.")

        def sides(axis: int) -> Pair:
            length, span = shape[1 + axis], pair(size)[axis]
            if padding == "ceil":
                return 0, (span - length) % stride
            if padding == "same":
                total = max(span - 1 - (length - 1) % stride, 0)
                return total // 2, total - total // 2
            return pair(pair(padding)[axis])

        window = cls(pair(size), stride, (sides(0), sides(1)))
        if min(window.output(shape)) < 1:
            raise UserError(
                f"A {shape[1]}x{shape[2]} input is too small for a "
                f"{window.size[0]}x{window.size[1]} window. Use larger images."
            )
        return window

    def output(self, shape: tuple[int, ...]) -> Pair:
        """The height and width that the window makes of an [N, H, W, C] input."""
        height, width = (
            (length + sum(sides) - span) // self.stride + 1
            for length, span, sides in zip(shape[1:3], self.size, self.padding, strict=True)
        )
        return height, width

    def reversed(self) -> "Window":
        """At stride 1, the window that takes a gradient from this one's output to its input."""
        rows, columns = (
            (span - 1 - before, span - 1 - after)
            for span, (before, after) in zip(self.size, self.padding, strict=True)
        )
        return Window(self.size, 1, (rows, columns))

    def convolve(self, x: Array, kernel: Array, sums: DTypeLike | None = None) -> Array:
        """XLA's own convolution with an [H, W, C, K] kernel."""
        strides = self.stride, self.stride
        return lax.conv_general_dilated(
            x, kernel, strides, self.padding, dimension_numbers=LAYOUT, preferred_element_type=sums
        )


POINT = Window((1, 1), 1, ((0, 0), (0, 0)))  # a 1x1 convolution's
