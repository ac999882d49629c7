"""Batch and local response normalisation."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from .batch_axis import BatchAxis, Moments, moments
from .cpu import normalisation as cpu
from .dtypes import widen
from .forms import with_cpu_form


@with_cpu_form(cpu.batch_norm)
def batch_norm(
    x: Array, scale: Array, offset: Array, *, epsilon: float, relu: bool, axis: BatchAxis
) -> tuple[Array, Moments]:
    """Normalise by the batch's own statistics, and give them too. `scale` and `offset` are wide."""
    batch = moments(x, axis)
    y = (widen(x) - batch.mean) * (scale * lax.rsqrt(batch.variance + epsilon)) + offset
    return (jax.nn.relu(y) if relu else y).astype(x.dtype), lax.stop_gradient(batch)


RESPONSE_WINDOW, RESPONSE_GAIN = 5, 1e-4 / 5


@jax.jit  # the compiler knows it by this name
def alexnet_response_norm(x: Array) -> Array:
    """PyTorch's `LocalResponseNorm(5, alpha=1e-4, beta=0.75, k=1)`."""
    squares = jnp.pad(jnp.square(widen(x)), [(0, 0)] * 3 + [(RESPONSE_WINDOW // 2,) * 2])
    energy = sum(squares[..., i : i + x.shape[-1]] for i in range(RESPONSE_WINDOW))
    root = lax.rsqrt(1 + RESPONSE_GAIN * energy)
    return (widen(x) * root * lax.sqrt(root)).astype(x.dtype)
