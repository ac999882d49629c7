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
    """A branch of one convolution. `+` puts branches in a row, and `Stack` runs one.

    Args:
        features, kernel, stride, padding: as in `Conv`.

    Example:
        branch = fi.conv(64) + fi.conv(96, 3)
    """
    return (Unit(features, kernel, stride, padding),)


def bottleneck(reduce: int, features: int, kernel: int | Pair = 3) -> Branch:
    """A branch: a 1x1 that cuts the channels, so that the larger kernel after it reads fewer.

    Args:
        reduce: the 1x1's output channels.
        features, kernel: those of the larger convolution.

    Example:
        fi.count(fi.Stack(fi.bottleneck(16, 32, kernel=5)), (28, 28, 192)).macs  # 12,443,648
    """
    return conv(reduce) + conv(features, kernel)


def two_threes(middle: int, features: int) -> Branch:
    """A branch: two 3x3, which see as far as one 5x5 with 18 weights for its 25.

    Args:
        middle, features: the output channels of the first and of the second.

    Example:
        branch = fi.conv(64) + fi.two_threes(96, 96)
    """
    return conv(middle, 3) + conv(features, 3)


def asymmetric(n: int, middle: int, features: int, rows_first: bool = True) -> Branch:
    """A branch: a 1 x n, then an n x 1, which see as far as one n x n with 2n weights for its n².

    Args:
        n: the kernels' length.
        middle, features: the output channels of the first and of the second.
        rows_first: False puts the n x 1 first.

    Example:
        branch = fi.conv(128) + fi.asymmetric(7, 128, 192)
    """
    first, second = ((1, n), (n, 1)) if rows_first else ((n, 1), (1, n))
    return conv(middle, first) + conv(features, second)


def halve(features: int) -> Branch:
    """A branch: the unpadded 3x3 of stride 2 that ends each branch of a `GridReduction`.

    Args:
        features: its output channels.

    Example:
        branch = fi.bottleneck(64, 96) + fi.halve(96)
    """
    return conv(features, 3, 2, 0)


def build(name: str, branch: Branch, norm: BatchNorm | None, first: int = 0) -> list[Layer]:
    """The branch's layers. Their numbers, from `first`, fill the `{}` in `name`."""
    return [Conv(*unit, norm=norm, name=name.format(i)) for i, unit in enumerate(branch, first)]


def build_all(branches: Sequence[Branch], norm: BatchNorm | None) -> Iterator[list[Layer]]:
    """Each branch's layers, under timm's names: `branch0`, `branch1.0`, `branch1.1`, ..."""
    for i, branch in enumerate(branches):
        yield build(f"branch{i}.{{}}" if len(branch) > 1 else f"branch{i}", branch, norm)


class Stack(Chain):
    """One branch as a Flax module, called as `stack(x, train)`.

    Args:
        branch: from `conv`, `bottleneck`, `two_threes`, `asymmetric` and `halve`, joined by `+`.
        norm: a `BatchNorm` for each convolution, in place of its bias.

    Example:
        stem = fi.Stack(fi.halve(32) + fi.two_threes(32, 64), fi.BatchNorm())
    """

    branch: Branch
    norm: BatchNorm | None = None

    def layers(self) -> list[Layer]:
        return build("{}", self.branch, self.norm)


class GridReduction(Block):
    """Halves the grid without squeezing the features: branches that `halve`, beside a max-pool.

    Args:
        convolutions: the branches, each of which ends in `halve`.
        norm: a `BatchNorm` for each convolution, in place of its bias.

    Example:
        block = fi.GridReduction((fi.halve(384), fi.bottleneck(64, 96) + fi.halve(96)))
    """

    convolutions: Sequence[Branch]
    norm: BatchNorm | None = None

    def branches(self) -> Iterator[list[Layer]]:
        yield from build_all(self.convolutions, self.norm)
        yield [MaxPool(3, 2, name=f"branch{len(self.convolutions)}")]


class ScaledResidual(nn.Module):
    """Inception-ResNet's block: the input, plus a scaled linear 1x1 of the joined branches.

    Args:
        convolutions: the branches.
        scale: 0.1 to 0.3 keeps a deep, wide network from dying early in training.
        norm: a `BatchNorm` for each convolution of the branches, in place of its bias.
        relu: whether one follows the sum.

    Example:
        block = fi.ScaledResidual((fi.conv(32), fi.bottleneck(32, 32)), 0.17, fi.BatchNorm())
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
