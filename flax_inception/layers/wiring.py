"""Layers in sequence and side by side."""

from collections.abc import Callable, Iterable, Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from .recording import record

Layer = Callable[[Array, bool], Array]


def _recorded(layer: Layer, y: Array) -> Array:
    """Record the output of a layer that has a name of its own, not one that Flax made up."""
    if isinstance(layer, nn.Module) and not str(layer.name).startswith(f"{type(layer).__name__}_"):
        record(layer, y)
    return y


def run_chain(layers: Iterable[Layer], x: Array, train: bool) -> Array:
    """Apply the layers one after another."""
    for layer in layers:
        x = _recorded(layer, layer(x, train))
    return x


class Fork:
    """Branches that read one input, and whose outputs are joined along the channels.

    It is no Flax module, so its layers keep their names in the module that made them.
    """

    def __init__(self, *branches: Sequence[Layer]) -> None:
        self.branches = branches

    def __call__(self, x: Array, train: bool = False) -> Array:
        return jnp.concatenate([run_chain(branch, x, train) for branch in self.branches], -1)


class Chain(nn.Module):
    """A module that is a sequence of layers. Subclasses list them in `layers`."""

    def layers(self) -> Iterable[Layer]:
        raise NotImplementedError

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        return self.run(x, train)

    @nn.nowrap
    def run(self, x: Array, train: bool) -> Array:
        return run_chain(self.layers(), x, train)


class Block(Chain):
    """A module that is one fork. Subclasses list its branches in `branches`."""

    def branches(self) -> Iterable[Sequence[Layer]]:
        raise NotImplementedError

    def layers(self) -> Iterable[Layer]:
        return [Fork(*self.branches())]
