"""A network, prepared once and compiled for every local device."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ..layers import activations

Precision = Literal["float32", "bfloat16", "int8"]


def compile_network(
    module: nn.Module,
    variables: Mapping[str, Any],
    precision: Precision = "float32",
    calibration: np.ndarray | None = None,
    output: str = "logits",
) -> Callable[[np.ndarray], jax.Array]:
    """A function from any number of preprocessed images to the activation named `output`."""
    dtype = jnp.float32 if precision == "float32" else jnp.bfloat16
    variables = jax.device_put(variables)

    @jax.jit
    def forward(variables: Any, images: jax.Array) -> jax.Array:
        if output == "logits":
            return module.apply(variables, images.astype(dtype))
        return activations(module, variables, images.astype(dtype))[output].astype(jnp.float32)

    return lambda images: forward(variables, images)
