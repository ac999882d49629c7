"""torchvision's Inception-v3 with the pools of the 2015 network."""

from typing import Any

from torch import Tensor, nn
from torchvision.models import inception


class FIDPool(nn.Module):
    """torchvision fixes a block's pool in its code, so the last branch is computed again."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.pool: nn.Module = nn.AvgPool2d(3, 1, 1, count_include_pad=False)

    def _forward(self: Any, x: Tensor) -> list[Tensor]:
        *others, _ = super()._forward(x)  # type: ignore[misc]
        return [*others, self.branch_pool(self.pool(x))]


class FIDInceptionA(FIDPool, inception.InceptionA): ...


class FIDInceptionC(FIDPool, inception.InceptionC): ...


class FIDInceptionE(FIDPool, inception.InceptionE): ...


def fid_inception_v3(**options: Any) -> nn.Module:
    blocks = [
        *(inception.BasicConv2d, FIDInceptionA, inception.InceptionB, FIDInceptionC),
        *(inception.InceptionD, FIDInceptionE, inception.InceptionAux),
    ]
    network = inception.Inception3(inception_blocks=blocks, **options)
    network.Mixed_7c.pool = nn.MaxPool2d(3, 1, 1)
    return network
