"""The conv unit: a convolution, then a bias or batch norm, then ReLU."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import Scope
from flax.typing import Initializer, PrecisionLike
from jax import Array, lax
from jax.typing import DTypeLike

from ..errors import UserError
from . import batch_axis
from .dtypes import widen
from .normalisation import training_batch_norm
from .window import LAYOUT, Padding, Pair, Window, pair

HE_NORMAL = nn.initializers.variance_scaling(2.0, "fan_in", "normal")

_frozen = jax.make_user_context(False)


def frozen_statistics() -> AbstractContextManager[None]:
    """Keep batch norm in inference mode, while dropout and auxiliary heads are in training."""
    return _frozen(True)


def statistics_are_frozen() -> bool:
    return _frozen.value


@dataclass(frozen=True)
class BatchNorm:
    """Batch norm's settings, for the `norm` of a `Conv` or a block.

    Args:
        epsilon: added to the variance.
        momentum: as in PyTorch, the weight of the newest batch in the running averages.

    Example:
        fi.Conv(64, 3, norm=fi.BatchNorm(epsilon=1e-5))
    """

    epsilon: float = 1e-3
    momentum: float = 0.1


class Conv(nn.Module):
    """A convolution with its bias or batch norm, and its ReLU, called as `conv(x, train)`.

    Args:
        features: the output's channels.
        kernel: a side, or (rows, columns).
        stride: in both directions.
        padding: pixels, "SAME" or "VALID". The default keeps the size at stride 1.
        norm: with one, the parameters sit under `conv` and `bn`, as in torchvision.
        bias: whether there is one; by default, only without `norm`.
        relu: whether it ends with one.
        dtype: what it computes in; by default, the type of `x`.
        precision, kernel_init: as for Flax's `nn.Conv`.

    Example:
        conv = fi.Conv(192, (1, 7), norm=fi.BatchNorm())
        y = conv.apply(conv.init(jax.random.key(0), x), x)
    """

    features: int
    kernel: int | Pair = 1
    stride: int = 1
    padding: Padding | None = None
    norm: BatchNorm | None = None
    bias: bool | None = None
    relu: bool = True
    dtype: DTypeLike | None = None
    precision: PrecisionLike = None
    kernel_init: Initializer = HE_NORMAL

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        x, scope = jnp.asarray(x, self.dtype), cast(Scope, self.scope)
        conv = scope.push("conv") if self.norm else scope
        y = self._convolve(conv, x)
        bias = None
        if self.norm is None if self.bias is None else self.bias:
            bias = _param(conv, "bias", nn.initializers.zeros, (self.features,))
        if self.norm:
            y = self._normalise(scope.push("bn"), self.norm, y, bias, train)
        elif bias is not None:
            y = widen(y) + _per_channel(bias)
        return (nn.relu(y) if self.relu else y).astype(x.dtype)

    @nn.nowrap
    def _convolve(self, scope: Scope, x: Array) -> Array:
        height, width = pair(self.kernel)
        padding = (height // 2, width // 2) if self.padding is None else self.padding
        window = Window.over(x.shape, self.kernel, self.stride, padding)
        stored = scope.get_variable("params", "kernel")
        if stored is not None and (channels := nn.unbox(stored).shape[2]) != x.shape[3]:
            raise UserError(
                f"{'.'.join(self.path) or 'This layer'} has weights for {channels} "
                f"channels, but its input has {x.shape[3]}."
            )
        shape = (height, width, x.shape[3], self.features)
        return lax.conv_general_dilated(
            x,
            _param(scope, "kernel", self.kernel_init, shape).astype(x.dtype),
            window.strides,
            window.padding,
            dimension_numbers=LAYOUT,
            precision=self.precision,
        )

    @nn.nowrap
    def _normalise(
        self, scope: Scope, norm: BatchNorm, y: Array, bias: Array | None, train: bool
    ) -> Array:
        each, dtype = (self.features,), jnp.promote_types(y.dtype, jnp.float32)
        scale = _param(scope, "scale", nn.initializers.ones, each).astype(dtype)
        offset = _param(scope, "bias", nn.initializers.zeros, each).astype(dtype)
        mean = scope.variable("batch_stats", "mean", jnp.zeros, each, jnp.float32)
        variance = scope.variable("batch_stats", "var", jnp.ones, each, jnp.float32)
        if not train or statistics_are_frozen():
            gain = scale * lax.rsqrt(variance.value.astype(dtype) + norm.epsilon)
            centre = mean.value if bias is None else mean.value.astype(dtype) - bias
            return widen(y) * _per_channel(gain) + _per_channel(offset - centre * gain)

        axis = batch_axis.current()
        y, *batch = training_batch_norm(y, scale, offset, dtype.type(norm.epsilon), axis)
        if self.is_mutable_collection("batch_stats") and not self.is_initializing():
            batch_mean, batch_variance = lax.stop_gradient(batch)
            count = math.prod(y.shape[:3]) * axis.size()
            # Normalising takes a bias out again, so it shows only in the running mean.
            newest = (
                batch_mean if bias is None else batch_mean + lax.stop_gradient(bias),
                batch_variance * (count / max(count - 1, 1)),  # unbiased, as PyTorch stores it
            )
            for average, new in zip((mean, variance), newest, strict=True):
                old = average.value
                average.value = (1 - norm.momentum) * old + norm.momentum * new.astype(old.dtype)
        return y


def _per_channel(vector: Array) -> Array:
    return vector.reshape(1, 1, 1, -1)


def _param(scope: Scope, name: str, init: Initializer, shape: tuple[int, ...]) -> Array:
    """Flax traces `init` to check a stored shape, which takes most of a network's tracing."""
    stored = scope.get_variable("params", name)
    fits = getattr(stored, "shape", None) == shape
    return stored if fits else scope.param(name, init, shape, jnp.float32)
