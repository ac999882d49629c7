"""The sum that ends a residual block."""

from functools import partial
from typing import Any

import jax
from jax import Array

from .cpu.fusion import apart
from .forms import with_cpu_form


def _add(x: Array, residual: Array, *, scale: float, relu: bool) -> Array:
    y = x + scale * residual
    return jax.nn.relu(y) if relu else y


def _add_once(x: Array, residual: Array, **settings: Any) -> Array:
    """Or each block would keep all the residuals before it, and sum them again."""
    return apart(partial(_add, **settings), x, residual)


add_residual = with_cpu_form(_add_once)(_add)
