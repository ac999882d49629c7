"""VGG-16: "Very deep convolutional networks for large-scale image recognition", arXiv:1409.1556."""

from collections.abc import Iterator

from ..layers import AdaptivePool, Conv, Dense, Dropout, Layer, MaxPool, Network

# Column D of the paper's Table 1: the 3x3 convolutions before each max-pool.
STAGES = (
    (64, 64),  # 224x224x64, pooled to 112x112x64
    (128, 128),  # 112x112x128, pooled to 56x56x128
    (256, 256, 256),  # 56x56x256, pooled to 28x28x256
    (512, 512, 512),  # 28x28x512, pooled to 14x14x512
    (512, 512, 512),  # 14x14x512, pooled to 7x7x512
)


class VGG16(Network):
    """Thirteen 3x3 convolutions and three dense layers."""

    dropout: float = 0.5

    classifier = "classifier.6"
    smallest_input = 32

    def layers(self) -> Iterator[Layer]:
        place = 0
        for stage in STAGES:
            for features in stage:
                yield Conv(features, 3, name=f"features.{place}")
                place += 2  # torchvision numbers the ReLU too
            yield MaxPool(2, 2, name=f"features.{place}")
            place += 1
        yield AdaptivePool(7, name="avgpool")  # 7x7x512
        for name in ("classifier.0", "classifier.3"):
            yield Dense(4096, relu=True, name=name)  # 4096
            yield Dropout(self.dropout)
