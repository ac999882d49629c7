"""Running a graph under JAX's differentiation.

JAX differentiates the opaque equations, and all that was worked out from the weights. Each region
of layers between those has one call for its forward pass and one for its backward pass.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import ClosedJaxpr
from jax.interpreters.ad import JVPTracer
from jax.sharding import NamedSharding, PartitionSpec

from . import passes, xla
from .backward import Differentiated, has_backward
from .constants import conform, varying
from .deferred import defer, function_of
from .graph import Graph, Layer, Node, Opaque, Tensor, is_known, weights_of
from .lowering import collect, run
from .reader import read

Axes = frozenset[Any]  # of a `shard_map`, along which a region differs from device to device


@np.errstate(all="ignore")
def differentiable(jaxpr: ClosedJaxpr, *arguments: Any) -> list[Any]:
    """The jaxpr's results, where `jax.jvp` traces some of the arguments."""
    graph, results = read(jaxpr, arguments, for_gradient=True)
    graph = passes.fuse(graph)
    graph = passes.move_pools(passes.fold_gains(graph, _learning(graph)))
    graph = passes.merge_siblings(graph, _learning(graph))
    arrays, learning = dict(graph.given), _learning(graph)

    def kind(node: Node) -> bool | None:
        """Whether it needs a backward pass, or None to leave it to JAX. A frozen backbone needs
        none, and runs as it does in inference."""
        if type(node) is Opaque:  # an `AllReduce` stays within its batch norm's region
            return None
        if node.outputs[0] not in learning:
            return False
        return True if has_backward(node, _is_moving) else None

    for learns, region in graph.regions(kind):
        if learns is None:
            xla.run(region.nodes, arrays)
        else:
            arrays.update(zip(region.outputs, _call(region, arrays), strict=True))
    return collect(results, arrays, jaxpr.out_avals)


def _is_moving(value: Any) -> bool:
    return isinstance(value, JVPTracer)


def _learning(graph: Graph) -> set[Tensor]:
    """The tensors that depend on what is being differentiated by."""
    found = {tensor for tensor, array in graph.given.items() if _is_moving(array)}
    for node in graph.nodes:
        weights = node.weights if isinstance(node, Opaque) else weights_of(node).values()
        if found.intersection(node.inputs) or any(map(_is_moving, weights)):
            found.update(node.outputs)
    return found


@dataclass(frozen=True, eq=False)
class GraphFunction:
    """A graph, as a function of the arrays of its `inputs`. It outlives the trace that makes it, so
    it holds no tracer: its traced weights are tensors among those inputs."""

    graph: Graph
    inputs: list[Tensor]
    avals: list[Any]  # of its results

    @np.errstate(all="ignore")
    def __call__(self, *arrays: Any, platform: str | None = None, devices: int = 1) -> list[Any]:
        given = dict(zip(self.inputs, arrays, strict=True))
        nodes = [_with_weights(node, given) for node in self.graph.nodes]
        graph = Graph(nodes, self.graph.outputs, given)
        return collect(graph.outputs, run(graph, platform, devices), self.avals)

    def deferred(self, *arrays: Any) -> list[Any]:
        return defer(self, arrays, self.avals)


def _call(region: Graph, arrays: xla.Arrays) -> list[Any]:
    """The region's outputs, which JAX differentiates by `_jvp`."""
    operands = {tensor: arrays[tensor] for tensor in region.inputs}
    region = replace(region, nodes=[_with_placeholders(node, operands) for node in region.nodes])
    # Under `shard_map`, weights that vary like the batch get their gradients summed by JAX.
    axes = frozenset().union(*(varying(jax.typeof(array)) for array in operands.values()))
    values = list(map(conform, map(jnp.asarray, operands.values()), _avals(operands, axes)))
    forward = GraphFunction(region, list(operands), _avals(region.outputs, axes))
    if not any(map(_is_moving, values)):  # an outer gradient may want what has no backward pass
        return forward.deferred(*values)
    call = jax.custom_jvp(forward.deferred)
    call.defjvp(partial(_jvp, forward, axes), symbolic_zeros=True)
    return call(*values)


