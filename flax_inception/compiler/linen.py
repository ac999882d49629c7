"""Linen's own batch norm in training, marked as our layer is, so that it runs on kernels too."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..layers.batch_axis import BatchAxis
from ..layers.normalisation import training_batch_norm
from .graph import BFLOAT16, FLOAT32


def marking_batch_norm() -> AbstractContextManager[None]:
    """The layer still runs, but its output and its running averages are replaced."""

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if type(layer := context.module) is not nn.BatchNorm or context.method_name != "__call__":
            return call(*args, **kwargs)
        before: Any = {name: layer.get_variable("batch_stats", name) for name in ("mean", "var")}
        y = call(*args, **kwargs)
        return _redo(layer, before, y, *args, **kwargs)

    return nn.intercept_methods(intercept)


def _redo(
    layer: nn.BatchNorm,
    averages: dict[str, Any],
    y: Array,
    x: Array,
    use_running_average: Any = None,
    mask: Any = None,
) -> Array:
    """The layer's output `y`, and its update of the running `averages`, by the marked function."""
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
    marked, *moments = training_batch_norm(x, *affine, np.float32(layer.epsilon), axis)
    for (name, old), moment in zip(averages.items(), moments, strict=True):
        own: Array = layer.get_variable("batch_stats", name)
        if isinstance(old, Array | np.ndarray) and not layer.is_initializing():
            new = (layer.momentum * old + (1 - layer.momentum) * moment).astype(own.dtype)
            layer.put_variable("batch_stats", name, _in_place_of(own, new))
    return marked.astype(y.dtype)


@jax.custom_jvp
def _in_place_of(original: Array, value: Array) -> Array:
    """`value`, with the gradient of its equal `original`. Nothing else needs that one computed."""
    return value


_in_place_of.defjvp(lambda primals, tangents: (_in_place_of(*primals), tangents[0]))
