"""The conv unit: a convolution, then a bias or batch norm, then ReLU."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import Scope
from jax import Array, lax
from jax.typing import DTypeLike

from ..errors import UserError
from ..ops import batch_axis
from ..ops.convolution import convolve
from ..ops.dtypes import wide, widen
from ..ops.normalisation import batch_norm
from ..ops.pooling import Average
from ..ops.window import Padding, Pair, Window, pair

HE_NORMAL = nn.initializers.variance_scaling(2.0, "fan_in", "normal")

_frozen = jax.make_user_context(False)


def frozen_statistics() -> AbstractContextManager[None]:
    """Keep batch norm in inference mode, while dropout and auxiliary heads are in training."""
    return _frozen(True)


def statistics_are_frozen() -> bool:
    return _frozen.value


@dataclass(frozen=True)
class BatchNorm:
    """Batch norm's settings. As in PyTorch, `momentum` is the weight of the newest batch."""

    epsilon: float = 1e-3
    momentum: float = 0.1


class NormWeights(NamedTuple):
    settings: BatchNorm
    scale: Array
    offset: Array
    mean: nn.Variable
    variance: nn.Variable


class Weights(NamedTuple):
    """A conv unit's variables."""

    kernel: Array
    bias: Array
    norm: NormWeights | None

    def affine(self, dtype: DTypeLike) -> tuple[Array, Array]:
        """The gain and shift that the bias and the batch norm come to at inference."""
        bias = self.bias.astype(dtype)
        if self.norm is None:
            return jnp.ones_like(bias), bias
        settings, scale, offset, mean, variance = self.norm
        gain = scale.astype(dtype) * lax.rsqrt(variance.value.astype(dtype) + settings.epsilon)
        return gain, offset.astype(dtype) + (bias - mean.value.astype(dtype)) * gain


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

    def __call__(self, x: Array, train: bool = False) -> Array:
        return run_siblings([Sibling(self)], x, train)[0]

    @nn.nowrap
    def window(self, x: Array) -> Window:
        height, width = pair(self.kernel)
        padding = (height // 2, width // 2) if self.padding is None else self.padding
        return Window.over(x.shape, self.kernel, self.stride, padding)

    @nn.compact
    def weights(self, channels: int) -> Weights:
        """The unit's variables, for an input of so many channels."""
        scope, each = cast(Scope, self.scope), (self.features,)
        conv = scope.push("conv") if self.norm else scope
        stored = conv.get_variable("params", "kernel")
        if stored is not None and stored.shape[2] != channels:
            raise UserError(
                f"{'.'.join(self.path) or 'This layer'} has weights for {stored.shape[2]} "
                f"channels, but its input has {channels}."
            )
        shape = (*pair(self.kernel), channels, self.features)
        kernel = _param(conv, "kernel", HE_NORMAL, shape)
        if self.norm is None if self.bias is None else self.bias:
            bias = _param(conv, "bias", nn.initializers.zeros, each)
        else:
            bias = jnp.zeros(each, jnp.float32)
        if self.norm is None:
            return Weights(kernel, bias, None)
        bn = scope.push("bn")
        norm = NormWeights(
            self.norm,
            _param(bn, "scale", nn.initializers.ones, each),
            _param(bn, "bias", nn.initializers.zeros, each),
            bn.variable("batch_stats", "mean", jnp.zeros, each, jnp.float32),
            bn.variable("batch_stats", "var", jnp.ones, each, jnp.float32),
        )
        return Weights(kernel, bias, norm)

    @nn.nowrap
    def finish(self, sums: Array, weights: Weights, train: bool) -> Array:
        """All that follows the convolution."""
        dtype = wide(sums.dtype)
        if not train or weights.norm is None or statistics_are_frozen():
            gain, shift = weights.affine(dtype)
            return self.activate(widen(sums) * gain + shift).astype(sums.dtype)
        settings, scale, offset, *running = weights.norm
        y, batch = batch_norm(
            sums,
            scale.astype(dtype),
            offset.astype(dtype),
            epsilon=settings.epsilon,
            relu=self.relu,
            axis=batch_axis.current(),
        )
        if self.is_mutable_collection("batch_stats") and not self.is_initializing():
            # Normalising takes a bias out again, so it shows only in the running mean.
            newest = batch.mean + weights.bias.astype(dtype), batch.unbiased_variance
            for average, new in zip(running, newest, strict=True):
                old, share = average.value, settings.momentum
                average.value = (1 - share) * old + share * new.astype(old.dtype)
        return y

    @nn.nowrap
    def activate(self, y: Array) -> Array:
        return jax.nn.relu(y) if self.relu else y


def _param(scope: Scope, name: str, init: Any, shape: tuple[int, ...]) -> Array:
    """Flax traces `init` to check a stored shape, which takes most of a network's tracing."""
    stored = scope.get_variable("params", name)
    fits = getattr(stored, "shape", None) == shape
    return stored if fits else scope.param(name, init, shape, jnp.float32)


class Sibling(NamedTuple):
    """One of several units that read one input through one window, perhaps after a pool."""

    conv: Conv
    pool: Average | None = None


def run_siblings(siblings: Sequence[Sibling], x: Array, train: bool) -> list[Array]:
    """Each unit's output. A CPU makes them all from one matrix product."""
    convs, pools = zip(*siblings, strict=True)
    window = convs[0].window(x)
    weights = [conv.weights(x.shape[-1]) for conv in convs]

    parts = convolve(x, [unit.kernel for unit in weights], window=window, pools=pools)
    return [Conv.finish(*unit, train) for unit in zip(convs, parts, weights, strict=True)]
