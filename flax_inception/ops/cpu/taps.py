"""Tables of the pixels that a sliding window reads, and the gather that follows them.

One gather replaces a pad, many strided slices and a concatenation. Its gradient would be a scatter,
which is slow, so gradients gather along the inverse table instead.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ..window import Pair, Window

OUTSIDE = -1


class Sweep(NamedTuple):
    """A window's path along one axis of an image."""

    length: int
    size: int
    stride: int
    before: int  # padding
    steps: int

    def reads(self) -> np.ndarray:
        """[size, steps]: the pixel under each tap at each step. It may lie in the padding."""
        return np.arange(self.size)[:, None] + np.arange(self.steps) * self.stride - self.before

    def readers(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each [overlap, length]: the taps and steps that read each pixel, and which are real."""
        last_step, first_tap = np.divmod(np.arange(self.length) + self.before, self.stride)
        back = np.arange(-(-self.size // self.stride))[:, None]
        tap, step = first_tap + back * self.stride, last_step - back
        return tap, step, (tap < self.size) & (step >= 0) & (step < self.steps)

    def tiled(self, outputs: int) -> tuple["Sweep", "Sweep"]:
        """The sweeps over the input and over the output that make `outputs` steps at once."""
        tiles = -(-self.steps // outputs)
        return (
            Sweep(self.length, self.size + outputs - 1, self.stride * outputs, self.before, tiles),
            Sweep(self.steps, outputs, outputs, 0, tiles),
        )


class Taps(NamedTuple):
    """A window's path over a batch. Its pixels and its steps are numbered in [N, H, W] order."""

    images: int
    rows: Sweep
    columns: Sweep

    @classmethod
    def of(cls, window: Window, shape: tuple[int, ...]) -> "Taps":
        axes = zip(shape[1:3], window.size, window.padding, window.output(shape), strict=True)
        rows, columns = (Sweep(n, size, window.stride, pad[0], out) for n, size, pad, out in axes)
        return cls(shape[0], rows, columns)

    @property
    def size(self) -> int:
        return self.rows.size * self.columns.size

    @property
    def steps(self) -> int:
        return self.images * self.rows.steps * self.columns.steps

    def tiled(self, tile: Pair) -> tuple["Taps", "Taps"]:
        """The paths over the input and over the output that make a tile of outputs a step."""
        rows, columns = self.rows.tiled(tile[0]), self.columns.tiled(tile[1])
        return Taps(self.images, rows[0], columns[0]), Taps(self.images, rows[1], columns[1])

    def reads(self, clamp: bool = False) -> np.ndarray:
        """[taps, N, out H, out W]: the pixel read; in the padding OUTSIDE, or else the nearest."""
        height, width = self.rows.length, self.columns.length
        row, column = _cross(self.rows.reads(), self.columns.reads())
        pixel = self._number(row.clip(0, height - 1), column.clip(0, width - 1), height, width)
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        return np.where(inside | clamp, pixel, OUTSIDE)

    def readers(self) -> tuple[np.ndarray, np.ndarray]:
        """Each [overlap, N, H, W]: the taps that read a pixel (or OUTSIDE), and at which steps."""
        taps, steps, real = map(_cross, self.rows.readers(), self.columns.readers())
        tap, is_real = taps[0] * self.columns.size + taps[1], real[0] & real[1]
        step = self._number(*steps, self.rows.steps, self.columns.steps) * is_real
        return np.broadcast_to(np.where(is_real, tap, OUTSIDE), step.shape), step

    def _number(self, row: np.ndarray, column: np.ndarray, height: int, width: int) -> np.ndarray:
        return (np.arange(self.images)[:, None, None] * height + row) * width + column


def _cross(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Tables [A, H] and [B, W], each spread to [A * B, 1, H, W]."""
    row, column = np.broadcast_arrays(rows[:, None, :, None], columns[None, :, None, :])
    shape = (len(rows) * len(columns), 1, *row.shape[2:])
    return row.reshape(shape), column.reshape(shape)


def take(x: Array, places: np.ndarray | Array, fill: ArrayLike = 0) -> Array:
    """The pixels of `x` at `places`, as [*places.shape, C], with `fill` for those OUTSIDE."""
    flat, channels = places.reshape(-1, 1).astype(np.int32), x.shape[-1]
    whole_rows = lax.GatherDimensionNumbers((1,), (0,), (0,))
    pixels = lax.gather(x.reshape(-1, channels), flat, whole_rows, (1, channels), mode="clip")
    if not isinstance(flat, np.ndarray) or (flat == OUTSIDE).any():
        pixels = jnp.where(flat == OUTSIDE, jnp.asarray(fill, x.dtype), pixels)
    return pixels.reshape(*places.shape, channels)
