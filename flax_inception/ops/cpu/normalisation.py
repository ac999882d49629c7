"""Batch norm and its ReLU as one operation, whose gradient keeps only the input.

XLA's reductions take only stored float32, so each would cost several passes over memory. Here one
pass sums a few rows at a time, and leaves XLA little to reduce.
"""

from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..batch_axis import BatchAxis, Moments, pooled
from .copying import bits, widened
from .fusion import apart
from .relu import where_positive
from .sizes import largest_divisor

MOST_ROWS = 8  # more spill out of the registers
Saved = tuple[Array, Array, Array, Array, Array]


def _rows(x: Array) -> list[Array]:
    """The first row of each small group, the second, and so on."""
    size = largest_divisor(len(x), MOST_ROWS)
    groups = bits(x).reshape(-1, size, x.shape[-1])
    return [widened(groups[:, row]) for row in range(size)]


def _total(rows: list[Array]) -> Array:
    return reduce(lax.add, rows)


def _in_one_pass(both: Callable[..., tuple[Array, Array]], *arrays: Array) -> tuple[Array, Array]:
    """XLA makes a pass for each result, so the two travel as one complex number."""
    result = apart(lambda *arrays: lax.complex(*both(*arrays)), *arrays)
    return result.real, result.imag


def _group_moments(x: Array) -> tuple[Array, Array]:
    rows = _rows(x)
    mean = _total(rows) / len(rows)
    return mean, _total([jnp.square(row - mean) for row in rows]) / len(rows)


def _forward(
    x: Array, scale: Array, offset: Array, epsilon: float, relu: bool, axis: BatchAxis
) -> tuple[tuple[Array, Moments], Saved]:
    batch = pooled(*_in_one_pass(_group_moments, x), len(x), axis)
    inverse = lax.rsqrt(batch.variance + epsilon)
    y = (widened(bits(x)) - batch.mean) * (scale * inverse) + offset
    y = jnp.maximum(y, 0) if relu else y
    return (y.astype(x.dtype), batch), (x, batch.mean, inverse, scale * inverse, offset)


def _backward(
    epsilon: float, relu: bool, axis: BatchAxis, saved: Saved, gradients: tuple[Array, Moments]
) -> tuple[Array, Array, Array]:
    (x, mean, inverse, gain, offset), gradient = saved, gradients[0]

    def through_relu(centred: Array, gradient: Array) -> Array:
        return where_positive(centred * gain + offset, gradient) if relu else gradient

    def sums(x: Array, gradient: Array) -> tuple[Array, Array]:
        centred = [row - mean for row in _rows(x)]
        passed = list(map(through_relu, centred, _rows(gradient)))
        return _total(passed), _total(list(map(lax.mul, passed, centred)))

    def for_input(x: Array, gradient: Array, shift: Array, slope: Array) -> Array:
        centred = widened(bits(x)) - mean
        passed = through_relu(centred, widened(bits(gradient)))
        return ((passed - shift - centred * slope) * gain).astype(x.dtype)

    total, moment = (groups.sum(0) for groups in _in_one_pass(sums, x, gradient))
    shift, slope = axis.mean(jnp.stack([total, moment * inverse**2]) / len(x))
    return apart(for_input, x, gradient, shift, slope), moment * inverse, total


@partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def _batch_norm(
    x: Array, scale: Array, offset: Array, epsilon: float, relu: bool, axis: BatchAxis
) -> tuple[Array, Moments]:
    return _forward(x, scale, offset, epsilon, relu, axis)[0]


_batch_norm.defvjp(_forward, _backward)


def batch_norm(
    x: Array, scale: Array, offset: Array, *, epsilon: float, relu: bool, axis: BatchAxis
) -> tuple[Array, Moments]:
    y, batch = _batch_norm(x.reshape(-1, x.shape[-1]), scale, offset, epsilon, relu, axis)
    return y.reshape(x.shape), lax.stop_gradient(batch)
