"""A graph's nodes as `lax` operations: for a GPU or TPU, and for whatever has no kernel."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..layers.normalisation import alexnet_response_norm
from ..layers.window import LAYOUT, POINT
from . import xla_training
from .graph import (
    BFLOAT16,
    FLOAT32,
    UINT8,
    ByChannel,
    Concat,
    Conv,
    Grid,
    KernelGradient,
    Layer,
    Node,
    Opaque,
    Pool,
    Split,
    Weights,
)
from .quantise import round_kernel
from .sharing import Packed, shared

Arrays = dict[Any, Any]  # by tensor


def run(nodes: Sequence[Node], arrays: Arrays) -> None:
    """Add each node's outputs to `arrays`."""
    for node in nodes:
        inputs = [arrays[tensor] for tensor in node.inputs]
        if isinstance(node, Opaque):
            arrays.update(zip(node.outputs, node.function(*inputs), strict=True))
        elif isinstance(node, Concat):
            arrays[node.out] = jnp.concatenate([x.astype(node.out.dtype) for x in inputs], 3)
        elif isinstance(node, Split):
            widths = [part.shape[3] for part in node.outputs]
            arrays.update(zip(node.outputs, lax.split(inputs[0], widths, 3), strict=True))
        elif isinstance(node, ByChannel):
            arrays.update(zip(node.outputs, xla_training.by_channel(node, *inputs), strict=True))
        elif isinstance(node, KernelGradient):
            arrays[node.out] = xla_training.kernel_gradient(node, *inputs)
        else:
            arrays[node.out] = _finish(node, _before_gain(node, arrays), arrays.get(node.residual))


def _before_gain(layer: Layer, arrays: Arrays) -> Array:
    x = arrays[layer.x]
    if isinstance(layer, Conv):
        if layer.transposed:
            return xla_training.input_gradient(layer, x)
        return _integer_sums(layer, x) if layer.grid else _sums(layer, x)
    if isinstance(layer, Pool):
        if layer.transposed:
            x = xla_training.pool_gradient(layer, x, arrays.get(layer.argmax))
        elif layer.argmax:
            x, arrays[layer.argmax] = xla_training.max_pool_with_argmax(layer, x)
        else:
            x = _pool(layer, x)
    return x.astype(FLOAT32) * _channels(layer.x.scale, 1)


def _finish(layer: Layer, y: Array, residual: Array | None) -> Array:
    y = y * _channels(layer.gain, 1) + _channels(layer.bias, 0)
    y = y if residual is None else y + residual.astype(FLOAT32)
    y = jax.nn.relu(y) if layer.relu else y
    if layer.out.scale is not None:
        y = jnp.clip(jnp.rint(y * _channels(1 / layer.out.scale, 1)), 0, 255)
    return y.astype(layer.out.dtype)


def _channels(vector: Weights | None, default: int) -> Any:
    return default if vector is None else vector.reshape(1, 1, 1, -1)


def _sums(conv: Conv, x: Array) -> Array:
    kernel = _converted(conv.kernel, conv.dtype).values
    return _convolve(conv, x.astype(conv.dtype), kernel, conv.window.padding, conv.out.dtype)


def _integer_sums(conv: Conv, x: Array) -> Array:
    """XLA multiplies signed bytes, in fours. A stem's go through bfloat16, which holds them all."""
    assert conv.grid
    if x.dtype != UINT8:
        x = jnp.clip(
            jnp.rint(x.astype(FLOAT32) * (1 / conv.grid.scale[0])) + conv.grid.zero, 0, 255
        )
    x = jnp.pad(x, ((0, 0), *conv.window.padding, (0, 0)), constant_values=conv.grid.zero)
    factors, sums = (
        (BFLOAT16, FLOAT32) if x.shape[3] % 4 else (np.dtype(np.int8), np.dtype(np.int32))
    )
    kernel, scale, shift, _ = _signed(conv.kernel, conv.grid, factors)
    signed = (x.astype(np.int16) - 128).astype(factors)
    y = _convolve(conv, signed, kernel, POINT.padding, sums)
    return y * _channels(scale, 1) + _channels(shift, 0)


def _convolve(conv: Conv, x: Array, kernel: Array, padding: Any, sums: np.dtype) -> Array:
    options = {
        "precision": conv.precision,
        "preferred_element_type": jnp.promote_types(sums, x.dtype),
    }
    if kernel.shape[:2] == x.shape[1:3] and not np.any(padding):  # a dense layer
        return jnp.tensordot(x, kernel, 3, **options)[:, None, None].astype(FLOAT32)
    strides = (conv.window.stride,) * 2
    y = lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=LAYOUT, **options)
    return y.astype(FLOAT32)


def _pool(pool: Pool, x: Array) -> Array:
    size, stride, padding = pool.window
    geometry = (1, *size, 1), (1, stride, stride, 1), ((0, 0), *padding, (0, 0))
    if pool.kind == "response_norm":
        return alexnet_response_norm(x)
    if pool.kind == "max":
        return lax.reduce_window(
            x, np.array(0 if x.dtype == UINT8 else -np.inf, x.dtype), lax.max, *geometry
        )
    if size == x.shape[1:3] and not np.any(padding):
        y = x.sum((1, 2), FLOAT32, keepdims=True)
    else:
        y = lax.reduce_window(x.astype(FLOAT32), np.float32(0), lax.add, *geometry)
    return y if pool.pixel_gain is None else y * pool.pixel_gain[None, :, :, None]


@shared
def _converted(kernel: Weights, dtype: np.dtype) -> Packed:
    return Packed(kernel.astype(dtype))


@shared
def _signed(kernel: np.ndarray, grid: Grid, dtype: np.dtype) -> Packed:
    values, scale, shift, _ = round_kernel(kernel, grid._replace(zero=grid.zero - 128))
    return Packed(values.astype(dtype), scale, shift)
