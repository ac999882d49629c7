"""Tables of the pixels that a sliding window reads, and the gather that follows them.

One gather replaces a pad, many strided slices and a concatenation. Its gradient would be a scatter,
which is slow, so gradients gather along the inverse table instead.
"""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..window import Pair, Window
from .copying import bits, widened
from .fusion import apart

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
    """A window's path over one image, whose pixels and steps are numbered row by row.

    Tables are constants of the program, so they cover one image, however large the batch.
    """

    rows: Sweep
    columns: Sweep

    @classmethod
    def of(cls, window: Window, shape: tuple[int, ...]) -> "Taps":
        axes = zip(shape[1:3], window.size, window.padding, window.output(shape), strict=True)
        return cls(*(Sweep(n, size, window.stride, pad[0], out) for n, size, pad, out in axes))

    @property
    def size(self) -> int:
        return self.rows.size * self.columns.size

    @property
    def steps(self) -> int:
        return self.rows.steps * self.columns.steps

    @property
    def pixels(self) -> int:
        return self.rows.length * self.columns.length

    def tiled(self, tile: Pair) -> tuple["Taps", "Taps"]:
        """The paths over the input and over the output that make a tile of outputs a step."""
        rows, columns = self.rows.tiled(tile[0]), self.columns.tiled(tile[1])
        return Taps(rows[0], columns[0]), Taps(rows[1], columns[1])

    def reads(self, clamp: bool = False) -> np.ndarray:
        """[taps, out H, out W]: the pixel read; in the padding OUTSIDE, or else the nearest."""
        height, width = self.rows.length, self.columns.length
        row, column = _cross(self.rows.reads(), self.columns.reads())
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        pixel = row.clip(0, height - 1) * width + column.clip(0, width - 1)
        return np.where(inside | clamp, pixel, OUTSIDE)

    def readers(self) -> tuple[np.ndarray, np.ndarray]:
        """Each [overlap, H, W]: the taps that read a pixel (or OUTSIDE), and at which steps."""
        taps, steps, real = map(_cross, self.rows.readers(), self.columns.readers())
        tap, step = taps[0] * self.columns.size + taps[1], steps[0] * self.columns.steps + steps[1]
        return np.where(real[0] & real[1], tap, OUTSIDE), np.where(real[0] & real[1], step, 0)


def _cross(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Tables [A, H] and [B, W], each spread to [A * B, H, W]."""
    row, column = np.broadcast_arrays(rows[:, None, :, None], columns[None, :, None, :])
    return row.reshape(-1, *row.shape[2:]), column.reshape(-1, *row.shape[2:])


def in_each_image(table: np.ndarray, images: int, apiece: int) -> Array:
    """[images, *table.shape]: one image's numbers as the batch's, which has `apiece` an image."""
    firsts = lax.broadcasted_iota(np.int32, (images, *table.shape), 0) * np.int32(apiece)
    return firsts + table[None].astype(np.int32)


def take(x: Array, places: Array) -> Array:
    """The pixels of a batch at `places`, as [*places.shape, C]."""
    channels, whole_rows = x.shape[-1], lax.GatherDimensionNumbers((1,), (0,), (0,))
    rows = x.reshape(-1, channels)
    pixels = lax.gather(rows, places.reshape(-1, 1), whole_rows, (1, channels), mode="clip")
    return pixels.reshape(*places.shape, channels)


def blanked(pixels: Array, table: np.ndarray | Array) -> Array:
    """`pixels`, with zeros where their table is negative, as OUTSIDE is."""
    if isinstance(table, np.ndarray) and table.min() >= 0:
        return pixels
    outside = jnp.broadcast_to((table < 0)[..., None], pixels.shape)
    return lax.select(outside, jnp.zeros_like(pixels), pixels)


def view(x: Array, table: np.ndarray) -> Array:
    """The `bits` of each image's pixels at the places in `table`, as [N, *table.shape, C]."""
    return blanked(take(bits(x), in_each_image(table, len(x), x.shape[1] * x.shape[2])), table)


def gather_sum(tables: np.ndarray, x: Array) -> Array:
    """The sum of each table's `view`."""

    def total(x: Array) -> Array:
        return reduce(lax.add, (widened(view(x, table)) for table in tables)).astype(x.dtype)

    return apart(total, x)
