"""Linen's own batch norm in training, marked as our layer is, so that it runs on kernels too."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..layers.batch_axis import BatchAxis
from ..layers.normalisation import training_batch_norm
from .graph import BFLOAT16, FLOAT32


def marking_batch_norm() -> AbstractContextManager[None]:
    """The layer still runs, and updates its running averages. Only its output is replaced."""

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        y, layer = call(*args, **kwargs), context.module
        if type(layer) is not nn.BatchNorm or context.method_name != "__call__":
            return y
        return _marked(layer, y, *args, **kwargs)

    return nn.intercept_methods(intercept)


def _marked(
    layer: nn.BatchNorm, y: Array, x: Array, use_running_average: Any = None, mask: Any = None
) -> Array:
    usual = layer.axis in (-1, 3) and mask is None and isinstance(layer.epsilon, float)
    on_images = x.ndim == 4 and {x.dtype, y.dtype} <= {FLOAT32, BFLOAT16}
    if use_running_average or layer.use_running_average or not (usual and on_images):
        return y
    scale, offset = (
        jnp.broadcast_to(
            nn.unbox(layer.get_variable("params", name)) if used else default, x.shape[3:]
        )
        for name, used, default in (("scale", layer.use_scale, 1), ("bias", layer.use_bias, 0))
    )
    groups = layer.axis_index_groups and tuple(map(tuple, layer.axis_index_groups))
    axis = BatchAxis(None if layer.is_initializing() else layer.axis_name, groups)
    affine = scale.astype(FLOAT32), offset.astype(FLOAT32)
    x = jnp.asarray(x, jnp.promote_types(x.dtype, y.dtype))
    return training_batch_norm(x, *affine, np.float32(layer.epsilon), axis)[0].astype(y.dtype)
