"""GoogLeNet: "Going deeper with convolutions", arXiv:1409.4842."""

from collections.abc import Iterator
from functools import partial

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

# The paper's Table 1: 1x1, (reduce, 3x3), (reduce, 5x5), pool projection.
MODULES = {
    "3a": (64, (96, 128), (16, 32), 32),
    "3b": (128, (128, 192), (32, 96), 64),
    "4a": (192, (96, 208), (16, 48), 64),
    "4b": (160, (112, 224), (24, 64), 64),
    "4c": (128, (128, 256), (24, 64), 64),
    "4d": (112, (144, 288), (32, 64), 64),
    "4e": (256, (160, 320), (32, 128), 128),
    "5a": (256, (160, 320), (32, 128), 128),
    "5b": (384, (192, 384), (48, 128), 128),
}
POOLS_AFTER = {"3b": "maxpool3", "4e": "maxpool4"}
HEADS_AFTER = {"4a": "aux1", "4d": "aux2"}


class InceptionBlock(Block):
    """Four views of one input, with a 1x1 bottleneck before each costly one (Figure 2b)."""

    ones: int
    threes: tuple[int, int]
    fives: tuple[int, int]
    pool: int
    norm: BatchNorm | None = None

    def branches(self) -> Iterator[list[Layer]]:
        conv = partial(Conv, norm=self.norm)
        yield [conv(self.ones, name="branch1")]
        yield [conv(self.threes[0], name="branch2.0"), conv(self.threes[1], 3, name="branch2.1")]
        yield [conv(self.fives[0], name="branch3.0"), conv(self.fives[1], 5, name="branch3.1")]
        yield [MaxPool(3, 1, 1), conv(self.pool, name="branch4.1")]


class NaiveInceptionBlock(Block):
    """The block without bottlenecks (Figure 2a). Its pool keeps every channel, or `pool` of them."""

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
    num_classes: int
    norm: BatchNorm | None

    def layers(self) -> Iterator[Layer]:
        yield AdaptivePool(4, paper=(5, 3))
        yield Conv(128, norm=self.norm, name="conv")
        yield Dense(1024, relu=True, name="fc1")
        yield Dropout(0.7)
        yield Dense(self.num_classes, name="fc2")


class GoogLeNet(Network):
    """The paper's network: a stem, nine Inception blocks in three stages, and a pooled head."""

    aux_heads: bool = False
    dropout: float = 0.4
    norm: BatchNorm | None = None

    def layers(self) -> Iterator[Layer]:
        conv = partial(Conv, norm=self.norm)
        yield conv(64, 7, 2, name="conv1")
        yield MaxPool(3, 2, "same", name="maxpool1")
        yield LocalResponseNorm(name="norm1")
        yield conv(64, name="conv2")
        yield conv(192, 3, name="conv3")
        yield LocalResponseNorm(name="norm2")
        yield MaxPool(3, 2, "same", name="maxpool2")
        for name, channels in MODULES.items():
            yield InceptionBlock(*channels, self.norm, name=f"inception{name}")
            if name in POOLS_AFTER:
                yield MaxPool(3, 2, "same", name=POOLS_AFTER[name])
            if name in HEADS_AFTER and self.aux_heads:
                yield AuxiliaryHead(self.num_classes, self.norm, name=HEADS_AFTER[name])
        yield GlobalAveragePool(name="avgpool")
        yield Dropout(self.dropout)
