"""Copies that XLA, left alone, would make one value at a time or by way of float32."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from ..derivatives import without_derivative
from ..dtypes import widen
from .fusion import apart

_as_integers = without_derivative(
    lambda x: x.view(jnp.int16),
    "Second derivatives in bfloat16 need the plain forms: use `with fi.plain():`.",
)


def bits(x: Array) -> Array:
    """bfloat16 as integers, which XLA moves without converting them to float32 and back."""
    return _as_integers(x) if x.dtype == jnp.bfloat16 else x


def narrowed(x: Array) -> Array:
    """What `bits` gave, in its own type again."""
    return x.view(jnp.bfloat16) if x.dtype == jnp.int16 else x


def widened(x: Array) -> Array:
    """What `bits` gave, as float32 or wider."""
    return (x.astype(jnp.int32) << 16).view(jnp.float32) if x.dtype == jnp.int16 else widen(x)


def _concatenate(*parts: Array) -> Array:
    return jnp.concatenate(parts, axis=-1)


@jax.custom_jvp
def join(*parts: Array) -> Array:
    dtype = jnp.result_type(*parts)
    return apart(lambda *xs: _concatenate(*(bits(x.astype(dtype)) for x in xs)).view(dtype), *parts)


join.defjvp(lambda parts, tangents: (join(*parts), _concatenate(*tangents)))


def convert(images: Array, *, dtype: DTypeLike) -> Array:
    """As one long row, since three channels fill no vector."""
    if images.dtype == dtype:
        return images
    return apart(lambda row: row.astype(dtype), images.ravel()).reshape(images.shape)
