"""The Inception papers' building blocks, for the networks here and for your own.

A branch is plain data: a tuple of convolutions, which `+` puts in a row. `Stack`, `GridReduction`
and `ScaledResidual` are the Flax modules that run branches.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import flax.linen as nn
from jax import Array

from .conv import BatchNorm, Conv
from .pools import MaxPool
from .window import Padding, Pair
from .wiring import Block, Chain, Fork, Layer, run_chain


class Unit(NamedTuple):
    """The shape of one `Conv`."""

    features: int
    kernel: int | Pair
    stride: int
    padding: Padding | None


Branch = tuple[Unit, ...]


def conv(
    features: int, kernel: int | Pair = 1, stride: int = 1, padding: Padding | None = None
) -> Branch:
    """One convolution. The default padding keeps the size at stride 1."""
    return (Unit(features, kernel, stride, padding),)


def bottleneck(reduce: int, features: int, kernel: int | Pair = 3) -> Branch:
    """A 1x1 down to `reduce` channels, so that the larger kernel after it reads only those."""
    return conv(reduce) + conv(features, kernel)


def two_threes(middle: int, features: int) -> Branch:
    """Two 3x3, which see as far as one 5x5 with 18 weights for its 25."""
    return conv(middle, 3) + conv(features, 3)


def asymmetric(n: int, middle: int, features: int, rows_first: bool = True) -> Branch:
    """A 1 x n, then an n x 1: they see as far as one n x n with 2n weights for its n²."""
    first, second = ((1, n), (n, 1)) if rows_first else ((n, 1), (1, n))
    return conv(middle, first) + conv(features, second)


def halve(features: int) -> Branch:
    """The unpadded 3x3 of stride 2 that ends each branch of a grid reduction."""
    return conv(features, 3, 2, 0)


def build(name: str, branch: Branch, norm: BatchNorm | None, first: int = 0) -> list[Layer]:
    """The branch's layers. Their numbers, from `first`, fill the `{}` in `name`."""
    return [Conv(*unit, norm=norm, name=name.format(i)) for i, unit in enumerate(branch, first)]


def build_all(branches: Sequence[Branch], norm: BatchNorm | None) -> Iterator[list[Layer]]:
    """Each branch's layers, under timm's names: `branch0`, `branch1.0`, `branch1.1`, ..."""
    for i, branch in enumerate(branches):
        yield build(f"branch{i}.{{}}" if len(branch) > 1 else f"branch{i}", branch, norm)


class Stack(Chain):
    """One branch as a module of its own."""

    branch: Branch
    norm: BatchNorm | None = None

    def layers(self) -> list[Layer]:
        return build("{}", self.branch, self.norm)


class GridReduction(Block):
    """Halves the grid without squeezing the features: branches that `halve`, beside a max-pool."""

    convolutions: Sequence[Branch]
    norm: BatchNorm | None = None

    def branches(self) -> Iterator[list[Layer]]:
        yield from build_all(self.convolutions, self.norm)
        yield [MaxPool(3, 2, name=f"branch{len(self.convolutions)}")]


class ScaledResidual(nn.Module):
    """Joins the branches, restores the input's channels with a linear 1x1, and adds the input.

    A `scale` of 0.1 to 0.3 on the residual keeps a deep, wide network from dying early in training.
    """

    convolutions: Sequence[Branch]
    scale: float
    norm: BatchNorm | None = None
    relu: bool = True

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        fork = Fork(*build_all(self.convolutions, self.norm))
        restore = Conv(x.shape[-1], relu=False, name="conv2d")
        y = x + self.scale * run_chain([fork, restore], x, train)
        return nn.relu(y) if self.relu else y
