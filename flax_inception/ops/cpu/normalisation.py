"""Batch norm and its ReLU as one operation, whose gradient keeps only the input."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..batch_axis import BatchAxis, Moments, moments
from ..dtypes import widen
from .fusion import apart

Saved = tuple[Array, Array, Array, Array, Array]


def _normalise(x: Array, mean: Array, gain: Array, offset: Array) -> Array:
    return (widen(x) - mean) * gain + offset


def _forward(
    x: Array, scale: Array, offset: Array, epsilon: float, relu: bool, axis: BatchAxis
) -> tuple[tuple[Array, Moments], Saved]:
    batch = moments(x, axis)
    inverse = lax.rsqrt(batch.variance + epsilon)
    y = _normalise(x, batch.mean, scale * inverse, offset)
    y = jnp.maximum(y, 0) if relu else y
    return (y.astype(x.dtype), batch), (x, batch.mean, inverse, scale * inverse, offset)


def _backward(
    epsilon: float, relu: bool, axis: BatchAxis, saved: Saved, gradients: tuple[Array, Moments]
) -> tuple[Array, Array, Array]:
    (x, mean, inverse, gain, offset), gradient = saved, gradients[0]

    def sums(x: Array, gradient: Array) -> tuple[Array, Array, Array]:
        if relu:
            gradient = jnp.where(_normalise(x, mean, gain, offset) > 0, gradient, 0)
        return gradient, widen(gradient).sum(0), (widen(gradient) * (widen(x) - mean)).sum(0)

    def for_input(x: Array, gradient: Array, shift: Array, slope: Array) -> Array:
        return ((widen(gradient) - shift - (widen(x) - mean) * slope) * gain).astype(x.dtype)

    gradient, total, moment = apart(sums, x, gradient)
    shift, slope = axis.gather(jnp.stack([total, moment * inverse**2]) / len(x)).mean(0)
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
