"""Running a graph under JAX's differentiation.

JAX differentiates the opaque equations, and all that was worked out from the weights. Each region
of layers between those has one call for its forward pass and one for its backward pass.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import ClosedJaxpr
from jax.interpreters.ad import JVPTracer

from . import passes, xla
from .backward import backward, has_backward
from .constants import conform, varying
from .deferred import defer
from .graph import AllReduce, Graph, Layer, Node, Opaque, Tensor, is_known, weights_of
from .lowering import collect, run
from .reader import read


@np.errstate(all="ignore")
def differentiable(jaxpr: ClosedJaxpr, *arguments: Any) -> list[Any]:
    """The jaxpr's results, where `jax.jvp` traces some of the arguments."""
    graph, results = read(jaxpr, arguments, for_gradient=True)
    graph = passes.fuse(graph)
    graph = passes.move_pools(passes.fold_gains(graph, _learning(graph)))
    graph = passes.merge_siblings(graph, _learning(graph))
    arrays, learning = dict(graph.given), _learning(graph)

    def kind(node: Node) -> bool | None:
        """Whether it needs a backward pass. A frozen backbone runs as it does in inference."""
        learns = node.outputs[0] in learning
        if isinstance(node, AllReduce) or not isinstance(node, Opaque):
            return learns if not learns or has_backward(node, _is_moving) else None
        return None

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


def _call(region: Graph, arrays: xla.Arrays) -> list[Any]:
    """The region's outputs, from a function of its inputs and its traced weights."""
    operands = {tensor: arrays[tensor] for tensor in region.inputs}
    region = replace(region, nodes=[_with_placeholders(node, operands) for node in region.nodes])
    # Under `shard_map`, weights that vary like the batch get their gradients summed by JAX.
    axes = frozenset().union(*(varying(jax.typeof(array)) for array in operands.values()))
    names, aval = list(operands), partial(_aval, axes=axes)

    def function(graph: Graph, given: Sequence[Tensor], avals: Sequence[Any] = ()) -> Any:
        avals = avals or list(map(aval, graph.outputs))
        return partial(_run, graph, given, avals), avals

    def call(graph: Graph, values: Mapping[Tensor, Any], avals: Sequence[Any] = ()) -> list[Any]:
        run_graph, avals = function(graph, list(values), avals)
        return defer(run_graph, list(values.values()), avals)

    @jax.custom_jvp
    def forward(*values: Any) -> list[Any]:
        return call(region, dict(zip(names, values, strict=True)))

    def linearised(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        pairs = zip(names, tangents, strict=True)
        moving = {name: each for name, each in pairs if not isinstance(each, SymbolicZero)}
        saving, back, seeds = backward(region, list(moving))
        values = dict(zip(names, primals, strict=True))
        values |= zip(saving.outputs, call(saving, values), strict=True)
        kept = [*names, *(tensor for tensor in back.inputs if tensor in saving.outputs)]

        def push(*arrays: Any, **_: Any) -> list[Any]:
            """Forward mode, which is XLA's."""
            given = dict(zip(names, arrays, strict=False))
            outputs, _ = function(replace(region, outputs=list(seeds)), names)

            def of_moving(*moved: Any) -> list[Any]:
                return outputs(*(given | dict(zip(moving, moved, strict=True))).values())

            return jax.jvp(of_moving, [given[name] for name in moving], list(arrays[len(kept) :]))[
                1
            ]

        def pull(cotangents: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
            given = dict(zip([*seeds.values(), *kept], [*cotangents, *arrays], strict=False))
            return [None] * len(kept) + call(back, given, gradient_avals)

        gradient_avals = [aval(name) for name in moving]
        arrays = [*(values[tensor] for tensor in kept), *moving.values()]
        moving = dict.fromkeys(moving)  # the calls outlive this trace, so they may hold no tracer
        found = dict(zip(seeds, defer(push, arrays, list(map(aval, seeds)), pull), strict=True))
        outputs = [values[tensor] for tensor in region.outputs]
        zeros = (zero_from_primal(each, symbolic_zeros=True) for each in outputs)
        return outputs, list(map(found.get, region.outputs, zeros))

    forward.defjvp(linearised, symbolic_zeros=True)
    return forward(*(conform(jnp.asarray(array), aval(name)) for name, array in operands.items()))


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


@np.errstate(all="ignore")
def _run(
    graph: Graph,
    names: Sequence[Tensor],
    avals: Sequence[Any],
    *values: Any,
    platform: str | None = None,
    devices: int = 1,
) -> list[Any]:
    given = dict(zip(names, values, strict=True))

    def with_weights(node: Any) -> Node:
        traced = {
            k: given[each] for k, each in weights_of(node).items() if isinstance(each, Tensor)
        }
        return replace(node, **traced) if traced else node

    graph = Graph(list(map(with_weights, graph.nodes)), graph.outputs, given)
    return collect(graph.outputs, run(graph, platform, devices), avals)


def _aval(tensor: Tensor, axes: frozenset[Any]) -> Any:
    aval = jax.core.ShapedArray(tensor.shape, tensor.dtype)
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=axes))
