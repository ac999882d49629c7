"""Winograd's minimal filtering (Lavin and Gray, arXiv:1509.09308), for any stride-1 kernel.

Along one axis, m outputs of an r-tap filter need only m + r - 1 multiplications: take tile and
filter to that many points of a polynomial, multiply there, and come back. The channels are summed
between those steps, in one matrix product for each point.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from jax import Array

from ..window import Pair


class Transforms(NamedTuple):
    image: np.ndarray  # [points, points]
    kernel: np.ndarray  # [points, taps]
    output: np.ndarray  # [outputs, points]


@cache
def transforms(outputs: int, taps: int, ratios: tuple[Pair, ...] | None = None) -> Transforms:
    """The three matrices of F(outputs, taps), at the usual points or at these."""
    points = outputs + taps - 1
    # Each point is a ratio u / v, so that infinity is no special case. Tangents of even angles,
    # drawn a little towards 1, round far less than the customary 0, ±1, ±2, ...
    angles = np.arange(points)[:, None] * np.pi / points
    u, v = (np.sign(f) * abs(f.round(12)) ** 0.85 for f in (np.sin(angles), np.cos(angles)))
    if ratios:
        u, v = np.array(ratios, float).T[..., None]

    def evaluation(terms: int) -> np.ndarray:
        return u ** np.arange(terms) * v ** np.arange(terms)[::-1]

    return Transforms(np.linalg.inv(evaluation(points)).T, evaluation(taps), evaluation(outputs).T)


def _transform(rows: np.ndarray, columns: np.ndarray, x: Array) -> Array:
    """Transform the first axis of `x`, a flattened grid, along one side and then the other."""
    y = x
    if rows.size > 1:
        y = rows.astype(x.dtype) @ y.reshape(rows.shape[1], -1)
    if columns.size > 1:
        each_row = np.tile(columns.astype(x.dtype), (len(rows), 1, 1))
        y = each_row @ y.reshape(len(rows), columns.shape[1], -1)
    return y.reshape(-1, *x.shape[1:])


def transform_kernel(kernel: Array, tile: Pair) -> Array:
    """[H, W, C, K] to [points, C, K], for tiles of `tile` outputs."""
    rows, columns = map(transforms, tile, kernel.shape[:2])
    both = np.kron(rows.kernel, columns.kernel).astype(kernel.dtype)
    return (both @ kernel.reshape(both.shape[1], -1)).reshape(-1, *kernel.shape[2:])


def multiply(pixels: Array, kernel: Array, size: Pair, tile: Pair) -> Array:
    """Input tiles [points, T, C] to output tiles [outputs, T, K], with a transformed kernel."""
    rows, columns = map(transforms, tile, size)
    values = _transform(rows.image, columns.image, pixels) @ kernel
    return _transform(rows.output, columns.output, values)
