"""Hundreds of small arrays as one or two long ones.

The host then passes a handful of buffers to each call, the devices exchange the gradient in one
piece, and the optimiser compiles to a few loops where it would take a few for every layer.
"""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from ..ops.copying import join

Tree = dict[str, Any]
Buffers = dict[str, Any]
KERNELS, VECTORS = "kernels", "vectors"  # weight decay leaves biases and scales alone


class Packing:
    """Converts between trees shaped like `shapes` and flat buffers, in numpy or under `jit`."""

    def __init__(self, shapes: Mapping[str, Any], dtype: np.dtype) -> None:
        self.dtype = dtype
        self.shapes: dict[str, dict[tuple[str, ...], tuple[int, ...]]] = {}
        for path, leaf in sorted(flatten_dict(shapes).items()):
            self.shapes.setdefault(KERNELS if leaf.ndim > 1 else VECTORS, {})[path] = leaf.shape

    def pack(self, tree: Mapping[str, Any]) -> Buffers:
        leaves, buffers = flatten_dict(tree), {}
        for name, paths in self.shapes.items():
            parts = [leaves[path].reshape(-1).astype(self.dtype) for path in paths]
            traced = any(isinstance(part, jax.core.Tracer) for part in parts)
            buffers[name] = join(*parts) if traced else np.concatenate(parts)
        return buffers

    def unpack(self, buffers: Buffers) -> Tree:
        leaves = {}
        for name, shapes in self.shapes.items():
            bounds = pairwise(accumulate(map(prod, shapes.values()), initial=0))
            for (path, shape), (start, end) in zip(shapes.items(), bounds, strict=True):
                leaves[path] = buffers[name][start:end].reshape(shape)
        return unflatten_dict(leaves)
