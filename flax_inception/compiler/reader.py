"""Reading a jaxpr as a graph. It matches JAX's own primitives, so it knows no library's layers.

An activation is the result of a convolution or a pool, or depends on one. Every other equation is
evaluated as it is met, so whatever depends only on the weights is hoisted out of the graph.
"""

import math
from collections.abc import Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from .constants import as_known, avals, bind, evaluate
from .graph import BFLOAT16, FLOAT32, Graph, Opaque, Tensor, is_known
from .rules import Rules

# Each primitive that only calls a jaxpr, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "remat2": "jaxpr",
    "accelerated": "jaxpr",
}
RESPONSE_NORM = "alexnet_response_norm"  # the name of its `jit`


def read(jaxpr: ClosedJaxpr, arguments: Sequence[Any]) -> tuple[Graph, list[Any]]:
    """The graph, and for each result its tensor or else its value."""
    rules = Rules()
    results = _call(rules, jaxpr, list(map(as_known, arguments)))
    outputs = [result for result in results if isinstance(result, Tensor)]
    return Graph(rules.nodes, outputs, rules.given).pruned(), results


def _call(rules: Rules, jaxpr: ClosedJaxpr | Jaxpr, arguments: Sequence[Any]) -> list[Any]:
    constants = map(as_known, getattr(jaxpr, "consts", ()))
    body: Any = getattr(jaxpr, "jaxpr", jaxpr)
    values = dict(zip([*body.constvars, *body.invars], [*constants, *arguments], strict=True))

    def value(atom: Any) -> Any:
        return as_known(atom.val) if isinstance(atom, Literal) else values[atom]

    for equation in body.eqns:
        results = _equation(rules, equation, list(map(value, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(value, body.outvars))


def _equation(rules: Rules, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    name, params, types = equation.primitive.name, equation.params, avals(equation)
    if name == "jit" and params["name"] == RESPONSE_NORM:
        name = "response_norm"
    if name in CALLS and not params.get("ranges"):
        return _call(rules, params[CALLS[name]], operands)
    if name == "pvary":
        return operands
    active = [operand for operand in operands if isinstance(operand, Tensor)]
    starts = name.startswith(("conv_general", "reduce_window")) and not is_known(operands[0])
    rule = getattr(rules, f"rule_{name}", None) if active or starts else None
    if rule and all(map(_is_supported, types)) and (result := rule(types, *operands, **params)):
        return [result]
    if not active:
        results = evaluate(equation, operands)
        rules.derive(results, operands, converts=name == "convert_element_type")
        return results

    def function(*arrays: Any) -> list[Any]:
        rest = iter(arrays)
        return bind(equation, [next(rest) if isinstance(x, Tensor) else x for x in operands])

    outputs = tuple(Tensor(aval.shape, aval.dtype) for aval in types[len(operands) :])
    rules.nodes.append(Opaque(function, tuple(active), outputs))
    return list(outputs)


def _is_supported(aval: Any) -> bool:
    lengths = getattr(aval, "shape", (0,))
    static = all(isinstance(length, int) and length > 0 for length in lengths)
    return static and aval.dtype in (FLOAT32, BFLOAT16) and math.prod(lengths[:-1]) < 2**30
