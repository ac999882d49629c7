"""AlexNet as torchvision has it: the one-tower network of arXiv:1404.5997."""

from collections.abc import Iterator

from ..layers import AdaptivePool, Conv, Dense, Dropout, Layer, MaxPool, Network


class AlexNet(Network):
    """Five convolutions and three dense layers."""

    dropout: float = 0.5

    classifier = "classifier.6"
    smallest_input = 63

    def layers(self) -> Iterator[Layer]:
        yield Conv(64, 11, 4, padding=2, name="features.0")  # 55x55x64
        yield MaxPool(3, 2, name="features.2")  # 27x27x64
        yield Conv(192, 5, name="features.3")  # 27x27x192
        yield MaxPool(3, 2, name="features.5")  # 13x13x192
        yield Conv(384, 3, name="features.6")  # 13x13x384
        yield Conv(256, 3, name="features.8")  # 13x13x256
        yield Conv(256, 3, name="features.10")  # 13x13x256
        yield MaxPool(3, 2, name="features.12")  # 6x6x256
        yield AdaptivePool(6, name="avgpool")  # 6x6x256
        yield Dropout(self.dropout)
        yield Dense(4096, relu=True, name="classifier.1")  # 4096
        yield Dropout(self.dropout)
        yield Dense(4096, relu=True, name="classifier.4")  # 4096