def _jvp(
    forward: GraphFunction, axes: Axes, primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """One call gives the outputs, and the residuals that the backward pass reads. Another gives the
    outputs' tangents, and reverse mode transposes it into the backward pass."""
    region, inputs = forward.graph, forward.inputs
    places = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
    moving = [inputs[i] for i in places]
    both = Differentiated(region, moving)
    saving, seeds = both.forward, both.seeds

    saved = GraphFunction(saving, inputs, _avals(saving.outputs, axes)).deferred(*primals)
    values = dict(zip([*inputs, *saving.outputs], [*primals, *saved], strict=True))
    residuals = [*inputs, *both.saved]
    moved = GraphFunction(replace(region, outputs=list(seeds)), inputs, _avals(seeds, axes))
    found = defer(
        partial(_forward_mode, moved, places, len(residuals)),
        [*(values[tensor] for tensor in residuals), *(tangents[i] for i in places)],
        moved.avals,
        transposed=partial(_reverse_mode, both, residuals, _avals(moving, axes)),
    )
    outputs, by_output = [values[t] for t in region.outputs], dict(zip(seeds, found, strict=True))
    zeros = (zero_from_primal(each, symbolic_zeros=True) for each in outputs)
    return outputs, list(map(by_output.get, region.outputs, zeros))


def _forward_mode(
    function: GraphFunction, places: list[int], residuals: int, *arrays: Any, **_: Any
) -> list[Any]:
    """XLA's, on any platform. `arrays` are so many residuals, and the tangents at `places`."""
    primals, tangents = arrays[: len(function.inputs)], list(arrays[residuals:])
    of_moving = function_of(places, function, primals)
    return jax.jvp(of_moving, [primals[i] for i in places], tangents)[1]


def _reverse_mode(
    both: Differentiated,
    residuals: list[Tensor],
    avals: list[Any],
    cotangents: Sequence[Any],
    arrays: Sequence[Any],
) -> list[Any]:
    """An output that the loss does not use, as for running averages, costs no pass."""
    given = {out: g for out, g in zip(both.seeds, cotangents, strict=True) if g is not None}
    seeds = {out: both.seeds[out] for out in given}
    gradients = GraphFunction(both.backward(seeds), [*seeds.values(), *residuals], avals)
    return [None] * len(residuals) + gradients.deferred(*given.values(), *arrays[: len(residuals)])


def _with_placeholders(node: Node, operands: xla.Arrays) -> Node:
    """Each traced weight becomes a tensor, whose array goes to `operands`."""
    if not isinstance(node, Layer):
        return node
    traced = {name: each for name, each in weights_of(node).items() if not is_known(each)}
    if "bias" in traced:
        traced["bias"] = jnp.broadcast_to(traced["bias"], node.out.shape[3:])
    tensors: Any = {name: Tensor(each.shape, each.dtype) for name, each in traced.items()}
    operands.update(zip(tensors.values(), traced.values(), strict=True))
    return replace(node, **tensors)


def _with_weights(node: Any, arrays: xla.Arrays) -> Node:
    """The reverse of `_with_placeholders`."""
    traced = {name: arrays[t] for name, t in weights_of(node).items() if isinstance(t, Tensor)}
    return replace(node, **traced) if traced else node


def _avals(tensors: Iterable[Tensor], axes: Axes) -> list[Any]:
    whole = NamedSharding(jax.sharding.get_abstract_mesh(), PartitionSpec())
    avals = (jax.core.ShapedArray(t.shape, t.dtype, sharding=whole) for t in tensors)
    return [a.update(manual_axis_type=a.manual_axis_type.update(varying=axes)) for a in avals]
