"""Which kernel suits a convolution, by an estimate of its cycles.

With known weights the choice ignores the batch, so an image's answer does too, and all batch sizes
share one copy of the packed weights.
"""

import math
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from ...layers.window import POINT, Pair
from ..graph import Conv, Grid, KernelGradient, Tensor, is_known, namespace
from .kernels.winograd import factors, is_exact, matrices, point_count
from .program import Kernel, Type, ceil_div
from .target import Target
from .transforms import Transforms, amplification

MIN_CHANNELS = 12  # with fewer, transforms cost more than they save
MAX_POINTS = 64
# How many times a direct convolution's rounding error Winograd's may have. int16's digits are
# shared among the channels: the limit is for 192, at which it rounds about as bfloat16 does.
MAX_AMPLIFICATION = {Type.FLOAT32: 64, Type.BFLOAT16: 26, Type.UINT8: 50}
# The cycles to transform one vector at one point of 36: of the input, and of the output.
TRANSFORM_CYCLES, EXACT_CYCLES = {Type.FLOAT32: (4.0, 3.5), Type.INT16: (7.0, 4.0)}, (2.5, 4.0)
FETCH_CYCLES, PACK_CYCLES = 0.05, 0.25  # for a byte of weights: an image's share, and a call's
# In a kernel's gradient: the limit for each type of factors, which are rounded as they are; and the
# cycles to copy a vector of them, and to add up a vector of sums and transform it back.
MAX_GRADIENT_AMPLIFICATION = {Type.FLOAT32: 64, Type.BFLOAT16: 5}
COPY_CYCLES, UNPACK_CYCLES = 2.0, 16.0


def choose_kernel(conv: Conv, target: Target) -> Kernel:
    direct, stride = Kernel("direct", Type.of(conv.dtype)), conv.window.stride
    channels, is_stem = conv.x.shape[3] * stride**2, conv.x.shape[3] < MIN_CHANNELS
    if channels < MIN_CHANNELS or (stride > 1 and not is_stem) or (conv.grid and conv.grid.zero):
        return direct
    dense = space_to_depth(conv)
    size = dense.window.size
    options = (Kernel("winograd", direct.input, size, tile) for tile in _tiles(size))
    cycles = {direct: _cycles(conv, direct, target)}
    cycles |= {k: _cycles(dense, k, target) for k in options if _is_accurate(k, channels)}
    return min(cycles, key=cycles.__getitem__)


def choose_gradient_kernel(node: KernelGradient, target: Target) -> Kernel:
    """bfloat16 may do better with float32 factors, which allow larger tiles."""
    x, gradient, own = (Type.of(each.dtype) for each in (node.x, node.gradient, node))
    direct = Kernel("kernel_gradient", x, types=(gradient, own))
    if node.window.stride > 1 or node.x.shape[3] < MIN_CHANNELS:
        return direct
    options = (
        direct._replace(window=node.window.size, tile=tile, types=(gradient, factors))
        for factors, tile in product(sorted({own, Type.FLOAT32}), _tiles(node.window.size))
    )
    accurate = filter(_is_accurate_gradient, options)
    return min([direct, *accurate], key=lambda kernel: _gradient_cycles(node, kernel, target))


def space_to_depth(conv: Conv) -> Conv:
    """The same convolution at stride 1, of a padded input whose squares of pixels are each one."""
    (rows, columns), stride, _ = conv.window
    if stride == 1:
        return conv
    size = ceil_div(rows, stride), ceil_div(columns, stride)
    padding = (0, -rows % stride), (0, -columns % stride), (0, 0), (0, 0)
    kernel = namespace(conv.kernel).pad(conv.kernel, padding)
    kernel = kernel.reshape(size[0], stride, size[1], stride, *kernel.shape[2:])
    kernel = kernel.transpose(0, 2, 3, 1, 4, 5).reshape(*size, -1, conv.out.shape[3])
    images, height, width, _ = conv.out.shape
    x = Tensor((images, height + size[0] - 1, width + size[1] - 1, kernel.shape[2]), conv.dtype)
    if grid := conv.grid:
        grid = Grid(np.tile(grid.scale, stride**2), 0, np.tile(grid.mean, stride**2))
    return replace(conv, x=x, kernel=kernel, window=POINT._replace(size=size), grid=grid)


def _tiles(size: Pair) -> list[Any]:
    """Two taps would gain less than their kernels take to generate."""
    sides = (range(2, 7) if 1 < taps <= 7 else [1] for taps in size)
    if 2 in size:
        return []
    return [tile for tile in product(*sides) if max(tile) > 1 and (tile[0] == tile[1] or 1 in tile)]


def _is_accurate_gradient(kernel: Kernel) -> bool:
    turned = (Transforms(each.image, each.output.T, each.kernel.T) for each in matrices(kernel))
    limit = MAX_GRADIENT_AMPLIFICATION[kernel.types[1]]
    return point_count(kernel) <= MAX_POINTS and math.prod(map(amplification, turned)) <= limit


def _gradient_cycles(node: KernelGradient, kernel: Kernel, target: Target) -> float:
    (images, height, width, features), channels = node.gradient.shape, node.x.shape[3]
    inputs, outputs = (ceil_div(count, target.lanes) for count in (channels, features))
    if kernel.tile == (1, 1):
        points = math.prod(node.window.size)
        transforms = COPY_CYCLES * (points * inputs + outputs)
    else:
        points = point_count(kernel)
        transforms = points * (inputs + outputs) * TRANSFORM_CYCLES[Type.FLOAT32][0]
    sums = points * channels * outputs
    tiles = ceil_div(height, kernel.tile[0]) * ceil_div(width, kernel.tile[1])
    return tiles * (sums * kernel.types[1].size / 8 + transforms) + sums * UNPACK_CYCLES / images


def _is_accurate(kernel: Kernel, channels: int) -> bool:
    if is_exact(kernel):
        return True
    digits = math.sqrt(192 / channels) if factors(kernel) == Type.INT16 else 1
    error = math.prod(map(amplification, matrices(kernel)))
    return point_count(kernel) <= MAX_POINTS and error <= MAX_AMPLIFICATION[kernel.input] * digits


def _cycles(conv: Conv, kernel: Kernel, target: Target) -> float:
    """For one image, where two vectors are multiplied in each cycle."""
    images, height, width, features = conv.out.shape
    inputs, outputs = (ceil_div(count, target.lanes) for count in (conv.x.shape[3], features))
    if kernel.kind == "direct":
        points, size, transforms = math.prod(conv.window.size), kernel.input.size, 0.0
    else:
        points, size = point_count(kernel), factors(kernel).size
        before, after = EXACT_CYCLES if is_exact(kernel) else TRANSFORM_CYCLES[factors(kernel)]
        transforms = points * (before * inputs + after * outputs) * max(points / 36, 1) ** 0.4
    products = points * ceil_div(conv.x.shape[3] * size, 4) * outputs
    slower = 1 if target.has_vnni or size == 4 else {2: 1.5, 1: 3.5}[size]
    tiles = ceil_div(height, kernel.tile[0]) * ceil_div(width, kernel.tile[1])
    a_byte = FETCH_CYCLES
    if not is_known(conv.kernel):
        a_byte += PACK_CYCLES / images * (1 if size == 4 else 3)
    return tiles * (slower * products / 2 + transforms) + a_byte * products * target.vector_bytes
