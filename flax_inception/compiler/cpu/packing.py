"""Kernels in the order in which the microkernel reads them."""

from collections.abc import Sequence

import numpy as np

from ..graph import Grid, Weights, namespace
from ..quantise import round_columns, round_kernel
from ..sharing import Packed, shared
from .kernels.winograd import KERNEL_NORM, is_exact, is_scaled, matrices, point_count, point_norms
from .program import Kernel, Type, ceil_div
from .target import Target


def panel_width(target: Target, vectors: int) -> int:
    """Even panels, since a narrow one is slower: five vectors are three and two."""
    return ceil_div(vectors, ceil_div(vectors, target.panel))


@shared
def pack_direct(
    kernels: Sequence[Weights], dtype: np.dtype, grid: Grid | None, runs: bool, target: Target
) -> Packed:
    """The kernels side by side, each from the start of a vector. With `runs`, a tap is a row."""
    kernel = np.concatenate([padded(each, 3, target.lanes) for each in kernels], 3)
    rounded = round_kernel(kernel, grid) if grid else Packed(kernel.astype(dtype))
    taps = kernel.shape[0] * (1 if runs else kernel.shape[1])
    matrix = padded(rounded.values.reshape(taps, -1, kernel.shape[3]), 1, 4 // dtype.itemsize)
    panels = _panels(matrix.reshape(1, -1, kernel.shape[3]), target)
    return rounded._replace(values=_interleaved(panels))


@shared
def pack_winograd(weights: Weights, kernel: Kernel, grid: Grid | None, target: Target) -> Packed:
    """An int16 weight's unit is its column's `scale`, times its own among the `point_scales`."""
    rows, columns = matrices(kernel)
    weights = weights.astype(np.float32)
    weights = weights * grid.scale[:, None] if grid else weights
    if is_scaled(kernel):
        scales = point_scales(weights, kernel)
        weights = weights / scales[point_count(kernel) :, None]
    panels = _panels(weights.reshape(-1, *weights.shape[2:]), target)
    both = np.kron(rows.kernel, columns.kernel).astype(np.float32)
    points = both @ panels.reshape(*panels.shape[:2], -1)
    points = points.reshape(len(panels), len(both), *panels.shape[2:])
    if kernel.input == Type.FLOAT32:
        return Packed(points)
    if is_exact(kernel):
        image = np.kron(rows.image, columns.image)
        largest = 255 * np.maximum(image.clip(0).sum(1), -image.clip(None, 0).sum(1))
        values, units = round_columns(points, 32767, largest[:, None])
        scale = np.float32(1)
        at_points = units.reshape(*units.shape[:2], -1, target.lanes).swapaxes(1, 2)
    else:  # one number for a point costs nothing at run time, where a vector would
        at_points = scales[: len(both)]
        norms = np.sqrt(np.einsum("npck,npck->npk", points, points))
        least = np.maximum(norms / KERNEL_NORM, abs(points).max(2) / 32767)
        scale = np.maximum((least / at_points[:, None]).max(1), 1e-30)
        values = np.rint(points / (scale[:, None] * at_points[:, None])[:, :, None])
        at_points = scales
    values = _interleaved(padded(values.astype(np.int16), 2, 2))  # a NaN lives on in its scale
    return Packed(values, scale.reshape(-1) if scale.ndim else scale, point_scales=at_points)


def point_scales(weights: Weights, kernel: Kernel) -> Weights:
    """Where the input is scaled to int16: a number for each point, then a gain for each channel.

    The channels share int16's digits, so each one's size moves from the weights to the input.
    """
    sizes = abs(weights).sum((0, 1, 3))
    gains = np.maximum(sizes / np.maximum(sizes.max(), 1e-30), 1e-12)
    return np.concatenate([point_norms(kernel), gains])


def _panels(matrices: Weights, target: Target) -> Weights:
    """From [points, rows, K] to [panels, points, rows, the columns of a panel]."""
    width = target.lanes * panel_width(target, ceil_div(matrices.shape[2], target.lanes))
    return padded(matrices, 2, width).reshape(*matrices.shape[:2], -1, width).transpose(2, 0, 1, 3)


def _interleaved(panels: Weights) -> Weights:
    """Each column's next four bytes lie together."""
    group = 4 // panels.dtype.itemsize
    return panels.reshape(-1, group, panels.shape[3]).swapaxes(1, 2).reshape(-1)


def padded(array: Weights, axis: int, multiple: int) -> Weights:
    if not (missing := -array.shape[axis] % multiple):
        return array
    return namespace(array).pad(array, [(0, missing * (i == axis)) for i in range(array.ndim)])
