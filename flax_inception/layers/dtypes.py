"""Sums and statistics are taken in at least 32 bits, whatever the activations are stored in."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


def wide(dtype: DTypeLike) -> DTypeLike:
    return jnp.float64 if dtype == jnp.float64 else jnp.float32


def widen(x: Array) -> Array:
    return x.astype(wide(x.dtype))
