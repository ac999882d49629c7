"""From a run of layers to the kernels that compute it, with their weights and constants."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ...ops.window import POINT, Pair, Window
from ..graph import (
    BFLOAT16,
    FLOAT32,
    Concat,
    Conv,
    Layer,
    Pool,
    Tensor,
    Weights,
    is_bare_max_pool,
    is_known,
    namespace,
)
from ..sharing import Packed
from .algorithm import choose_kernel, space_to_depth
from .packing import pack_direct, pack_winograd, panel_width
from .program import CONSTANTS, Kernel, Type, ceil_div, place, round_up
from .target import Target

# Eight bytes of the padding of a max-pool.
MINUS_INFINITY = {
    dtype: int(np.full(8 // dtype.itemsize, -np.inf, dtype).view(np.int64)[0])
    for dtype in (FLOAT32, BFLOAT16)
}


class Result(NamedTuple):
    """A tensor that an operation writes. `gain` and `bias` are places among the constants."""

    tensor: Tensor
    first: int  # the vector of the operation's channels that it starts at
    gain: int = 0
    bias: int = 0
    relu: bool = False
    residual: Tensor | None = None


@dataclass(eq=False)
class Operation:
    kernel: Kernel
    x: Tensor
    window: Window
    depth: int
    results: list[Result]
    vectors: int
    panel: int
    weights: Weights | None = None
    is_packed: bool = True  # if not, `weights` is [taps, rows, K], and each call packs it
    scales: int = 0
    padding: int = 0  # eight bytes of it

    @property
    def inputs(self) -> list[Tensor]:
        return [self.x, *(result.residual for result in self.results if result.residual)]

    @property
    def size(self) -> Pair:
        """Of its output."""
        return self.results[0].tensor.shape[1:3]  # type: ignore[return-value]


@dataclass
class Region:
    """Layers that run in one call. A concatenation is no work: its parts are written in place."""

    target: Target
    nonnegative: set[Tensor]
    inputs: list[Tensor]
    outputs: list[Tensor]
    operations: list[Operation] = field(default_factory=list)
    slices: dict[Tensor, tuple[Tensor, int]] = field(default_factory=dict)  # whole, first channel
    constants: list[Weights] = field(default_factory=lambda: [np.zeros(16, np.float32)])
    _length: int = 16

    def add(self, nodes: Sequence[Layer | Concat]) -> None:
        for first, *siblings in _merge_siblings(nodes):
            if isinstance(first, Concat):
                self._concatenate(first)
            elif isinstance(first, Conv):
                self._convolve([first, *siblings])  # type: ignore[list-item]
            else:
                self._pool(first)

    @property
    def weights(self) -> list[Weights]:
        return [op.weights for op in self.operations if op.weights is not None]

    def all_constants(self) -> Weights:
        return namespace(*self.constants).concatenate(self.constants)

    def _constant(self, values: Weights) -> int:
        """Padded to a line of the cache, so a kernel may load any vector that starts in it."""
        values = values.astype(FLOAT32).reshape(-1)
        start, self._length = self._length, self._length + round_up(values.size, 16)
        self.constants += [values, np.zeros(-values.size % 16, np.float32)]
        return place(CONSTANTS, 4 * start)

    def _result(self, layer: Layer, first: int, scale: Any, shift: Any) -> Result:
        """The layer's true sums are the kernel's `* scale + shift`."""
        each = np.ones(layer.out.shape[3], np.float32)
        each = each if layer.out.scale is None else each / layer.out.scale
        gain = each if layer.gain is None else each * layer.gain
        bias = shift * gain if layer.bias is None else shift * gain + each * layer.bias
        places = self._constant(scale * gain), self._constant(bias)
        return Result(layer.out, first, *places, layer.relu, layer.residual)

    def _concatenate(self, concat: Concat) -> None:
        channel = 0
        for part in concat.inputs:
            taken = part in self.slices or part in self.inputs or part in self.outputs
            if taken or part.dtype != concat.out.dtype:
                copy = Layer(x=part, out=Tensor(part.shape, concat.out.dtype, part.scale))
                self._pool(copy)
                part = copy.out
            self.slices[part] = concat.out, channel
            channel += part.shape[3]

    def _pool(self, layer: Layer) -> None:
        x, kind, window = layer.x, getattr(layer, "kind", "sum"), getattr(layer, "window", POINT)
        vectors = ceil_div(x.shape[3], self.target.lanes)
        kernel, scales, padding = Kernel(kind, Type.of(x.dtype)), 0, 0
        keeps_bits = is_bare_max_pool(layer) and x.dtype == layer.out.dtype
        if keeps_bits and x in self.nonnegative and max(window.size) <= 3:
            kernel, result = (
                Kernel("max_after_relu", kernel.input, window.size),
                Result(layer.out, 0),
            )
        else:
            gains = layer.pixel_gain if isinstance(layer, Pool) else None
            scales = self._constant(np.ones(layer.out.shape[1:3]) if gains is None else gains)
            result = self._result(layer, 0, 1 if x.scale is None else x.scale, 0)
            padding = MINUS_INFINITY.get(x.dtype, 0) if kind == "max" else 0
        operation = Operation(kernel, x, window, x.shape[3], [result], vectors, self.target.panel)
        self.operations.append(replace(operation, scales=scales, padding=padding))

    def _convolve(self, convs: list[Conv]) -> None:
        conv, target = convs[0], self.target
        kernel, x, window, depth = choose_kernel(conv, target), conv.x, conv.window, conv.x.shape[3]
        group = 4 // kernel.input.size
        few_channels = depth % group > 0 or (depth < 16 and window.size[1] > 1)
        by_runs = kernel.kind == "direct" and few_channels
        if by_runs:  # the last four bytes of a run may reach into the next pixels, times zero
            run = window.size[1] * depth
            x = self._pad(conv, _padded(conv, ceil_div(-run % group, depth)))
            window = Window((window.size[0], 1), window.stride, POINT.padding)
            depth = round_up(run, group)
        elif kernel.kind == "winograd" and window.stride > 1:
            dense = space_to_depth(conv)
            x = self._pad(conv, dense.x, window.stride)
            conv, window, depth = dense, dense.window, x.shape[3]
        elif x.dtype != conv.dtype:
            x, window = self._pad(conv, _padded(conv, 0)), window._replace(padding=POINT.padding)

        if late := _packs_late(conv):
            shape = math.prod(kernel.window), -1, conv.out.shape[3]
            packed = Packed(conv.kernel.astype(FLOAT32).reshape(shape))
        elif kernel.kind == "direct":
            kernels = [each.kernel for each in convs]
            packed = pack_direct(kernels, conv.dtype, conv.grid, by_runs, target)
        else:
            packed = pack_winograd(conv.kernel, kernel, conv.grid, target)
        if kernel.kind == "winograd":
            added = Type.of(conv.residual.dtype) if conv.residual else Type.NONE
            kernel = kernel._replace(output=(Type.of(conv.out.dtype), added))

        (weights, *scale_and_shift, point_scales), results, vectors = packed, [], 0
        for each in convs:
            own = slice(vectors * target.lanes, vectors * target.lanes + each.out.shape[3])
            scale, shift = (array[own] if array.ndim else array for array in scale_and_shift)
            results.append(self._result(each, vectors, scale, shift))
            vectors += ceil_div(each.out.shape[3], target.lanes)
        panel, scales = panel_width(target, vectors), self._constant(point_scales)
        self.operations.append(
            Operation(kernel, x, window, depth, results, vectors, panel, weights, not late, scales)
        )

    def _pad(self, conv: Conv, copy: Tensor, stride: int = 1) -> Tensor:
        x, window = conv.x, conv.window._replace(stride=stride)
        rounds = conv.grid and x.scale is None
        gain, zero = (1 / conv.grid.scale[0], conv.grid.zero) if conv.grid and rounds else (1, 0)
        result = Result(copy, 0, self._constant(np.array(gain)), self._constant(np.array(zero)))
        kernel = Kernel("pad", Type.of(x.dtype))
        self.operations.append(Operation(kernel, x, window, x.shape[3], [result], 1, 1))
        return copy


def _packs_late(conv: Conv) -> bool:
    return conv.dtype == FLOAT32 and not is_known(conv.kernel)


def _padded(conv: Conv, extra_columns: int) -> Tensor:
    (images, height, width, channels), (rows, columns) = conv.x.shape, map(sum, conv.window.padding)
    return Tensor((images, height + rows, width + columns + extra_columns, channels), conv.dtype)


def _merge_siblings(nodes: Sequence[Layer | Concat]) -> Iterator[list[Layer | Concat]]:
    """The 1x1 convolutions that open a block's branches become one, which reads the input once."""
    groups: dict[object, list[Layer | Concat]] = {}
    for node in nodes:
        key: object = node
        if isinstance(node, Conv) and node.window == POINT:
            key = node if node.residual or _packs_late(node) else (node.x, node.dtype)
        groups.setdefault(key, []).append(node)
    return iter(groups.values())
