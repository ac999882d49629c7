"""Inception-v3: "Rethinking the Inception architecture for computer vision", arXiv:1512.00567."""

from collections.abc import Iterator
from functools import partial

from ..layers import (
    AdaptivePool,
    Auxiliary,
    AveragePool,
    BatchNorm,
    Block,
    Conv,
    Dense,
    Dropout,
    Fork,
    GlobalAveragePool,
    Layer,
    MaxPool,
    Network,
)
from ..layers.blocks import asymmetric, bottleneck, build, conv, halve, two_threes
from .googlenet import transform_input

NORM = BatchNorm()
unit = partial(Conv, norm=NORM)
branch = partial(build, norm=NORM, first=1)


def split(features: int, name: str) -> Fork:
    """A 1x3 beside a 3x1, which widens the features where a pair in a row would deepen them."""
    return Fork(
        [unit(features, (1, 3), name=f"{name}a")], [unit(features, (3, 1), name=f"{name}b")]
    )


def pooled(features: int, count_padding: bool, maximum: bool = False) -> list[Layer]:
    pool = MaxPool(3, 1, 1) if maximum else AveragePool(3, 1, 1, count_padding)
    return [pool, unit(features, name="branch_pool")]


class InceptionA(Block):
    """The 35x35 block (Figure 5). The released network keeps one 5x5."""

    pool: int
    count_padding: bool = True

    def branches(self) -> Iterator[list[Layer]]:
        yield branch("branch1x1", conv(64))
        yield branch("branch5x5_{}", bottleneck(48, 64, 5))
        yield branch("branch3x3dbl_{}", conv(64) + two_threes(96, 96))
        yield pooled(self.pool, self.count_padding)


class ReductionA(Block):
    """From 35x35 to 17x17 (Figure 10)."""

    def branches(self) -> Iterator[list[Layer]]:
        yield branch("branch3x3", halve(384))
        yield branch("branch3x3dbl_{}", bottleneck(64, 96) + halve(96))
        yield [MaxPool(3, 2)]


class InceptionB(Block):
    """The 17x17 block, whose 7x7 are factorised (Figure 6)."""

    inner: int
    count_padding: bool = True

    def branches(self) -> Iterator[list[Layer]]:
        inner, columns_first = self.inner, partial(asymmetric, 7, self.inner, rows_first=False)
        yield branch("branch1x1", conv(192))
        yield branch("branch7x7_{}", conv(inner) + asymmetric(7, inner, 192))
        yield branch("branch7x7dbl_{}", conv(inner) + columns_first(inner) + columns_first(192))
        yield pooled(192, self.count_padding)


class ReductionB(Block):
    """From 17x17 to 8x8."""

    def branches(self) -> Iterator[list[Layer]]:
        yield branch("branch3x3_{}", conv(192) + halve(320))
        yield branch("branch7x7x3_{}", conv(192) + asymmetric(7, 192, 192) + halve(192))
        yield [MaxPool(3, 2)]


class InceptionC(Block):
    """The 8x8 block, with expanded filter banks (Figure 7)."""

    count_padding: bool = True
    max_pool: bool = False

    def branches(self) -> Iterator[list[Layer]]:
        yield branch("branch1x1", conv(320))
        yield [*branch("branch3x3_{}", conv(384)), split(384, "branch3x3_2")]
        yield [*branch("branch3x3dbl_{}", bottleneck(448, 384)), split(384, "branch3x3dbl_3")]
        yield pooled(192, self.count_padding, self.max_pool)


class AuxiliaryHead(Auxiliary):
    """The classifier on the last 17x17 block (Figure 8), which the later networks keep."""

    num_classes: int

    def layers(self) -> Iterator[Layer]:
        yield AdaptivePool(5, paper=(5, 3))
        yield unit(128, name="conv0")
        yield unit(768, 5, padding=0, name="conv1")
        yield Dense(self.num_classes, name="fc")


class InceptionV3(Network):
    """A stem of 3x3 convolutions, then three, four and two blocks on ever coarser grids.

    `fid_pools` gives TensorFlow's graph of 2015, on which FID is defined: its averages leave the
    padding out of the divisor, and its last block takes the maximum.
    """

    aux_heads: bool = False
    dropout: float = 0.5
    transform_input: bool = False
    fid_pools: bool = False

    image_size = 299
    smallest_input = 75

    def layers(self) -> Iterator[Layer]:
        count_padding = not self.fid_pools
        if self.transform_input:
            yield transform_input
        yield unit(32, 3, 2, padding=0, name="Conv2d_1a_3x3")  # 149x149x32
        yield unit(32, 3, padding=0, name="Conv2d_2a_3x3")  # 147x147x32
        yield unit(64, 3, name="Conv2d_2b_3x3")  # 147x147x64
        yield MaxPool(3, 2, name="maxpool1")  # 73x73x64
        yield unit(80, name="Conv2d_3b_1x1")  # 73x73x80
        yield unit(192, 3, padding=0, name="Conv2d_4a_3x3")  # 71x71x192
        yield MaxPool(3, 2, name="maxpool2")  # 35x35x192
        yield InceptionA(32, count_padding, name="Mixed_5b")  # 35x35x256
        yield InceptionA(64, count_padding, name="Mixed_5c")  # 35x35x288
        yield InceptionA(64, count_padding, name="Mixed_5d")  # 35x35x288
        yield ReductionA(name="Mixed_6a")  # 17x17x768
        for name, inner in {"6b": 128, "6c": 160, "6d": 160, "6e": 192}.items():
            yield InceptionB(inner, count_padding, name=f"Mixed_{name}")  # 17x17x768
        if self.aux_heads:
            yield AuxiliaryHead(self.num_classes, name="AuxLogits")
        yield ReductionB(name="Mixed_7a")  # 8x8x1280
        yield InceptionC(count_padding, name="Mixed_7b")  # 8x8x2048
        yield InceptionC(count_padding, max_pool=self.fid_pools, name="Mixed_7c")  # 8x8x2048
        yield GlobalAveragePool(name="avgpool")  # 2048
        yield Dropout(self.dropout)
