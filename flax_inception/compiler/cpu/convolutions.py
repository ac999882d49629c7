"""The operations that compute a convolution, and each of its two gradients."""

import math
from dataclasses import replace

import numpy as np

from ...layers.window import POINT, Window
from ..graph import FLOAT32, Conv, Grid, KernelGradient, Tensor, Weights, is_known
from ..sharing import Packed
from .algorithm import choose_gradient_kernel, choose_kernel, space_to_depth
from .packing import pack_direct, pack_winograd, padded, panel_width
from .program import Kernel, Type, ceil_div, round_up
from .region import EVERY_PIXEL, Lattice, Operation, Region, Result
from .transposed import lattices

MIN_DEPTH = 16  # with fewer channels, a tap is a whole row of the window


def convolve(
    region: Region,
    convs: list[Conv],
    lattice: Lattice = EVERY_PIXEL,
    taps: np.ndarray | None = None,
) -> None:
    """Several only if they are 1x1s of one input. With `taps`, the kernel is transposed: it is
    those of its taps, with the two kinds of channel swapped."""
    conv, target = convs[0], region.target
    by_tap = conv.kernel.reshape(-1, *conv.kernel.shape[2:])
    if taps is not None:
        convs = [conv := replace(conv, kernel=by_tap[taps].swapaxes(2, 3))]
    shape = (conv.x.shape[0], *lattice.size(conv.out), conv.out.shape[3])
    conv = replace(conv, out=replace(conv.out, shape=shape))
    kernel, x, window, depth = choose_kernel(conv, target), conv.x, conv.window, conv.x.shape[3]
    group = 4 // kernel.input.size
    by_runs = kernel.kind == "direct" and (depth % group > 0 or _has_few_channels(x, window))
    if by_runs:
        x, window, depth = _as_runs(region, x, window, conv.dtype, group, conv.grid)
    elif kernel.kind == "winograd" and window.stride > 1:
        dense = space_to_depth(conv)
        x = _pad(region, x, window, dense.x, conv.grid)
        conv, window, depth = dense, dense.window, x.shape[3]
    elif x.dtype != conv.dtype:
        x = _pad(region, x, window._replace(stride=1), _padded(x, window, conv.dtype), conv.grid)
        window = window._replace(padding=POINT.padding)

    if late := packs_late(conv):
        taps = None if by_runs else taps  # XLA transposes what it must pad too
        packed = _unpacked(conv.kernel, kernel, window, depth)
        if taps is not None:
            packed = Packed(by_tap.astype(FLOAT32))
    elif kernel.kind == "direct":
        packed = pack_direct(
            [each.kernel for each in convs], conv.dtype, conv.grid, by_runs, target
        )
    else:
        packed = pack_winograd(conv.kernel, kernel, conv.grid, target)
    if kernel.kind == "winograd":
        added = Type.of(conv.residual.dtype) if conv.residual else Type.NONE
        kernel = kernel._replace(types=(Type.of(conv.out.dtype), added))

    (weights, *scale_and_shift, at_points), results, vectors = packed, [], 0
    for each in convs:
        own = slice(vectors * target.lanes, vectors * target.lanes + each.out.shape[3])
        scale, shift = (array[own] if array.ndim else array for array in scale_and_shift)
        results.append(region.result(each, vectors, scale, shift))
        vectors += ceil_div(each.out.shape[3], target.lanes)
    operation = Operation(kernel, x, results, depth, vectors, panel_width(target, vectors), window)
    operation.weights, operation.is_packed, operation.transposed_taps = weights, not late, taps
    operation.scales, operation.lattice = region.constant(at_points), lattice
    region.operations.append(operation)


def input_gradient(region: Region, conv: Conv) -> None:
    """A convolution with the taps reversed, and the two kinds of channel swapped."""
    for lattice, window, taps in lattices(conv.window, conv.x, conv.out):
        if not taps.size:  # a sum of nothing
            depth, target = conv.out.shape[3], region.target
            kernel, vectors = Kernel("sum", Type.FLOAT32), ceil_div(depth, target.lanes)
            zeros = Operation(kernel, conv.x, [region.result(conv)], depth, vectors, target.panel)
            region.operations.append(replace(zeros, window=window, lattice=lattice))
            continue
        convolve(region, [replace(conv, window=window, transposed=False)], lattice, taps)


def kernel_gradient(region: Region, node: KernelGradient) -> None:
    x, window, depth, target = node.x, node.window, node.x.shape[3], region.target
    kernel = choose_gradient_kernel(node, target)
    if kernel.tile == (1, 1) and _has_few_channels(x, window):
        x, window, depth = _as_runs(region, x, window, x.dtype)
    vectors = ceil_div(node.out.shape[3], target.lanes)
    panel, results = panel_width(target, vectors), [Result(node.out)]
    operation = Operation(kernel, x, results, depth, vectors, panel, window)
    region.operations.append(replace(operation, operands=(node.gradient,), over=node.gradient))


def packs_late(conv: Conv) -> bool:
    return not (conv.grid or is_known(conv.kernel))


def _unpacked(weights: Weights, kernel: Kernel, window: Window, depth: int) -> Packed:
    """As the kernel `pack` reads them."""
    weights = weights.astype(FLOAT32)
    by_tap = padded(weights.reshape(math.prod(window.size), -1, weights.shape[3]), 1, depth)
    return Packed(by_tap.reshape(math.prod(kernel.window), -1, weights.shape[3]))


def _has_few_channels(x: Tensor, window: Window) -> bool:
    return x.shape[3] < MIN_DEPTH and window.size[1] > 1


def _as_runs(
    region: Region,
    x: Tensor,
    window: Window,
    dtype: np.dtype,
    group: int = 1,
    grid: Grid | None = None,
) -> tuple[Tensor, Window, int]:
    """An input, window and depth in which each row of the window is one tap.

    Its last `group` of values may reach into the next pixels, times zero.
    """
    run = window.size[1] * x.shape[3]
    copy = _padded(x, window, dtype, extra_columns=ceil_div(-run % group, x.shape[3]))
    copy = _pad(region, x, window._replace(stride=1), copy, grid)
    return copy, Window((window.size[0], 1), window.stride, POINT.padding), round_up(run, group)


def _pad(region: Region, x: Tensor, window: Window, copy: Tensor, grid: Grid | None) -> Tensor:
    gain, zero = (1 / grid.scale[0], grid.zero) if grid and x.scale is None else (1, 0)
    result = Result(copy, 0, region.constant(np.array(gain)), region.constant(np.array(zero)))
    kernel = Kernel("pad", Type.of(x.dtype))
    region.operations.append(Operation(kernel, x, [result], x.shape[3], 1, 1, window))
    return copy


def _padded(x: Tensor, window: Window, dtype: np.dtype, extra_columns: int = 0) -> Tensor:
    (images, height, width, channels), (rows, columns) = x.shape, map(sum, window.padding)
    return Tensor((images, height + rows, width + columns + extra_columns, channels), dtype)
