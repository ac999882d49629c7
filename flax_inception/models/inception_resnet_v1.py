"""Inception-ResNet-v1, from the figures of arXiv:1602.07261. No ImageNet weights were released.

The paper gives its residual scales only as 0.1 to 0.3, so they and the layer names follow v2's.
"""

from collections.abc import Iterator

from ..layers import Dropout, GlobalAveragePool, Layer, MaxPool, Network
from ..layers.blocks import (
    GridReduction,
    ScaledResidual,
    asymmetric,
    bottleneck,
    conv,
    halve,
    two_threes,
)
from .inception_v3 import NORM, AuxiliaryHead, unit

BLOCK_A = (conv(32), bottleneck(32, 32), conv(32) + two_threes(32, 32))  # Figure 10
REDUCTION_A = (halve(384), bottleneck(192, 192) + halve(256))  # Figure 7
BLOCK_B = (conv(128), conv(128) + asymmetric(7, 128, 128))  # Figure 11
REDUCTION_B = (  # Figure 12
    conv(256) + halve(384),
    conv(256) + halve(256),
    bottleneck(256, 256) + halve(256),
)
BLOCK_C = (conv(192), conv(192) + asymmetric(3, 192, 192))  # Figure 13


class InceptionResNetV1(Network):
    """Five, ten and five residual blocks (Figure 15), at about the cost of Inception-v3."""

    aux_heads: bool = False
    dropout: float = 0.2

    image_size = 299
    classifier = "classif"
    smallest_input = 75

    def layers(self) -> Iterator[Layer]:
        yield from stem()
        yield unit(256, 3, 2, padding=0, name="conv2d_4b")  # 35x35x256
        for i in range(5):
            yield ScaledResidual(BLOCK_A, 0.17, NORM, name=f"repeat.{i}")  # 35x35x256
        yield GridReduction(REDUCTION_A, NORM, name="mixed_6a")  # 17x17x896
        for i in range(10):
            yield ScaledResidual(BLOCK_B, 0.10, NORM, name=f"repeat_1.{i}")  # 17x17x896
        if self.aux_heads:
            yield AuxiliaryHead(self.num_classes, name="AuxLogits")
        yield GridReduction(REDUCTION_B, NORM, name="mixed_7a")  # 8x8x1792
        for i in range(5):
            yield ScaledResidual(BLOCK_C, 0.20, NORM, name=f"repeat_2.{i}")  # 8x8x1792
        yield GlobalAveragePool(name="global_pool")  # 1792
        yield Dropout(self.dropout)


def stem() -> Iterator[Layer]:
    """Figure 14 down to 71x71x192, which the released v2 shares."""
    yield unit(32, 3, 2, padding=0, name="conv2d_1a")  # 149x149x32
    yield unit(32, 3, padding=0, name="conv2d_2a")  # 147x147x32
    yield unit(64, 3, name="conv2d_2b")  # 147x147x64
    yield MaxPool(3, 2, name="maxpool_3a")  # 73x73x64
    yield unit(80, name="conv2d_3b")  # 73x73x80
    yield unit(192, 3, padding=0, name="conv2d_4a")  # 71x71x192
