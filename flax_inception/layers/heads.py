"""What classifier heads are made of."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Initializer, PrecisionLike
from jax import Array
from jax.typing import DTypeLike

from . import batch_axis
from .dtypes import wide
from .wiring import Chain

AUX_LOGITS = "aux_logits"


class Dense(nn.Module):
    """A dense layer over everything but the batch.

    On an image its kernel is [H, W, C, features], so it needs no flatten and ports like a
    convolution's. Without `relu` it gives logits, which are at least float32. `dtype`,
    `precision` and `kernel_init` are as for `Conv`.
    """

    features: int
    relu: bool = False
    dtype: DTypeLike | None = None
    precision: PrecisionLike = None
    kernel_init: Initializer | None = None

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        x, gain = jnp.asarray(x, self.dtype), 2.0 if self.relu else 1.0
        init = self.kernel_init or nn.initializers.variance_scaling(gain, "fan_in", "normal")
        kernel = self.param("kernel", init, (*x.shape[1:], self.features), jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
        rows, matrix = (
            x.reshape(x.shape[0], math.prod(x.shape[1:])),
            kernel.reshape(-1, self.features),
        )
        y = jnp.dot(
            rows,
            matrix.astype(x.dtype),
            precision=self.precision,
            preferred_element_type=wide(x.dtype),
        )
        y += bias.astype(y.dtype)[None]
        return jax.nn.relu(y).astype(x.dtype) if self.relu else y


class Dropout(nn.Module):
    """Dropout whose mask follows an example's place in the whole batch, not its device."""

    rate: float

    def __call__(self, x: Array, train: bool = False) -> Array:
        if not train or not self.rate or self.is_initializing():
            return x
        key = self.make_rng("dropout")

        def mask(place: Array) -> Array:
            draws = jax.random.uniform(jax.random.fold_in(key, place), x.shape[1:], jnp.float32)
            return draws >= self.rate

        places = batch_axis.current().index() * len(x) + jnp.arange(len(x), dtype=jnp.int32)
        return jnp.where(jax.vmap(mask)(places), x / (1 - self.rate), 0)


class Auxiliary(Chain):
    """A side classifier, whose layers subclasses list. It passes its input on unchanged.

    In training it sows its logits in the `AUX_LOGITS` collection. Inference never runs it.
    """

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        if self.is_initializing():
            self.run(x, train)
        elif train:
            self.sow(AUX_LOGITS, "logits", self.run(x, train))
        return x
