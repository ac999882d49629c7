"""Batch and local response normalisation."""

import jax.numpy as jnp
from jax import Array, lax

from .batch_axis import BatchAxis


def widen(x: Array) -> Array:
    """`x` in at least float32."""
    return x.astype(jnp.float64 if x.dtype == jnp.float64 else jnp.float32)


def moments(x: Array, axis: BatchAxis) -> tuple[Array, Array, int]:
    """Each channel's mean and biased variance over the whole batch, and its number of values."""
    x = widen(x).reshape(-1, x.shape[-1])
    mean = x.mean(0)
    means, variances = axis.gather(jnp.stack([mean, jnp.square(x - mean).mean(0)])).swapaxes(0, 1)
    return means.mean(0), variances.mean(0) + means.var(0), len(x) * len(means)


def local_response_norm(x: Array, size: int = 5, alpha: float = 1e-4) -> Array:
    """PyTorch's `LocalResponseNorm(size, alpha, beta=0.75, k=1)`."""
    squares = jnp.pad(jnp.square(widen(x)), [(0, 0)] * 3 + [(size // 2, (size - 1) // 2)])
    energy = sum(squares[..., i : i + x.shape[-1]] for i in range(size))
    root = lax.rsqrt(1 + alpha / size * energy)
    return (widen(x) * root * lax.sqrt(root)).astype(x.dtype)
