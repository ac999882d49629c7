"""Which layer feeds which, read from a module's traced computation."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from .tracing import Path, Shape, layer_of, marks_output

CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint")
WINDOWS = {"reduce_window_max": "max pool", "reduce_window_sum": "average pool"}
GLOBAL_POOLS = {"reduce_max": "global max pool", "reduce_sum": "global pool"}
OPERATIONS = {
    "dot_general": "dense",
    "scan": "loop",
    "while": "loop",
    "cond": "condition",
}
JOINS = {"concatenate": "concatenate", "add": "add", "mul": "multiply", "sub": "subtract"}


@dataclass(eq=False)
class Node:
    """An innermost module, or else a product, pool or join that the module at `path` does."""

    path: Path
    operation: str
    shape: Shape  # of one example's output
    inputs: list["Node"] = field(default_factory=list, repr=False)
    is_layer: bool = False


def dataflow(jaxpr: Jaxpr) -> list[Node]:
    """What the results need of the last argument, from that input on, in the order that it ran."""
    numbers = {variable: number for number, variable in enumerate(jaxpr.invars)}
    steps = list(_inlined(jaxpr, numbers, (), count(len(numbers))))
    parents = {path[:end] for _, path, _, _ in steps for end in range(len(path))} | {()}
    nodes = [Node((), "input", _shape(jaxpr.invars[-1]))]
    made_by: dict[int | None, Node] = {len(jaxpr.invars) - 1: nodes[0]}
    running = None  # the innermost module whose equations these are
    for equation, path, operands, results in steps:
        inputs = list(dict.fromkeys(made_by[number] for number in operands if number in made_by))
        if not inputs:
            continue
        if marks_output(equation):
            if running and running.path == path:
                running.shape, running = _shape(equation.invars[0]), None
            continue
        operation, shape = _operation(equation), _shape(equation.outvars[0])
        if path not in parents:
            if running is None or running.path != path:
                nodes.append(running := Node(path, "", shape, is_layer=True))
            node = running
            node.inputs += [each for each in inputs if each not in (node, *node.inputs)]
            node.operation, node.shape = node.operation or operation, shape
        elif operation or len(inputs) > 1:
            name = equation.primitive.name
            nodes.append(node := Node(path, operation or JOINS.get(name, name), shape, inputs))
        else:  # such as a ReLU, a scale or a reshape
            (node,) = inputs
        made_by.update(dict.fromkeys(results, node))
    needed = {made_by.get(_number(numbers, result)) for result in jaxpr.outvars} | {nodes[0]}
    for node in reversed(nodes):
        needed.update(node.inputs if node in needed else ())
    return [node for node in nodes if node in needed]


def _inlined(
    jaxpr: Jaxpr, numbers: dict[Any, Any], outer: Path, fresh: Iterator[int]
) -> Iterator[tuple[JaxprEqn, Path, list[Any], list[Any]]]:
    """Each equation with its layer, operands and results. Calls share jaxprs, hence the numbers."""
    for equation in jaxpr.eqns:
        path = layer_of(equation, outer)
        operands = [_number(numbers, atom) for atom in equation.invars]
        if equation.primitive.name in CALLS:
            body = next(jaxprs_in_params(equation.params))
            inner = dict(zip(body.invars, operands, strict=True))
            yield from _inlined(body, inner, path, fresh)
            results = [_number(inner, atom) for atom in body.outvars]
        else:
            results = [next(fresh) for _ in equation.outvars]
            if results:
                yield equation, path, operands, results
        numbers.update(zip(equation.outvars, results, strict=True))


def _number(numbers: dict[Any, Any], atom: Any) -> int | None:
    return None if isinstance(atom, Literal) else numbers.get(atom)


def _operation(equation: JaxprEqn) -> str:
    """In words, if it deserves a box of its own."""
    name, params = equation.primitive.name, equation.params
    if name == "conv_general_dilated":
        kernel: Any = equation.invars[1].aval
        size = [kernel.shape[axis] for axis in params["dimension_numbers"].rhs_spec[2:]]
        return _window("conv", size, params["window_strides"])
    if name in WINDOWS and params["window_dimensions"][-1] == 1:
        return _window(WINDOWS[name], params["window_dimensions"][1:-1], params["window_strides"])
    if name in GLOBAL_POOLS and tuple(params["axes"]) == (1, 2):
        return GLOBAL_POOLS[name]
    return OPERATIONS.get(name, "")


def _window(kind: str, size: Any, strides: Any) -> str:
    return f"{'x'.join(map(str, size))} {kind}" + (f" /{max(strides)}" if max(strides) > 1 else "")


def _shape(variable: Any) -> Shape:
    return variable.aval.shape[1:]
