"""The matrix product, kept on XLA's quick path in narrow types."""

import jax
import jax.numpy as jnp
from jax import Array

from ..dtypes import wide
from .fusion import apart


def _contract(spec: str, a: Array, b: Array) -> Array:
    return jnp.einsum(spec, a, b, preferred_element_type=wide(a.dtype))


def sum_over_rows(a: Array, b: Array) -> Array:
    """`a.T @ b`. XLA transposes the left operand slowly, so the narrower one goes there."""
    if a.shape[-1] > b.shape[-1]:
        return apart(jnp.matrix_transpose, sum_over_rows(b, a))
    if a.dtype == jnp.bfloat16:
        # Or JAX 0.10 multiplies in float32. The third axis keeps XLA from undoing the copy.
        turned = apart(lambda a: a[:, None].transpose(2, 0, 1).reshape(a.shape[::-1]), a)
        return _contract("cm,mk->ck", turned, b)
    return _contract("mc,mk->ck", a, b)


@jax.custom_vjp
def product(a: Array, b: Array) -> Array:
    """`a` in its own type times `b` rounded to that type, as wide sums.

    That is the quick case. Autodiff would leave it, by multiplying with a wide gradient.
    """
    if len(a) == 1 and a.dtype.itemsize < 4:  # a lone narrow row takes ten times as long as two
        return apart(product, jnp.concatenate([a, a]), b)[:1]
    return _contract("mc,ck->mk", a, b.astype(a.dtype))


def product_gradients(a: Array, b: Array, gradient: Array) -> tuple[Array, Array]:
    """For `a` in its own type, and for `b` in the wide one."""
    gradient = gradient.astype(a.dtype)
    for_a = _contract("mk,ck->mc", gradient, b.astype(a.dtype))
    return for_a.astype(a.dtype), sum_over_rows(a, gradient)


def _backward(operands: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    for_a, for_b = product_gradients(*operands, gradient)
    return for_a, for_b.astype(operands[1].dtype)


product.defvjp(lambda a, b: (product(a, b), (a, b)), _backward)
