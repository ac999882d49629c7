"""Reading a jaxpr as a graph. It matches JAX's own primitives, so it knows no library's layers.

An activation is the result of a convolution or a pool, or depends on one. Every other equation is
evaluated as it is met, so whatever depends only on the weights is hoisted out of the graph.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from .constants import as_known, avals, bind, evaluate
from .graph import BFLOAT16, FLOAT32, Graph, Opaque, Tensor, is_known
from .platforms import decomposition
from .rules import Rules

# Each primitive that only calls a jaxpr, and the parameter that holds it.
CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "accelerated": "jaxpr"}
# And those that also say how it is differentiated.
CUSTOM_CALLS = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr", "remat2": "jaxpr"}
MARKED = ("alexnet_response_norm", "training_batch_norm")  # a `jit` that is one layer, by its name


def read(
    jaxpr: ClosedJaxpr, arguments: Sequence[Any], for_gradient: bool = False
) -> tuple[Graph, list[Any]]:
    """The graph, and for each result its tensor or else its value."""
    rules = Rules()
    results = _call(rules, jaxpr, list(map(as_known, arguments)), for_gradient)
    outputs = [result for result in results if isinstance(result, Tensor)]
    return Graph(rules.nodes, outputs, rules.given).pruned(), results


def _call(
    rules: Rules, jaxpr: ClosedJaxpr | Jaxpr, arguments: Sequence[Any], for_gradient: bool
) -> list[Any]:
    constants = map(as_known, getattr(jaxpr, "consts", ()))
    body: Any = getattr(jaxpr, "jaxpr", jaxpr)
    values = dict(zip([*body.constvars, *body.invars], [*constants, *arguments], strict=True))

    def value(atom: Any) -> Any:
        return as_known(atom.val) if isinstance(atom, Literal) else values[atom]

    for equation in body.eqns:
        results = _equation(rules, equation, list(map(value, equation.invars)), for_gradient)
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(value, body.outvars))


def _equation(
    rules: Rules, equation: JaxprEqn, operands: list[Any], for_gradient: bool
) -> list[Any]:
    name, params, types = equation.primitive.name, equation.params, avals(equation)
    if name == "jit" and params["name"] in MARKED:
        name = params["name"]
    if name in CALLS and not params.get("ranges"):
        return _call(rules, params[CALLS[name]], operands, for_gradient)
    if name in CUSTOM_CALLS:
        body = params[CUSTOM_CALLS[name]]
        if not for_gradient or (_is_relu(body, types) and isinstance(operands[0], Tensor)):
            return _call(rules, body, operands, for_gradient=False)
    if name == "pvary":
        return operands
    active = [operand for operand in operands if isinstance(operand, Tensor)]
    starts = name.startswith(("conv_general", "reduce_window")) and not is_known(operands[0])
    rule = getattr(rules, f"rule_{name}", None) if active or starts else None
    if name == "max" and for_gradient:  # at 0, its gradient is not a ReLU's
        rule = None
    if rule and all(map(_is_supported, types)):
        if result := rule(types, *operands, **params):
            return result if isinstance(result, list) else [result]
        if name == "conv_general_dilated" and (simpler := decomposition(equation)):
            return _call(rules, jax.make_jaxpr(simpler)(*types[:2]), operands, for_gradient)
    if not active:
        results = evaluate(equation, operands)
        rules.derive(results, operands, converts=name == "convert_element_type")
        return results

    def function(*arrays: Any) -> list[Any]:
        rest = iter(arrays)
        return bind(equation, [next(rest) if isinstance(x, Tensor) else x for x in operands])

    outputs = tuple(Tensor(aval.shape, aval.dtype) for aval in types[len(operands) :])
    weights = tuple(x for x in operands if not isinstance(x, Tensor))
    rules.nodes.append(Opaque(function, tuple(active), outputs, weights))
    return list(outputs)


def _is_relu(body: Any, types: Sequence[Any]) -> bool:
    """Whether it is JAX's own, on images. Another may have any gradient."""
    source = getattr(body, "jaxpr", body).debug_info.func_src_info
    return source == _relu_source() and types[0].ndim in (2, 4) and _is_supported(types[0])


@cache
def _relu_source() -> str:
    (call,) = jax.make_jaxpr(jax.nn.relu)(0.0).eqns
    body = call.params["call_jaxpr"]
    return getattr(body, "jaxpr", body).debug_info.func_src_info


def _is_supported(aval: Any) -> bool:
    lengths = getattr(aval, "shape", (0,))
    static = all(isinstance(length, int) and length > 0 for length in lengths)
    return static and aval.dtype in (FLOAT32, BFLOAT16) and math.prod(lengths[:-1]) < 2**30
