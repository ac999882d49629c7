"""GoogLeNet: "Going deeper with convolutions", arXiv:1409.4842, and two batch-normalised kin."""

from collections.abc import Iterator
from functools import partial
from typing import ClassVar

import flax.linen as nn
import jax
import numpy as np
from jax import Array

from ..layers import (
    AdaptivePool,
    Auxiliary,
    BatchNorm,
    Block,
    Conv,
    Dense,
    Dropout,
    GlobalAveragePool,
    Layer,
    LocalResponseNorm,
    MaxPool,
    Network,
)
from ..layers.blocks import bottleneck, build
from ..layers.window import Padding

# The paper's Table 1: 1x1, (reduce, 3x3), (reduce, 5x5), pool projection.
MODULES = {
    "3a": (64, (96, 128), (16, 32), 32),  # 28x28x256
    "3b": (128, (128, 192), (32, 96), 64),  # 28x28x480
    "4a": (192, (96, 208), (16, 48), 64),  # 14x14x512
    "4b": (160, (112, 224), (24, 64), 64),  # 14x14x512
    "4c": (128, (128, 256), (24, 64), 64),  # 14x14x512
    "4d": (112, (144, 288), (32, 64), 64),  # 14x14x528
    "4e": (256, (160, 320), (32, 128), 128),  # 14x14x832
    "5a": (256, (160, 320), (32, 128), 128),  # 7x7x832
    "5b": (384, (192, 384), (48, 128), 128),  # 7x7x1024
}
HEADS_AFTER = {"4a": "aux1", "4d": "aux2"}
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class InceptionBlock(Block):
    """Four views of one input, with a 1x1 bottleneck before each costly one (Figure 2b).

    Args:
        ones: the 1x1 branch's channels.
        threes, fives: (bottleneck, output) channels of the 3x3 and of the 5x5 branch.
        pool: the channels of the 1x1 after the max-pool.
        norm: a `BatchNorm` for each convolution, in place of its bias.
        large_kernel: the side of the "5x5", which is 3 in torchvision.

    Example:
        fi.count(fi.InceptionBlock(64, (96, 128), (16, 32), 32), (28, 28, 192)).macs  # 128,049,152
    """

    ones: int
    threes: tuple[int, int]
    fives: tuple[int, int]
    pool: int
    norm: BatchNorm | None = None
    large_kernel: int = 5

    def branches(self) -> Iterator[list[Layer]]:
        yield [Conv(self.ones, norm=self.norm, name="branch1")]
        yield build("branch2.{}", bottleneck(*self.threes, 3), self.norm)
        yield build("branch3.{}", bottleneck(*self.fives, self.large_kernel), self.norm)
        yield [MaxPool(3, 1, 1), Conv(self.pool, norm=self.norm, name="branch4.1")]


class NaiveInceptionBlock(Block):
    """The Inception block without bottlenecks (Figure 2a).

    Args:
        ones, threes, fives: the channels of the 1x1, the 3x3 and the 5x5.
        pool: those of a 1x1 after the max-pool. By default the pool passes on every channel.

    Example:
        block = fi.NaiveInceptionBlock(64, 128, 32)
    """

    ones: int
    threes: int
    fives: int
    pool: int | None = None

    def branches(self) -> Iterator[list[Layer]]:
        yield [Conv(self.ones, name="branch1")]
        yield [Conv(self.threes, 3, name="branch2")]
        yield [Conv(self.fives, 5, name="branch3")]
        yield [MaxPool(3, 1, 1), *([Conv(self.pool, name="branch4.1")] if self.pool else [])]


class AuxiliaryHead(Auxiliary):
    """A small classifier on a middle layer, which feeds gradient to the layers before it."""

    num_classes: int
    reduce: int
    hidden: int
    dropout: float
    norm: BatchNorm | None
    pool: tuple[int, int] | None

    def layers(self) -> Iterator[Layer]:
        yield AdaptivePool(4, paper=self.pool)
        yield Conv(self.reduce, norm=self.norm, name="conv")
        yield Dense(self.hidden, relu=True, name="fc1")
        yield Dropout(self.dropout)
        yield Dense(self.num_classes, name="fc2")


