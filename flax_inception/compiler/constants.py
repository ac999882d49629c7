"""Equations on known arrays, such as batch norm's gain, worked out by NumPy while compiling."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from .graph import BFLOAT16, FLOAT32, is_known

MAX_BROADCAST = 2**14


def _broadcast(x: np.ndarray, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    lengths = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([lengths.get(axis, 1) for axis in range(len(shape))]), shape)


def _reshape(x: np.ndarray, new_sizes: Any, dimensions: Any, **_: Any) -> np.ndarray:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


RULES: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, **_: x + y,
    "sub": lambda x, y, **_: x - y,
    "mul": lambda x, y, **_: x * y,
    "div": lambda x, y, **_: x / y,
    "neg": lambda x, **_: -x,
    "sqrt": lambda x, **_: np.sqrt(x),
    "rsqrt": lambda x, **_: 1 / np.sqrt(x),
    "convert_element_type": lambda x, **_: x,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": lambda x, dimensions, **_: x.squeeze(dimensions),
    "transpose": lambda x, permutation, **_: x.transpose(permutation),
}


def as_known(value: Any) -> Any:
    """A floating-point array as NumPy's, unless it is traced."""
    floating = jnp.issubdtype(getattr(value, "dtype", type(value)), np.floating)
    return np.asarray(value) if floating and not isinstance(value, jax.core.Tracer) else value


def avals(equation: JaxprEqn) -> list[Any]:
    """The shapes and types of its operands, and then of its results."""
    return [variable.aval for variable in (*equation.invars, *equation.outvars)]


def evaluate(equation: JaxprEqn, values: Sequence[Any]) -> list[Any]:
    """A known bfloat16 result keeps float32's digits, as XLA's own fusions may."""
    floats = all(aval.dtype in (FLOAT32, BFLOAT16) for aval in avals(equation))
    if equation.params.get("new_dtype") in (FLOAT32, BFLOAT16) and isinstance(values[0], int):
        values, floats = [np.float32(values[0])], True  # a ReLU's 0
    rule = RULES.get(equation.primitive.name) if floats and is_known(*values) else None
    if rule and _is_small(avals(equation)[-1].shape, values):
        with np.errstate(all="ignore"):
            wide = (np.asarray(value, np.float32) for value in values)
            return [np.asarray(rule(*wide, **equation.params))]
    return bind(equation, values)


def _is_small(shape: tuple[Any, ...], operands: Sequence[np.ndarray]) -> bool:
    """A large broadcast is cheaper to make again than to store."""
    static = all(isinstance(length, int) for length in shape)
    return static and math.prod(shape) <= max(MAX_BROADCAST, *(x.size for x in operands))


def bind(equation: JaxprEqn, values: Sequence[Any]) -> list[Any]:
    """Run the equation in the current trace."""
    operands = map(conform, values, (variable.aval for variable in equation.invars))
    with equation.ctx.manager:
        results = equation.primitive.bind(
            *operands, **equation.primitive.get_bind_params(equation.params)
        )
    return list(results) if equation.primitive.multiple_results else [results]


def conform(value: Any, aval: Any) -> Any:
    """Undo the reshapes, conversions and casts that the graph leaves out."""
    if np.shape(value) != aval.shape:
        value = value.reshape(aval.shape)
    if getattr(value, "dtype", aval.dtype) != aval.dtype:
        value = value.astype(aval.dtype)
    if not hasattr(aval, "manual_axis_type") or not jax.sharding.get_abstract_mesh().manual_axes:
        return value
    wanted, actual = varying(aval), varying(jax.typeof(value))
    if actual - wanted:  # such as batch statistics, which are the same on each device already
        value = lax.pmean(value, tuple(actual - wanted))
    return lax.pcast(value, tuple(wanted - actual), to="varying") if wanted - actual else value


def varying(aval: Any) -> frozenset[Any]:
    """The axes of a `shard_map` along which it differs from device to device."""
    return aval.manual_axis_type.varying
