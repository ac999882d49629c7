"""Batch and local response normalisation. The compiler knows each by the name of its `jit`."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from .batch_axis import BatchAxis
from .dtypes import widen

RESPONSE_WINDOW, RESPONSE_GAIN = 5, 1e-4 / 5


@partial(jax.jit, static_argnames="axis")
def training_batch_norm(
    x: Array, scale: Array, offset: Array, epsilon: float, axis: BatchAxis
) -> tuple[Array, Array, Array]:
    """Normalise by the batch's own mean and variance, and give those too."""
    rest = tuple(range(x.ndim - 1))
    # Squares around the mean, so that a large mean costs no digits.
    mean, variance = axis.pool(widen(x).mean(rest), widen(x).var(rest))
    per_channel = partial(jnp.expand_dims, axis=rest)
    gain = per_channel(scale * lax.rsqrt(variance + epsilon))
    y = (widen(x) - per_channel(mean)) * gain + per_channel(offset)
    return y.astype(x.dtype), mean, variance


@jax.jit
def alexnet_response_norm(x: Array) -> Array:
    """PyTorch's `LocalResponseNorm(5, alpha=1e-4, beta=0.75, k=1)`."""
    squares = jnp.pad(jnp.square(widen(x)), [(0, 0)] * 3 + [(RESPONSE_WINDOW // 2,) * 2])
    energy = sum(squares[..., i : i + x.shape[-1]] for i in range(RESPONSE_WINDOW))
    root = lax.rsqrt(1 + RESPONSE_GAIN * energy)
    return (widen(x) * root * lax.sqrt(root)).astype(x.dtype)
