"""Inception-ResNet-v2 (arXiv:1602.07261) as released, which is twice as deep as its figures."""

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
from .inception_resnet_v1 import stem
from .inception_v3 import NORM, AuxiliaryHead, unit
from .inception_v4 import Inception

OPENING = (conv(96), bottleneck(48, 64, 5), conv(64) + two_threes(96, 96))
BLOCK_A = (conv(32), bottleneck(32, 32), conv(32) + two_threes(48, 64))  # Figure 16
REDUCTION_A = (halve(384), bottleneck(256, 256) + halve(384))  # Figure 7
BLOCK_B = (conv(192), conv(128) + asymmetric(7, 160, 192))  # Figure 17
REDUCTION_B = (  # Figure 18
    conv(256) + halve(384),
    conv(256) + halve(288),
    bottleneck(256, 288) + halve(320),
)
BLOCK_C = (conv(192), conv(192) + asymmetric(3, 224, 256))  # Figure 19


class InceptionResNetV2(Network):
    """Ten, twenty and ten residual blocks. The last is unscaled and has no ReLU."""

    aux_heads: bool = False
    dropout: float = 0.2

    image_size = 299
    classifier = "classif"
    smallest_input = 75

    def layers(self) -> Iterator[Layer]:
        yield from stem()
        yield MaxPool(3, 2, name="maxpool_5a")  # 35x35x192
        yield Inception(OPENING, pool=64, name="mixed_5b")  # 35x35x320
        for i in range(10):
            yield ScaledResidual(BLOCK_A, 0.17, NORM, name=f"repeat.{i}")  # 35x35x320
        yield GridReduction(REDUCTION_A, NORM, name="mixed_6a")  # 17x17x1088
        for i in range(20):
            yield ScaledResidual(BLOCK_B, 0.10, NORM, name=f"repeat_1.{i}")  # 17x17x1088
        if self.aux_heads:
            yield AuxiliaryHead(self.num_classes, name="AuxLogits")
        yield GridReduction(REDUCTION_B, NORM, name="mixed_7a")  # 8x8x2080
        for i in range(9):
            yield ScaledResidual(BLOCK_C, 0.20, NORM, name=f"repeat_2.{i}")  # 8x8x2080
        yield ScaledResidual(BLOCK_C, 1.0, NORM, relu=False, name="block8")  # 8x8x2080
        yield unit(1536, name="conv2d_7b")  # 8x8x1536
        yield GlobalAveragePool(name="global_pool")  # 1536
        yield Dropout(self.dropout)
