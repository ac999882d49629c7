"""What all the classifiers have in common."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from ..errors import UserError
from .heads import Dense
from .recording import record
from .wiring import Chain, run_chain


class Network(Chain):
    """The base of every architecture: the layers that a subclass lists, then a dense layer.

    It is called as `net(images, train=False)` on [N, H, W, C] floats, computes in their type, and
    returns logits in at least float32.

    Args:
        num_classes: the number of logits.

    Example:
        class Mine(fi.Network):
            def layers(self):
                yield fi.Conv(32, 3, stride=2, norm=fi.BatchNorm(), name="stem")
                yield fi.InceptionBlock(16, (16, 32), (4, 8), 8, name="block")
                yield lambda x, train: x.mean((1, 2))

        print(fi.count(Mine(num_classes=10), (8, 8, 3)))
    """

    num_classes: int = 1000

    image_size: ClassVar[int] = 224  # the paper's
    channels: ClassVar[int] = 3  # the paper's; `init` follows the images that it is given
    classifier: ClassVar[str] = "fc"  # the name of the last dense layer

    @property
    def smallest_input(self) -> int:
        """The shortest side that leaves every layer something to compute."""
        return 1

    def check_input(self, shape: tuple[int, ...]) -> None:
        """Refuse a batch of this shape, with the reason, if the network cannot take it."""
        if len(shape) != 4:
            raise UserError(f"Images must be [batch, height, width, channels], not shape {shape}.")
        if shape[1] in (1, 3) and shape[3] > 4:
            raise UserError(
                f"Images of shape {shape} look channels-first (NCHW). "
                "Pass [batch, height, width, channels]: images.transpose(0, 2, 3, 1)."
            )
        if min(shape[1:3]) < (smallest := self.smallest_input):
            raise UserError(
                f"{type(self).__name__} needs images of at least {smallest}x{smallest} pixels, "
                f"not {shape[1]}x{shape[2]}."
            )

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        self.check_input(x.shape)
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise UserError(f"Images must be normalised floating-point values, not {x.dtype}.")
        embedding = record(self, self.run(jnp.asarray(x), train), "embedding")
        return record(self, run_chain([self._classifier()], embedding, train), "logits")

    @nn.nowrap
    def _classifier(self) -> Dense:
        if self.num_classes < 1:
            raise UserError(f"num_classes must be at least 1, not {self.num_classes}.")
        return Dense(self.num_classes, name=self.classifier)
