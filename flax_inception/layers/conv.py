"""The conv unit: convolution, then a bias or batch norm, then ReLU."""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from ..ops import batch_axis
from ..ops.normalisation import moments, widen
from ..ops.window import Padding, Pair, Window, pair


@dataclass(frozen=True)
class BatchNorm:
    """Batch norm's settings. As in PyTorch, `momentum` is the weight of the newest batch."""

    epsilon: float = 1e-3
    momentum: float = 0.1


class Conv(nn.Module):
    """A convolution with its bias or batch norm, and its ReLU.

    The default padding keeps the size at stride 1. With `norm`, the parameters sit under `conv` and
    `bn`, as in torchvision, and there is no bias unless `bias` asks for one.
    """

    features: int
    kernel: int | Pair = 1
    stride: int = 1
    padding: Padding | None = None
    norm: BatchNorm | None = None
    bias: bool | None = None
    relu: bool = True

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        size = pair(self.kernel)
        padding = (size[0] // 2, size[1] // 2) if self.padding is None else self.padding
        window = Window.over(x.shape, size, self.stride, padding)
        conv = self.scope.push("conv") if self.norm else self.scope
        he = nn.initializers.variance_scaling(2.0, "fan_in", "normal")
        kernel = conv.param("kernel", he, (*size, x.shape[-1], self.features), jnp.float32)
        y = lax.conv_general_dilated(x, kernel.astype(x.dtype), (self.stride,) * 2, window.padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))
        y = widen(y)
        shape = (self.features,)
        if self.bias or (self.bias is None and not self.norm):
            y += conv.param("bias", nn.initializers.zeros, shape, jnp.float32).astype(y.dtype)
        if self.norm:
            bn = self.scope.push("bn")
            scale = bn.param("scale", nn.initializers.ones, shape, jnp.float32)
            offset = bn.param("bias", nn.initializers.zeros, shape, jnp.float32)
            running = [bn.variable("batch_stats", n, f, shape, jnp.float32) for n, f in (("mean", jnp.zeros), ("var", jnp.ones))]
            mean, var = (r.value.astype(y.dtype) for r in running)
            if train:
                mean, var, count = moments(y, batch_axis.current())
                if self.is_mutable_collection("batch_stats") and not self.is_initializing():
                    for r, new in zip(running, (mean, var * count / max(count - 1, 1)), strict=True):
                        r.value += self.norm.momentum * (new.astype(r.value.dtype) - r.value)
            y = (y - mean) * (scale * lax.rsqrt(var + self.norm.epsilon)) + offset
        return (jax.nn.relu(y) if self.relu else y).astype(x.dtype)
