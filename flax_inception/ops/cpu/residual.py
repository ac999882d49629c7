"""The sum that ends a residual block, with a gradient that keeps only its result.

Unless that is stored, each block would keep all the residuals before it, and sum them again.
"""

from functools import partial

import jax
from jax import Array

from .fusion import stored
from .relu import where_positive


def _forward(x: Array, residual: Array, scale: float, relu: bool) -> tuple[Array, Array]:
    y = x + scale * residual
    y = stored(jax.nn.relu(y) if relu else y)
    return y, y


def _backward(scale: float, relu: bool, y: Array, gradient: Array) -> tuple[Array, Array]:
    gradient = stored(where_positive(y, gradient) if relu else gradient)
    return gradient, stored(scale * gradient)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _add(x: Array, residual: Array, scale: float, relu: bool) -> Array:
    return _forward(x, residual, scale, relu)[0]


_add.defvjp(_forward, _backward)


def add_residual(x: Array, residual: Array, *, scale: float, relu: bool) -> Array:
    return _add(x, residual, scale, relu)
