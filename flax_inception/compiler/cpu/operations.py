"""From a run of nodes to the operations that compute it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...layers.window import POINT
from ..graph import (
    BFLOAT16,
    FLOAT32,
    ByChannel,
    Concat,
    Conv,
    KernelGradient,
    Layer,
    Pool,
    Split,
    Tensor,
    is_bare_max_pool,
)
from . import convolutions
from .program import Kernel, Type, ceil_div
from .region import Operation, Region, Result
from .transposed import lattices

# Eight bytes of the padding of a max-pool.
MINUS_INFINITY = {
    dtype: int(np.full(8 // dtype.itemsize, -np.inf, dtype).view(np.int64)[0])
    for dtype in (FLOAT32, BFLOAT16)
}


def add(region: Region, nodes: Sequence[Any]) -> None:
    for node, *siblings in _merge_siblings(nodes):
        match node:
            case Concat():
                _concatenate(region, node)
            case Split():
                _split(region, node)
            case ByChannel():
                _by_channel(region, node)
            case KernelGradient():
                convolutions.kernel_gradient(region, node)
            case Conv(transposed=True):
                convolutions.input_gradient(region, node)
            case Conv():
                convolutions.convolve(region, [node, *siblings])
            case Pool(argmax=Tensor()):
                _with_argmax(region, node)
            case Pool(transposed=True):
                _sum_gradient(region, node)
            case _:
                _pool(region, node)


def _concatenate(region: Region, concat: Concat) -> None:
    channel = 0
    for part in concat.inputs:
        taken = part in region.slices or part in region.inputs or part in region.outputs
        if taken or part.dtype != concat.out.dtype:
            copy = Layer(x=part, out=Tensor(part.shape, concat.out.dtype, part.scale))
            _pool(region, copy)
            part = copy.out
        region.slices[part] = concat.out, channel
        channel += part.shape[3]


def _split(region: Region, split: Split) -> None:
    channel = 0
    for part in split.outputs:
        view = Tensor(part.shape, split.x.dtype) if part in region.outputs else part
        region.slices[view] = split.x, channel
        if view is not part:
            _pool(region, Layer(x=view, out=part))
        channel += part.shape[3]


def _per_pixel(region: Region, kernel: Kernel, x: Tensor, result: Result, **rest: Any) -> None:
    """An operation that keeps the channels apart."""
    depth, target = x.shape[3], region.target
    vectors = ceil_div(depth, target.lanes)
    region.operations.append(Operation(kernel, x, [result], depth, vectors, target.panel, **rest))


def _pool(region: Region, layer: Layer) -> None:
    x, kind, window = layer.x, getattr(layer, "kind", "sum"), getattr(layer, "window", POINT)
    keeps_bits = is_bare_max_pool(layer) and x.dtype == layer.out.dtype
    if keeps_bits and x in region.nonnegative and max(window.size) <= 3:
        kernel = Kernel("max_after_relu", Type.of(x.dtype), window.size)
        return _per_pixel(region, kernel, x, Result(layer.out), window=window)
    gains = getattr(layer, "pixel_gain", None)
    return _per_pixel(
        region,
        Kernel(kind, Type.of(x.dtype)),
        x,
        region.result(layer, scale=1 if x.scale is None else x.scale),
        window=window,
        scales=0 if gains is None else region.constant(gains),
        padding=MINUS_INFINITY.get(x.dtype, 0) if kind == "max" else 0,
    )


def _sum_gradient(region: Region, pool: Pool) -> None:
    kernel = Kernel("sum", Type.of(pool.x.dtype))
    for lattice, window, _ in lattices(pool.window, pool.x, pool.out):
        _per_pixel(region, kernel, pool.x, region.result(pool), window=window, lattice=lattice)


def _with_argmax(region: Region, pool: Pool) -> None:
    """A max-pool that is being differentiated, or its gradient."""
    x, window, stored = pool.x, pool.window, Type.of(pool.x.dtype)
    added = pool.residual if pool.transposed else None  # a gradient's kernel adds it itself
    alone = replace(pool, residual=None) if added else pool
    is_all = alone.is_bare and pool.out.dtype == x.dtype
    added = added if is_all else None
    out = pool.out if is_all else Tensor(pool.out.shape, x.dtype)
    if pool.transposed:
        rows, columns = (ceil_div(span, window.stride) for span in window.size)
        types = stored, Type.of(added.dtype) if added else Type.NONE
        kernel = Kernel("max_gradient", stored, (rows, columns), types=types)
    else:
        kind = "argmax_after_relu" if x in region.nonnegative else "argmax"
        kernel = Kernel(kind, stored, window.size)
    _per_pixel(
        region, kernel, x, Result(out, residual=added), window=window, operands=(pool.argmax,)
    )
    if not is_all:
        rest: Any = {name: getattr(pool, name) for name in ("gain", "bias", "residual", "relu")}
        _pool(region, Layer(x=out, out=pool.out, **rest))


def _by_channel(region: Region, node: ByChannel) -> None:
    """Its operands are its other image, its vectors, and then its outputs."""
    (x, *others), out = node.images, node.outputs[0]
    types = Type.of(node.images[-1].dtype), Type.of(out.dtype)
    _per_pixel(
        region,
        Kernel(node.kind, Type.of(x.dtype), types=types),
        x,
        Result(out),
        scales=region.constant(np.array([node.epsilon, 0 if node.relu else -np.inf])),
        operands=(*others, *node.vectors, *node.outputs),
        over=x,
    )


def _merge_siblings(nodes: Sequence[Any]) -> Iterator[list[Any]]:
    """The 1x1 convolutions that open a block's branches become one, which reads the input once."""
    groups: dict[object, list[Any]] = {}
    for node in nodes:
        key: object = node
        if isinstance(node, Conv) and node.window == POINT and not node.transposed:
            key = node if node.residual or convolutions.packs_late(node) else (node.x, node.dtype)
        groups.setdefault(key, []).append(node)
    return iter(groups.values())
