"""Inception-v4: "Inception-v4, Inception-ResNet and the impact of residual connections on
learning", arXiv:1602.07261. It has no residual connections itself.
"""

from collections.abc import Iterator, Sequence
from itertools import count

from ..layers import AveragePool, Block, Dropout, GlobalAveragePool, Layer, MaxPool, Network
from ..layers.blocks import (
    Branch,
    GridReduction,
    asymmetric,
    bottleneck,
    build,
    build_all,
    conv,
    halve,
    two_threes,
)
from .inception_v3 import NORM, AuxiliaryHead, split, unit

STEM_MIDDLE = (  # Figure 3
    conv(64) + conv(96, 3, padding=0),
    conv(64) + asymmetric(7, 64, 64) + conv(96, 3, padding=0),
)
BLOCK_A = (conv(96), bottleneck(64, 96), conv(64) + two_threes(96, 96))  # Figure 4
REDUCTION_A = (halve(384), bottleneck(192, 224) + halve(256))  # Figure 7
BLOCK_B = (  # Figure 5
    conv(384),
    conv(192) + asymmetric(7, 224, 256),
    conv(192)
    + asymmetric(7, 192, 224, rows_first=False)
    + asymmetric(7, 224, 256, rows_first=False),
)
REDUCTION_B = (conv(192) + halve(192), conv(256) + asymmetric(7, 256, 320) + halve(320))  # Figure 8


def pooled(features: int) -> list[Layer]:
    return [AveragePool(3, 1, 1, count_padding=False), unit(features, name="branch3.1")]


class StemReduction(Block):
    """A strided convolution beside a max-pool."""

    features: int
    pool_first: bool

    def branches(self) -> list[list[Layer]]:
        strided = build("conv", halve(self.features), NORM)
        pool: list[Layer] = [MaxPool(3, 2, name="maxpool")]
        return [pool, strided] if self.pool_first else [strided, pool]


class Inception(Block):
    """Branches side by side, and an average pool projected to `pool` channels, if any."""

    convolutions: Sequence[Branch]
    pool: int | None = None

    def branches(self) -> Iterator[list[Layer]]:
        yield from build_all(self.convolutions, NORM)
        if self.pool:
            yield pooled(self.pool)


class InceptionC(Block):
    """The 8x8 block (Figure 6)."""

    def branches(self) -> Iterator[list[Layer]]:
        deep = conv(384) + asymmetric(3, 448, 512, rows_first=False)
        yield [unit(256, name="branch0")]
        yield [unit(384, name="branch1_0"), split(256, "branch1_1")]
        yield [*build("branch2_{}", deep, NORM), split(256, "branch2_3")]
        yield pooled(256)


class InceptionV4(Network):
    """A branching stem, then four, seven and three blocks (Figure 9)."""

    aux_heads: bool = False
    dropout: float = 0.2

    image_size = 299
    classifier = "last_linear"
    smallest_input = 75

    def layers(self) -> Iterator[Layer]:
        names = (f"features.{place}" for place in count())
        yield unit(32, 3, 2, padding=0, name=next(names))  # 149x149x32
        yield unit(32, 3, padding=0, name=next(names))  # 147x147x32
        yield unit(64, 3, name=next(names))  # 147x147x64
        yield StemReduction(96, pool_first=True, name=next(names))  # 73x73x160
        yield Inception(STEM_MIDDLE, name=next(names))  # 71x71x192
        yield StemReduction(192, pool_first=False, name=next(names))  # 35x35x384
        for _ in range(4):
            yield Inception(BLOCK_A, pool=96, name=next(names))  # 35x35x384
        yield GridReduction(REDUCTION_A, NORM, name=next(names))  # 17x17x1024
        for _ in range(7):
            yield Inception(BLOCK_B, pool=128, name=next(names))  # 17x17x1024
        if self.aux_heads:
            yield AuxiliaryHead(self.num_classes, name="AuxLogits")
        yield GridReduction(REDUCTION_B, NORM, name=next(names))  # 8x8x1536
        for _ in range(3):
            yield InceptionC(name=next(names))  # 8x8x1536
        yield GlobalAveragePool(name="global_pool")  # 1536
        yield Dropout(self.dropout)
