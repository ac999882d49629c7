"""From a jaxpr to the JAX operations that replace it, in the current trace."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from . import xla
from .constants import conform
from .graph import Graph, Tensor
from .passes import simplify
from .platforms import tuning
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
    return collect(results, arrays, jaxpr.out_avals)


def collect(results: Sequence[Any], arrays: xla.Arrays, avals: Sequence[Any]) -> list[Any]:
    values = (arrays[result] if isinstance(result, Tensor) else result for result in results)
    return list(map(conform, values, avals))


def placement(context: Any) -> tuple[str | None, int]:
    """The platform and this host's number of devices, for a program that is being lowered. The
    platform is None unless kernels can run the program whole on each device."""
    module = context.module_context
    mesh = getattr(module.axis_context, "mesh", None)
    devices = mesh.size if mesh else getattr(module.axis_context, "num_devices", 1)
    whole = devices == 1 or (mesh and set(mesh.axis_names) <= set(module.axis_context.manual_axes))
    (platform, *others), exported = module.platforms, module.lowering_parameters.for_export
    has_kernels = whole and not (others or exported) and backend(platform)
    return platform if has_kernels else None, min(devices, jax.local_device_count())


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
    tuned = tuning(platform)
    return tuned.load() if tuned else None
