"""Control over what XLA fuses."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata


def apart(function: Callable[..., Any], *arrays: Any) -> Any:
    """`function(*arrays)`, fused with nothing before or after it.

    Left alone, XLA computes a cheap result again inside each of its readers, nine times over for a
    3x3 pool. JAX 0.10 drops an `optimization_barrier` before it fuses, but keeps this call.
    """

    def body(*arrays: Any) -> Any:
        with set_xla_metadata(inlineable=None):  # or each `jnp` call inside would stand apart too
            return function(*arrays)

    with set_xla_metadata(inlineable="false"):
        return jax.jit(body)(*arrays)


def stored(x: jax.Array) -> jax.Array:
    """`x`, computed once for all its readers, but still fused with what makes it."""
    return apart(lambda x: x, x)
