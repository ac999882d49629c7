"""The ranges that int8 needs: measured on typical images, or read from batch norm's weights."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from .ahead import Prepared, Traced
from .graph import Concat, Graph, Layer, Tensor, is_bare_max_pool
from .lowering import run
from .passes import simplify
from .quantise import TINY, Name, Range, Ranges, named_tensors
from .reader import read

# Batch norm leaves each channel a known mean and deviation, but its tails are far from normal.
# They are longest in the last layers, whose channels answer to few things, and strongly.
DEVIATIONS, LAST_DEVIATIONS = 10, 20
MIN_RANGE = 0.4  # as a share of the largest in the layer
MAX_POOL_SHIFT = 0.8  # about how many deviations the largest of a few neighbours adds


class Normal(NamedTuple):
    """Each channel's mean and deviation."""

    mean: np.ndarray
    deviation: np.ndarray

    def after_relu(self, depth: float) -> Range:
        """`depth` is the share of the network that lies before this layer."""
        z = self.mean / self.deviation
        above = (1 + np.vectorize(math.erf)(z / math.sqrt(2))) / 2
        mean = self.mean * above + self.deviation * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
        high = self.mean + (DEVIATIONS + (LAST_DEVIATIONS - DEVIATIONS) * depth**4) * self.deviation
        return Range(0, np.maximum(high, MIN_RANGE * high.max()), mean)


def measure(traced: Traced, images: np.ndarray, platform: str) -> Ranges:
    """What these images bring to each tensor. `traced` takes one at a time."""

    def tensors(graph: Graph, image: Any) -> dict[Name, Any]:
        named = named_tensors(graph)
        arrays = run(replace(graph, outputs=list(named.values())), platform)
        return {name: arrays[tensor].reshape(tensor.shape) for name, tensor in named.items()}

    closed, shapes = _with_graph(traced, tensors)
    prepared = Prepared(closed.jaxpr, jax.device_put(closed.consts), jax.tree.structure(shapes))
    apply, seen = jax.jit(prepared.apply), []
    for image in images:
        arrays = jax.device_get(apply(prepared.arrays, image[None]))
        seen.append({name: (x.min(), x.max(), x.mean((0, 1, 2))) for name, x in arrays.items()})
    columns = {name: zip(*(each[name] for each in seen), strict=True) for name in seen[0]}
    return Ranges(
        {
            name: Range(np.min(lows), np.max(highs), np.mean(means, 0))
            for name, (lows, highs, means) in columns.items()
        }
    )


def from_batch_norm(traced: Traced, variables: Mapping[str, Any], pixels: Range | None) -> Ranges:
    """The range of each ReLU that follows a batch norm, and `pixels` for the images themselves."""
    norms, ranges = dict(_norms(variables)), dict[Name, Range]()

    def collect(graph: Graph, image: Any) -> None:
        normals: dict[Tensor, Normal] = {}  # before the ReLU
        for node in graph.nodes:
            if isinstance(node, Layer) and node.relu and not node.residual:
                if len(found := node.sources & norms.keys()) == 1:
                    normals[node.out] = norms[min(found)]
            elif node.inputs and set(node.inputs) <= normals.keys():
                mean, deviation = np.hstack([normals[x] for x in node.inputs])
                if isinstance(node, Concat):
                    normals[node.out] = Normal(mean, deviation)
                elif is_bare_max_pool(node):
                    normals[node.outputs[0]] = Normal(mean + MAX_POOL_SHIFT * deviation, deviation)
        depths = {tensor: number / len(normals) for number, tensor in enumerate(normals)}
        for name, tensor in named_tensors(graph).items():
            if tensor in normals:
                ranges[name] = normals[tensor].after_relu(depths[tensor])
            elif normals and pixels and graph.given.get(tensor) is image:
                ranges[name] = pixels

    _with_graph(traced, collect)
    return Ranges(ranges)


def _norms(variables: Mapping[str, Any]) -> Iterator[tuple[int, Normal]]:
    """What each batch norm gives, by the id of its running variance."""
    flat = flatten_dict(dict(variables))
    for (collection, *path, name), variance in flat.items():
        if (collection, name) == ("batch_stats", "var"):
            bias = flat.get(("params", *path, "bias"), np.zeros_like(variance))
            scale = flat.get(("params", *path, "scale"), np.ones_like(variance))
            yield id(variance), Normal(bias, np.abs(scale) + TINY)


def _with_graph(traced: Traced, use: Callable[[Graph, Any], Any]) -> tuple[Any, Any]:
    def reading(image: Any) -> Any:
        return use(simplify(read(traced.jaxpr, [*traced.weights, image])[0]), image)

    return jax.make_jaxpr(reading, return_shape=True)(traced.images)
