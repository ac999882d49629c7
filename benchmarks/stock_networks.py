"""Networks of Flax's own layers, as a user would write them, each with its PyTorch equal."""

from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np

CLASSES = 1000


class ResNet18(nn.Module):
    dtype: Any = np.float32

    @nn.compact
    def __call__(self, x, train=False):
        def unit(x, features, size, stride=1):
            conv = nn.Conv(
                features, (size, size), stride, size // 2, use_bias=False, dtype=self.dtype
            )
            return nn.BatchNorm(not train, dtype=self.dtype)(conv(x))

        x = nn.max_pool(nn.relu(unit(x, 64, 7, 2)), (3, 3), (2, 2), [(1, 1)] * 2)
        for features in 64, 64, 128, 128, 256, 256, 512, 512:
            stride = features // x.shape[3]
            y = unit(nn.relu(unit(x, features, 3, stride)), features, 3)
            x = nn.relu(y + (x if stride == 1 else unit(x, features, 1, stride)))
        return nn.Dense(CLASSES)(x.mean((1, 2)))

    def in_pytorch(self):
        import torchvision

        return torchvision.models.resnet18()


class Unit(NamedTuple):
    features: int
    size: int = 3
    stride: int = 1
    groups: int = 1
    dilation: int = 1


class Units(nn.Module):
    """A convolution, a norm and an activation for each unit, and then a classifier."""

    units: tuple[Unit, ...]
    group_norm: bool = False  # with SiLU, in place of batch norm and ReLU
    dtype: Any = np.float32

    @nn.compact
    def __call__(self, x, train=False):
        for features, size, stride, groups, dilation in self.units:
            options = {"feature_group_count": groups, "kernel_dilation": dilation}
            padding = size // 2 * dilation
            x = nn.Conv(
                features, (size, size), stride, padding, use_bias=False, dtype=self.dtype, **options
            )(x)
            if self.group_norm:
                x = nn.silu(nn.GroupNorm(8, dtype=self.dtype)(x))
            else:
                x = nn.relu(nn.BatchNorm(not train, dtype=self.dtype)(x))
        return nn.Dense(CLASSES)(x.mean((1, 2)))

    def in_pytorch(self):
        from torch import nn

        layers, channels = [], 3
        for features, size, stride, groups, dilation in self.units:
            padding = size // 2 * dilation
            layers.append(
                nn.Conv2d(channels, features, size, stride, padding, dilation, groups, bias=False)
            )
            if self.group_norm:
                layers += [nn.GroupNorm(8, features), nn.SiLU(inplace=True)]
            else:
                layers += [nn.BatchNorm2d(features), nn.ReLU(inplace=True)]
            channels = features
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES)
        return nn.Sequential(*layers, *head)


def mobilenet():
    """MobileNet-v1, as in table 1 of Howard et al. (2017)."""
    units, channels = [Unit(32, stride=2)], 32
    for features in 64, 128, 128, 256, 256, *[512] * 6, 1024, 1024:
        stride = 2 if 32 < channels < features else 1
        units += [Unit(channels, stride=stride, groups=channels), Unit(features, 1)]
        channels = features
    return Units(tuple(units))


STEM = Unit(32, stride=2), Unit(64, stride=2), Unit(128, stride=2)
NETWORKS = {
    "resnet18": ResNet18(),
    "mobilenet": mobilenet(),
    "grouped": Units((*STEM, *(Unit(128, groups=32), Unit(128, 1)) * 3)),
    "dilated": Units((*STEM, *(Unit(128, dilation=rate) for rate in (2, 4, 8)))),
    "group_norm": Units((*STEM, *[Unit(128)] * 3), group_norm=True),
}
