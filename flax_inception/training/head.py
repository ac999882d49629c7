"""What a linear probe trains."""

import flax.linen as nn
from jax import Array

from ..layers import Dense

STANDARDISATION = "standardisation"


class Head(nn.Module):
    """A dense layer called `layer`, over embeddings that it first centres and scales."""

    num_classes: int
    layer: str

    @nn.compact
    def __call__(self, embeddings: Array, train: bool = False) -> Array:
        mean, scale = (self.variables[STANDARDISATION][name] for name in ("mean", "scale"))
        standardised = ((embeddings - mean[None]) / scale).astype(embeddings.dtype)
        return Dense(self.num_classes, name=self.layer)(standardised)
