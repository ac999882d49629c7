"""A ReLU's gradient."""

import jax
import jax.numpy as jnp
from jax import Array


@jax.custom_jvp
def where_positive(y: Array, x: Array) -> Array:
    """`where(y > 0, x, 0)` by a mask from the sign, since LLVM would branch on each value."""
    integer = f"int{8 * y.itemsize}"
    return (x.view(integer) & ((0 - y).view(integer) >> (8 * y.itemsize - 1))).view(x.dtype)


where_positive.defjvps(None, lambda tangent, _, y, x: jnp.where(y > 0, tangent, 0))
