"""From a jaxpr to the JAX operations that replace it, in the current trace."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr

from . import xla
from .constants import conform
from .graph import Graph, Tensor
from .passes import simplify
from .quantise import Ranges, quantise
from .reader import read


@np.errstate(all="ignore")  # XLA overflows without a word, so its constants may too
def lower(
    jaxpr: ClosedJaxpr,
    arguments: Sequence[Any],
    platform: str | None,
    ranges: Ranges | None = None,
    devices: int = 1,
) -> list[Any]:
    """The jaxpr's results, in int8 if there are `ranges`. So many `devices` run it at once.

    Without a `platform`, or kernels for it, they are `lax` operations.
    """
    graph, results = read(jaxpr, arguments)
    graph = simplify(graph)
    arrays = run(quantise(graph, ranges) if ranges else graph, platform, devices)
    values = (arrays[result] if isinstance(result, Tensor) else result for result in results)
    return list(map(conform, values, jaxpr.out_avals))


def run(graph: Graph, platform: str | None, devices: int = 1) -> xla.Arrays:
    """The arrays of the graph's outputs, among others."""
    arrays = dict(graph.given)
    if platform and (kernels := backend(platform)):
        kernels(graph, arrays, devices)
    else:
        xla.run(graph.nodes, arrays)
    return arrays


@cache
def backend(platform: str) -> Callable[[Graph, xla.Arrays, int], None] | None:
    """What runs a graph on generated kernels, if the platform has any and they work here."""
    if not find_spec(name := f"{__package__}.{platform}"):
        return None
    return import_module(name).load()
