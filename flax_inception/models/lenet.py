"""LeNet-5 (LeCun et al., 1998), with ReLU and max-pooling as PyTorch's tutorial has it."""

from collections.abc import Iterator

from ..layers import AdaptivePool, Conv, Dense, Dropout, Layer, MaxPool, Network


class LeNet(Network):
    """Two convolutions and three dense layers."""

    num_classes: int = 10
    dropout: float = 0.0

    image_size = 32
    channels = 1
    classifier = "fc3"
    smallest_input = 16

    def layers(self) -> Iterator[Layer]:
        yield Conv(6, 5, padding=0, name="conv1")  # 28x28x6
        yield MaxPool(2, 2, name="pool1")  # 14x14x6
        yield Conv(16, 5, padding=0, name="conv2")  # 10x10x16
        yield MaxPool(2, 2, name="pool2")  # 5x5x16
        yield AdaptivePool(5)  # 5x5x16, also from other sizes than 32 pixels
        yield Dense(120, relu=True, name="fc1")  # 120
        yield Dense(84, relu=True, name="fc2")  # 84
        yield Dropout(self.dropout)
