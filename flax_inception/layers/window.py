"""The geometry that convolutions and pools share."""

from collections.abc import Sequence
from contextlib import suppress
from numbers import Integral
from operator import index
from typing import Any, NamedTuple

from ..errors import UserError

Pair = tuple[int, int]
# Pixels on all sides; for rows and for columns, each as a number or as (before, after); Flax's
# "SAME" or "VALID"; or "ceil", PyTorch's unpadded ceil mode.
Padding = int | Sequence[int | Sequence[int]] | str
LAYOUT = ("NHWC", "HWIO", "NHWC")


def pair(value: Any) -> Pair:
    first, second = (value, value) if isinstance(value, Integral) else value
    return index(first), index(second)


def _sides(padding: Any, axis: int, length: int, span: int, stride: int) -> Pair:
    """The pixels before and after one axis."""
    if isinstance(padding, str):
        total = max(span - 1 - (length - 1) % stride, 0)
        named = {
            "same": (total // 2, total - total // 2),
            "valid": (0, 0),
            "ceil": (0, (span - length) % stride),
        }
        if padding.lower() in named:
            return named[padding.lower()]
    else:
        with suppress(TypeError, ValueError):
            rows, columns = (padding, padding) if isinstance(padding, Integral) else padding
            if min(sides := pair((rows, columns)[axis])) >= 0:
                return sides
    raise UserError(
        'The padding is "SAME", "VALID", "ceil", a number of pixels, (rows, columns) or '
        f"((top, bottom), (left, right)), not {padding!r}."
    )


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

        size = pair(size)
        rows, columns = (_sides(padding, i, shape[1 + i], size[i], stride) for i in range(2))
        window = cls(size, stride, (rows, columns))
        if min(window.output(shape)) < 1:
            raise UserError(
                f"A {shape[1]}x{shape[2]} input is too small for a "
                f"{window.size[0]}x{window.size[1]} window. Use larger images."
            )
        return window

    @property
    def strides(self) -> Pair:
        return self.stride, self.stride

    def output(self, shape: tuple[int, ...]) -> Pair:
        """The height and width that the window makes of an [N, H, W, C] input."""
        height, width = (
            (length + sum(sides) - span) // self.stride + 1
            for length, span, sides in zip(shape[1:3], self.size, self.padding, strict=True)
        )
        return height, width


POINT = Window((1, 1), 1, ((0, 0), (0, 0)))  # a 1x1 convolution's
