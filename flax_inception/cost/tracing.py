"""A module's computation as a jaxpr in which every operation names the layer that made it."""

import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from ..errors import UserError

Path = tuple[str, ...]
Shape = tuple[int, ...]

# Both marks live in the jaxpr itself, so they survive a lifted transform's cache of traces.
_LAYER = re.compile("«(.*?)»")
_OUTPUT = "layer output"


def trace(module: nn.Module, x: jax.ShapeDtypeStruct, options: dict[str, Any]) -> tuple[Any, Jaxpr]:
    """The shapes of the module's parameters, and its computation. Nothing is compiled."""

    def init(x: jax.Array) -> Any:
        return nn.unbox(module.init(jax.random.key(0), x, **options))

    def apply(variables: Any, x: jax.Array) -> Any:
        with nn.intercept_methods(_mark):
            key = jax.random.key(0)
            return module.apply(variables, x, rngs=key, mutable=list(variables), **options)

    variables = jax.eval_shape(init, x)
    return variables.get("params", {}), jax.make_jaxpr(apply)(variables, x).jaxpr


def _mark(method: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
    if context.module.scope is None:
        return method(*args, **kwargs)
    with jax.named_scope(f"«{json.dumps(context.module.path)}»"):
        output = method(*args, **kwargs)
        if context.method_name == "__call__" and isinstance(output, jax.Array):
            checkpoint_name(output, _OUTPUT)
        return output


def layer_of(equation: JaxprEqn, outer: Path) -> Path:
    """The module that made it. `outer` is that of the call around its jaxpr."""
    marks = _LAYER.findall(str(equation.source_info.name_stack))
    return tuple(json.loads(marks[-1])) if marks else outer


def marks_output(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "name" and equation.params["name"] == _OUTPUT


def walk(jaxpr: Jaxpr, outer: Path = ()) -> Iterator[tuple[Path, int, Shape | None]]:
    """Each operation's layer and multiply-adds, and its shape if it marks the layer's output."""
    for equation in jaxpr.eqns:
        path = layer_of(equation, outer)
        yield path, _macs(equation), _shape(equation.outvars[0]) if marks_output(equation) else None
        yield from _walk_inside(equation, path)


def _walk_inside(equation: JaxprEqn, path: Path) -> Iterator[tuple[Path, int, Shape | None]]:
    kind = equation.primitive.name
    bodies = [
        list(walk(body.jaxpr if isinstance(body, ClosedJaxpr) else body, path))
        for body in jax.tree.leaves(list(equation.params.values()))
        if isinstance(body, ClosedJaxpr | Jaxpr)
    ]
    totals = [sum(macs for _, macs, _ in body) for body in bodies]
    if kind == "while" and any(totals):
        raise UserError(
            f"{'.'.join(path) or 'The module'} multiplies inside a while loop, whose number of "
            "steps is unknown until it runs. Use a scan, or a fori_loop with fixed bounds."
        )
    if kind == "cond":
        bodies = [bodies[totals.index(max(totals))]]
    repeats = equation.params["length"] if kind == "scan" else 1
    for body in bodies:
        yield from ((layer, repeats * macs, shape) for layer, macs, shape in body)


def _macs(equation: JaxprEqn) -> int:
    if equation.primitive.name not in ("dot_general", "conv_general_dilated"):
        return 0
    left, right, result = map(_shape, (*equation.invars, *equation.outvars))
    axes = equation.params["dimension_numbers"]
    if equation.primitive.name == "dot_general":
        (contracted, _), _ = axes
        return math.prod(result) * math.prod(left[axis] for axis in contracted)
    # Every weight is used once at each position. A transposed convolution's positions are those of
    # its input: the zeros that it inserts between them cost nothing.
    spreads = zip(
        equation.params["lhs_dilation"], axes.lhs_spec[2:], axes.out_spec[2:], strict=True
    )
    positions = math.prod(left[i] if spread > 1 else result[o] for spread, i, o in spreads)
    return result[axes.out_spec[0]] * positions * math.prod(right)


def _shape(variable: Any) -> Shape:
    return variable.aval.shape
