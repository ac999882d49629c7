"""AlexNet as torchvision has it: the one-tower network of arXiv:1404.5997."""

from collections.abc import Iterator

from ..layers import AdaptivePool, Conv, Dense, Dropout, Layer, MaxPool, Network


class AlexNet(Network):
    """Five convolutions and three dense layers."""

    dropout: float = 0.5

    classifier = "classifier.6"
    smallest_input = 63

    def layers(self) -> Iterator[Layer]:
        yield Conv(64, 11, 4, padding=2, name="features.0")
        yield MaxPool(3, 2, name="features.2")
        yield Conv(192, 5, name="features.3")
        yield MaxPool(3, 2, name="features.5")
        yield Conv(384, 3, name="features.6")
        yield Conv(256, 3, name="features.8")
        yield Conv(256, 3, name="features.10")
        yield MaxPool(3, 2, name="features.12")
        yield AdaptivePool(6, name="avgpool")
        yield Dropout(self.dropout)
        yield Dense(4096, relu=True, name="classifier.1")
        yield Dropout(self.dropout)
        yield Dense(4096, relu=True, name="classifier.4")
