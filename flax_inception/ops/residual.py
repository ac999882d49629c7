"""The sum that ends a residual block."""

import jax
from jax import Array

from .cpu import residual as cpu
from .forms import with_cpu_form


@with_cpu_form(cpu.add_residual)
def add_residual(x: Array, residual: Array, *, scale: float, relu: bool) -> Array:
    y = x + scale * residual
    return jax.nn.relu(y) if relu else y
