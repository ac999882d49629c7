"""Inception-v2, or BN-Inception: "Batch normalization", arXiv:1502.03167."""

from collections.abc import Iterator
from functools import partial

from ..layers import (
    AveragePool,
    BatchNorm,
    Block,
    Conv,
    Dropout,
    GlobalAveragePool,
    Layer,
    MaxPool,
    Network,
)

# The released network keeps a bias before each batch norm.
conv = partial(Conv, norm=BatchNorm(epsilon=1e-5), bias=True)

# The paper's Figure 5: 1x1, (reduce, 3x3), (reduce, double 3x3), pool, pool projection.
MODULES = {
    "3a": (64, (64, 64), (64, 96), "average", 32),  # 28x28x256
    "3b": (64, (64, 96), (64, 96), "average", 64),  # 28x28x320
    "3c": (None, (128, 160), (64, 96), "max", None),  # 14x14x576
    "4a": (224, (64, 96), (96, 128), "average", 128),  # 14x14x576
    "4b": (192, (96, 128), (96, 128), "average", 128),  # 14x14x576
    "4c": (160, (128, 160), (128, 160), "average", 128),  # 14x14x608
    "4d": (96, (128, 192), (160, 192), "average", 128),  # 14x14x608
    "4e": (None, (128, 192), (192, 256), "max", None),  # 7x7x1056
    "5a": (352, (192, 320), (160, 224), "average", 128),  # 7x7x1024
    "5b": (352, (192, 320), (192, 224), "max", 128),  # 7x7x1024
}


class Inception(Block):
    """GoogLeNet's block with two 3x3 for the 5x5. With no pool projection it halves the grid."""

    ones: int | None
    threes: tuple[int, int]
    doubles: tuple[int, int]
    pool: str
    projection: int | None

    def branches(self) -> Iterator[list[Layer]]:
        stride = 1 if self.projection else 2
        if self.ones:
            yield [conv(self.ones, name="1x1")]
        yield [conv(self.threes[0], name="3x3_reduce"), conv(self.threes[1], 3, stride, name="3x3")]
        yield [
            conv(self.doubles[0], name="double_3x3_reduce"),
            conv(self.doubles[1], 3, name="double_3x3_1"),
            conv(self.doubles[1], 3, stride, name="double_3x3_2"),
        ]
        if self.projection:
            pool = MaxPool if self.pool == "max" else AveragePool
            yield [pool(3, 1, 1), conv(self.projection, name="pool_proj")]
        else:
            # On even grids "same" is PyTorch's ceil mode; on odd ones its branches clash.
            yield [MaxPool(3, 2, "same", name="pool")]


class InceptionV2(Network):
    """GoogLeNet's stem and ten blocks, with batch norm after every convolution."""

    dropout: float = 0.0

    classifier = "last_linear"
    smallest_input = 7

    def layers(self) -> Iterator[Layer]:
        yield conv(64, 7, 2, name="conv1_7x7_s2")  # 112x112x64
        yield MaxPool(3, 2, "ceil", name="pool1_3x3_s2")  # 56x56x64
        yield conv(64, name="conv2_3x3_reduce")  # 56x56x64
        yield conv(192, 3, name="conv2_3x3")  # 56x56x192
        yield MaxPool(3, 2, "ceil", name="pool2_3x3_s2")  # 28x28x192
        for name, row in MODULES.items():
            yield Inception(*row, name=f"inception_{name}")
        yield GlobalAveragePool(name="global_pool")  # 1024
        yield Dropout(self.dropout)
