"""Layers in sequence and side by side."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext

import flax.linen as nn
from jax import Array

from ..ops.copying import join
from ..ops.forms import may_take_cpu_forms, plain
from ..ops.window import POINT
from .conv import Conv, Sibling, run_siblings
from .pools import AveragePool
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
        openings = [_opening(branch, x) for branch in self.branches]
        siblings = [opening for opening in openings if opening]
        together = iter(run_siblings(siblings, x, train) if siblings else ())
        outputs = []
        for branch, opening in zip(self.branches, openings, strict=True):
            start = _recorded(opening.conv, next(together)) if opening else x
            done = 0 if opening is None else 2 if opening.pool else 1
            outputs.append(run_chain(branch[done:], start, train))
        return join(*outputs)


def _opening(branch: Sequence[Layer], x: Array) -> Sibling | None:
    """The 1x1 that a branch opens with, if it can share one matrix product with its siblings."""
    if not may_take_cpu_forms():
        return None
    match branch:
        case [Conv() as conv, *_] if conv.window(x) == POINT:
            return Sibling(conv)
        case [AveragePool(stride=1) as pool, Conv() as conv, *_] if conv.window(x) == POINT:
            return Sibling(conv, pool.over(x.shape))
    return None


class Chain(nn.Module):
    """A module that is a sequence of layers. Subclasses list them in `layers`."""

    def layers(self) -> Iterable[Layer]:
        raise NotImplementedError

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        return self.run(x, train)

    @nn.nowrap
    def run(self, x: Array, train: bool) -> Array:
        # The tuned forms make the same variables, and take longer to trace.
        with plain() if self.is_initializing() else nullcontext():
            return run_chain(self.layers(), x, train)


class Block(Chain):
    """A module that is one fork. Subclasses list its branches in `branches`."""

    def branches(self) -> Iterable[Sequence[Layer]]:
        raise NotImplementedError

    def layers(self) -> Iterable[Layer]:
        return [Fork(*self.branches())]
