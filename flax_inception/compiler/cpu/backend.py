"""Running a graph: each run of layers is one call into generated code, and XLA does the rest."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import jax
import numpy as np

from ...runtime import cores
from .. import xla
from ..constants import conform
from ..graph import BFLOAT16, FLOAT32, Conv, Graph, Node, Opaque, Pool, nonnegative
from .library import library
from .operations import Region
from .table import build_table
from .target import current


def run(graph: Graph, arrays: xla.Arrays, devices: int) -> None:
    """Add the graph's outputs to `arrays`. So many `devices` share the cores."""
    target, threads = current(), max(cores() // devices, 1)
    graph = graph if target.has_bfloat16 else _in_float32(graph)
    users, after_relu = graph.users(), nonnegative(graph)
    for _, group in groupby(graph.nodes, _batch_size):
        nodes: list[Any] = list(group)
        if not any(isinstance(node, Conv | Pool) for node in nodes):
            xla.run(nodes, arrays)
            continue
        inside, made = set(nodes), [node.out for node in nodes]
        inputs = {t: None for node in nodes for t in node.inputs if t not in made}
        outputs = [tensor for tensor in made if not inside.issuperset(users[tensor])]
        region = Region(target, after_relu, list(inputs), outputs)
        region.add(nodes)
        try:
            results = call(region, [arrays[tensor] for tensor in inputs], threads)
            arrays.update(zip(outputs, results, strict=True))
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
    return None if isinstance(node, Opaque) else node.out.shape[0]


def _in_float32(graph: Graph) -> Graph:
    """Without instructions for bfloat16, float32 is quicker."""
    for node in graph.nodes:
        if not isinstance(node, Opaque) and node.out.dtype == BFLOAT16:
            node.out.dtype = FLOAT32
    widened = (
        replace(n, dtype=FLOAT32) if isinstance(n, Conv) and n.dtype == BFLOAT16 else n
        for n in graph.nodes
    )
    return replace(graph, nodes=list(widened))