class SmallImagePool(nn.Module):
    """Halves a grid whose shorter side is over 16, and leaves a smaller one alone."""

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        return MaxPool(2, 2, "same")(x, train) if min(x.shape[1:3]) > 16 else x


def transform_input(x: Array, train: bool) -> Array:
    """From ImageNet's mean and deviation to [-1, 1], which torchvision's released weights see."""
    mean, std = np.array(IMAGENET_MEAN), np.array(IMAGENET_STD)
    return x * (2 * std).astype(x.dtype) + (2 * mean - 1).astype(x.dtype)


class GoogLeNet(Network):
    """The paper's network: a stem, nine Inception blocks in three stages, and a pooled head.

    Args:
        num_classes: the number of logits.
        aux_heads: adds the two auxiliary classifiers, which sow `aux_logits` in training.
        dropout, aux_dropout: the rates in the head, and in those classifiers.
        width: multiplies every channel count.
        small_images: for 8 to 64 pixels. The stem opens with a 3x3 of stride 1, and pools only
            until the grid is at most 16x16.

    Example:
        net = fi.GoogLeNet(num_classes=10, width=0.5, small_images=True)
    """

    aux_heads: bool = False
    dropout: float = 0.4
    aux_dropout: float = 0.7
    width: float = 1.0
    small_images: bool = False

    # What the variants below change.
    norm: ClassVar[BatchNorm | None] = None
    large_kernel: ClassVar[int] = 5
    last_pool: ClassVar[int] = 3
    pool_padding: ClassVar[Padding] = "same"
    aux_pool: ClassVar[tuple[int, int] | None] = (5, 3)

    @nn.nowrap
    def scaled(self, channels: int) -> int:
        """`channels` times the width, to the nearest positive multiple of 8."""
        return 8 * max(1, int(channels * self.width / 8 + 0.5))

    def stem(self) -> Iterator[Layer]:
        conv = partial(Conv, norm=self.norm)
        pool = SmallImagePool if self.small_images else partial(MaxPool, 3, 2, self.pool_padding)
        kernel, stride = (3, 1) if self.small_images else (7, 2)
        yield conv(self.scaled(64), kernel, stride, name="conv1")  # 112x112x64
        yield pool(name="maxpool1")  # 56x56x64
        if not self.norm:
            yield LocalResponseNorm(name="norm1")
        yield conv(self.scaled(64), name="conv2")  # 56x56x64
        yield conv(self.scaled(192), 3, name="conv3")  # 56x56x192
        if not self.norm:
            yield LocalResponseNorm(name="norm2")
        yield pool(name="maxpool2")  # 28x28x192

    def layers(self) -> Iterator[Layer]:
        yield from self.stem()
        for name, row in MODULES.items():
            ones, threes, fives, pool = jax.tree.map(self.scaled, row)
            yield InceptionBlock(
                ones, threes, fives, pool, self.norm, self.large_kernel, name=f"inception{name}"
            )
            if name == "3b":
                yield MaxPool(3, 2, self.pool_padding, name="maxpool3")  # 14x14x480
            if name == "4e":
                yield MaxPool(self.last_pool, 2, self.pool_padding, name="maxpool4")  # 7x7x832
            if name in HEADS_AFTER and self.aux_heads:
                yield AuxiliaryHead(
                    self.num_classes,
                    reduce=self.scaled(128),
                    hidden=self.scaled(1024),
                    dropout=self.aux_dropout,
                    norm=self.norm,
                    pool=self.aux_pool,
                    name=HEADS_AFTER[name],
                )
        yield GlobalAveragePool(name="avgpool")  # 1024
        yield Dropout(self.dropout)


class GoogLeNetBN(GoogLeNet):
    """The paper's shapes, with batch norm in place of the biases and local response norms."""

    norm = BatchNorm()


class GoogLeNetTorchvision(GoogLeNetBN):
    """The network that torchvision calls GoogLeNet: it has 3x3 for 5x5, and other pools."""

    dropout: float = 0.2
    transform_input: bool = False

    large_kernel = 3
    last_pool = 2
    pool_padding = "ceil"
    aux_pool = None

    @property
    def smallest_input(self) -> int:
        return 2 if self.small_images else 15

    def stem(self) -> Iterator[Layer]:
        if self.transform_input:
            yield transform_input
        yield from super().stem()
