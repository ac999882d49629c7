"""Copies: side by side, or in another type."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from .cpu import copying as cpu
from .forms import with_cpu_form


@with_cpu_form(cpu.join)
def join(*parts: Array) -> Array:
    return jnp.concatenate(parts, axis=-1)


@with_cpu_form(cpu.convert)
def convert(images: Array, *, dtype: DTypeLike) -> Array:
    return images.astype(dtype)
