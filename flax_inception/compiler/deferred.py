"""A call that is not traced until its program is lowered, when its platform is known.

Any transformation meanwhile gets the function's `lax` operations.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .lowering import placement

# From arrays, and by keyword a platform with kernels and a number of devices, to arrays.
Function = Callable[..., Sequence[Any]]

deferred = Primitive("deferred")
deferred.multiple_results = True


def defer(
    function: Function,
    arrays: Sequence[Any],
    avals: Sequence[Any],
    transposed: Function | None = None,
) -> list[Any]:
    """`function(*arrays)`, whose results have these `avals`.

    If it is linear in its last arrays, `transposed(cotangents, the others)` gives theirs. A
    cotangent is None where it is zero.
    """
    return deferred.bind(*arrays, function=function, avals=tuple(avals), transposed=transposed)


def jvp(function: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """`jax.jvp`, where some tangents are symbolic zeros."""
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    of_moving = function_of(moving, function, primals)
    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def transpose(function: Function, cotangents: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    """`jax.linear_transpose`, for the arguments that are undefined."""
    linear = [i for i, argument in enumerate(arguments) if ad.is_undefined_primal(argument)]
    of_linear = function_of(linear, function, arguments)
    back = jax.linear_transpose(of_linear, *(arguments[i].aval for i in linear))
    found = dict(zip(linear, back(list(map(ad.instantiate_zeros, cotangents))), strict=True))
    return [found.get(i) for i in range(len(arguments))]


def function_of(places: list[int], function: Function, arguments: Any) -> Function:
    """Of the arguments at these places alone."""

    def partly(*values: Any) -> list[Any]:
        filled = dict(enumerate(arguments)) | dict(zip(places, values, strict=True))
        return list(function(*filled.values()))

    return partly


def _transposed(
    cotangents: Any, *arrays: Any, function: Function, transposed: Any, **_: Any
) -> Any:
    if not transposed:
        return transpose(function, cotangents, arrays)
    found = transposed([None if type(each) is ad.Zero else each for each in cotangents], arrays)
    return [
        each if ad.is_undefined_primal(x) else None for x, each in zip(arrays, found, strict=True)
    ]


def _batched(arrays: Any, axes: Any, function: Function, avals: Any, **_: Any) -> Any:
    return jax.vmap(function, tuple(axes))(*arrays), [0] * len(avals)


def _lowering(context: Any, *operands: Any, function: Function, **_: Any) -> Any:
    platform, devices = placement(context)
    placed = partial(function, platform=platform, devices=devices)
    return mlir.lower_fun(placed, multiple_results=True)(context, *operands)


deferred.def_impl(lambda *arrays, function, **_: function(*arrays))
deferred.def_abstract_eval(lambda *_, avals, **__: avals)
ad.primitive_jvps[deferred] = lambda *both, function, **_: jvp(function, *both)
ad.primitive_transposes[deferred] = _transposed
batching.primitive_batchers[deferred] = _batched
mlir.register_lowering(deferred, _lowering)
