"""Running a graph: each run of layers is one call into generated code, and XLA does the rest."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ...runtime import cores
from .. import xla
from ..constants import conform
from ..graph import (
    BFLOAT16,
    FLOAT32,
    Concat,
    Conv,
    Graph,
    KernelGradient,
    Layer,
    Node,
    Opaque,
    Split,
    is_dense,
    nonnegative,
)
from . import operations
from .convolutions import packs_late
from .library import library
from .region import Region
from .table import build_table
from .target import Target, current

MIN_DENSE_IMAGES = 128


def run(graph: Graph, arrays: xla.Arrays, devices: int) -> None:
    """Add the graph's outputs to `arrays`. So many `devices` share the cores."""
    target, threads = current(), max(cores() // devices, 1)
    graph = replace(graph, nodes=[_with_best_factors(node, target) for node in graph.nodes])
    if not (target.has_bfloat16 or any(map(_needs_whole_batch, graph.nodes))):
        graph = _stored_in_float32(graph)
    after_relu = nonnegative(graph)
    for images, part in graph.regions(_batch_size):
        nodes = part.nodes
        if images is None or all(type(node) in (Layer, Concat, Split) for node in nodes):
            xla.run(nodes, arrays)
            continue
        whole_batch = any(map(_needs_whole_batch, nodes))
        region = Region(target, after_relu, part.inputs, part.outputs, whole_batch)
        operations.add(region, nodes)
        try:
            results = call(region, [arrays[tensor] for tensor in region.inputs], threads)
            arrays.update(zip(region.outputs, results, strict=True))
        except RuntimeError as error:  # LLVM's
            warnings.warn(f"A CPU kernel cannot be made, so XLA will run: {error}", stacklevel=1)
            xla.run(nodes, arrays)


def call(region: Region, inputs: Sequence[Any], threads: int) -> Sequence[jax.Array]:
    kernels = library(region.target)
    table = build_table(region, kernels.slot, threads).view(np.int32)  # JAX would narrow int64
    # Kernels trust these shapes and types, so they must be the very ones that were planned for.
    operands = map(conform, inputs, region.inputs)
    shapes = [jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in region.outputs]
    handler = jax.ffi.ffi_call(kernels.name, shapes)
    return handler(table, region.all_constants(), *region.weights, *operands)


def _batch_size(node: Node) -> int | None:
    return None if isinstance(node, Opaque) or _is_left_to_xla(node) else node.inputs[0].shape[0]


def _is_left_to_xla(node: Node) -> bool:
    """XLA multiplies by a dense layer's float32 weights where they lie. Packing or converting them
    at each call pays only in bfloat16, and for many images."""
    if not is_dense(node) or (isinstance(node, Conv) and not packs_late(node)):
        return False
    return node.dtype == FLOAT32 or node.x.shape[0] < MIN_DENSE_IMAGES


def _needs_whole_batch(node: Node) -> bool:
    """Whether it trains or splits, so that its region runs each operation on all the images."""
    is_backward = getattr(node, "transposed", False) or getattr(node, "argmax", None)
    return bool(is_backward) or not isinstance(node, Layer | Concat)


def _with_best_factors(node: Node, target: Target) -> Node:
    """Without instructions for bfloat16, float32 is quicker."""
    if not (isinstance(node, Conv | KernelGradient) and node.dtype == BFLOAT16):
        return node
    keeps = target.has_bfloat16 and not _is_left_to_xla(node)
    return node if keeps else replace(node, dtype=FLOAT32)


def _stored_in_float32(graph: Graph) -> Graph:
    """It makes new tensors, since a backward pass may share the old ones."""
    made = (node.out for node in graph.nodes if isinstance(node, Layer | Concat))
    inner = (tensor for tensor in made if tensor.dtype == BFLOAT16 and tensor not in graph.outputs)
    wide = {tensor: replace(tensor, dtype=FLOAT32) for tensor in inner}

    def new(tensor: Any) -> Any:
        return wide.get(tensor, tensor)

    def widened(node: Any) -> Node:
        if isinstance(node, Layer):
            return replace(node, x=new(node.x), out=new(node.out), residual=new(node.residual))
        node = replace(node, inputs=tuple(map(new, node.inputs)))
        return replace(node, out=new(node.out)) if isinstance(node, Concat) else node

    return replace(graph, nodes=list(map(widened, graph.nodes)))
