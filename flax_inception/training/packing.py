"""Hundreds of small arrays as a few long ones.

The host then passes few buffers to each call, the devices exchange the gradient in few pieces, and
the optimiser compiles to a few loops where it would take a few for every layer.
"""

from collections.abc import Mapping
from itertools import accumulate, groupby, pairwise
from math import prod
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from ..ops.copying import join

Tree = dict[str, Any]
Buffers = dict[str, list[Any]]
Shapes = dict[tuple[str, ...], tuple[int, ...]]
KERNELS, VECTORS = "kernels", "vectors"  # weight decay leaves biases and scales alone
LARGE = 2**19  # an array of this size stays alone, which spares copying it in and out at each step


class Packing:
    """Converts between trees shaped like `shapes` and flat buffers, in numpy or under `jit`."""

    def __init__(self, shapes: Mapping[str, Any], dtype: np.dtype) -> None:
        self.dtype = dtype
        kinds: dict[str, Shapes] = {}
        for path, leaf in sorted(flatten_dict(shapes).items()):
            kinds.setdefault(KERNELS if leaf.ndim > 1 else VECTORS, {})[path] = leaf.shape
        self.contents = {kind: _runs(shapes) for kind, shapes in kinds.items()}

    def pack(self, tree: Mapping[str, Any]) -> Buffers:
        leaves = flatten_dict(tree)

        def buffer(shapes: Shapes) -> Any:
            parts = [leaves[path].reshape(-1).astype(self.dtype) for path in shapes]
            if not any(isinstance(part, jax.core.Tracer) for part in parts):
                return np.concatenate(parts)
            return join(*parts) if len(parts) > 1 else parts[0]

        return {kind: list(map(buffer, runs)) for kind, runs in self.contents.items()}

    def unpack(self, buffers: Buffers) -> Tree:
        leaves = {}
        for kind, runs in self.contents.items():
            for buffer, shapes in zip(buffers[kind], runs, strict=True):
                bounds = pairwise(accumulate(map(prod, shapes.values()), initial=0))
                for (path, shape), (start, end) in zip(shapes.items(), bounds, strict=True):
                    leaves[path] = buffer[start:end].reshape(shape)
        return unflatten_dict(leaves)


def _runs(shapes: Shapes) -> list[Shapes]:
    """Each large array, and the runs of small ones between them."""
    runs = groupby(shapes, lambda path: prod(shapes[path]) >= LARGE and path)
    return [{path: shapes[path] for path in run} for _, run in runs]


def to_stored(state: Any) -> dict[str, np.ndarray]:
    """A tree's arrays by path, with each kind's buffers as one: no file depends on `LARGE`."""
    return {path: np.concatenate(x) if _is_buffers(x) else x for path, x in _by_path(state).items()}


def from_stored(stored: Mapping[str, np.ndarray], like: Any) -> Any:
    """The inverse of `to_stored`, for a tree with the shapes of `like`."""

    def cut(whole: np.ndarray, buffers: list[Any]) -> list[np.ndarray]:
        return np.split(whole, np.cumsum([buffer.size for buffer in buffers])[:-1])

    leaves = [cut(stored[p], x) if _is_buffers(x) else stored[p] for p, x in _by_path(like).items()]
    return jax.tree.unflatten(jax.tree.structure(like, _is_buffers), leaves)


def _is_buffers(node: Any) -> bool:
    return isinstance(node, list)


def _by_path(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree, _is_buffers)
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}
