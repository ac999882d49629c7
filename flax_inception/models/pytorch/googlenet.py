"""The GoogLeNets in PyTorch, at any width and with either stem."""

from collections import OrderedDict
from functools import partial

import jax
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...layers import BatchNorm
from ..googlenet import HEADS_AFTER, IMAGENET_MEAN, IMAGENET_STD, MODULES, GoogLeNet


class ConvReLU(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).relu()


def unit(
    norm: BatchNorm | None, inputs: int, outputs: int, kernel: int = 1, stride: int = 1
) -> nn.Module:
    shape = inputs, outputs, kernel, stride, kernel // 2
    if norm is None:
        return ConvReLU(*shape)
    conv, bn = nn.Conv2d(*shape, bias=False), nn.BatchNorm2d(outputs, norm.epsilon, norm.momentum)
    return nn.Sequential(OrderedDict(conv=conv, bn=bn, relu=nn.ReLU()))


class Halve(nn.Module):
    """A max-pool of stride 2, on grids whose shorter side is over `above`."""

    def __init__(self, size: int, same: bool, above: int = 0) -> None:
        super().__init__()
        self.size, self.same, self.above = size, same, above

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = x.shape[2:]
        if min(rows, columns) <= self.above:
            return x
        if self.same and self.size == 3:  # TensorFlow pads an even side only at its end
            padded = functional.pad(x, (columns % 2, 1, rows % 2, 1), value=-torch.inf)
            return functional.max_pool2d(padded, 3, 2)
        return functional.max_pool2d(x, self.size, 2, ceil_mode=True)


class Inception(nn.Module):
    def __init__(self, net: GoogLeNet, inputs: int, row: tuple) -> None:
        super().__init__()
        conv = partial(unit, net.norm)
        ones, threes, fives, pool = jax.tree.map(net.scaled, row)
        self.outputs = ones + threes[1] + fives[1] + pool
        self.branch1 = conv(inputs, ones)
        self.branch2 = nn.Sequential(conv(inputs, threes[0]), conv(threes[0], threes[1], 3))
        self.branch3 = nn.Sequential(
            conv(inputs, fives[0]), conv(fives[0], fives[1], net.large_kernel)
        )
        self.branch4 = nn.Sequential(nn.MaxPool2d(3, 1, 1), conv(inputs, pool))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.children()], 1)


class AuxiliaryHead(nn.Module):
    def __init__(self, net: GoogLeNet, inputs: int) -> None:
        super().__init__()
        self.paper_pool = net.aux_pool
        self.conv = unit(net.norm, inputs, net.scaled(128))
        self.fc1 = nn.Linear(4 * 4 * net.scaled(128), net.scaled(1024))
        self.dropout = nn.Dropout(net.aux_dropout)
        self.fc2 = nn.Linear(net.scaled(1024), net.num_classes)

    def forward(self, x: Tensor) -> Tensor:
        if self.paper_pool and x.shape[2:] == (14, 14):
            x = functional.avg_pool2d(x, *self.paper_pool)
        x = self.conv(functional.adaptive_avg_pool2d(x, 4)).flatten(1)
        return self.fc2(self.dropout(self.fc1(x).relu()))


class TorchGoogLeNet(nn.Module):
    """`net` in PyTorch. In training, auxiliary heads add their logits: `(logits, aux1, aux2)`."""

    def __init__(self, net: GoogLeNet) -> None:
        super().__init__()
        self.transform_input = getattr(net, "transform_input", False)
        conv, pool = partial(unit, net.norm), partial(Halve, same=net.pool_padding == "same")
        stem_pool = partial(pool, 2, above=16) if net.small_images else partial(pool, 3)
        first, channels = net.scaled(64), net.scaled(192)
        self.conv1 = conv(3, first, 3) if net.small_images else conv(3, first, 7, 2)
        self.maxpool1 = stem_pool()
        if not net.norm:
            self.norm1 = nn.LocalResponseNorm(5)
        self.conv2, self.conv3 = conv(first, first), conv(first, channels, 3)
        if not net.norm:
            self.norm2 = nn.LocalResponseNorm(5)
        self.maxpool2 = stem_pool()
        for name, row in MODULES.items():
            block = Inception(net, channels, row)
            self.add_module(f"inception{name}", block)
            channels = block.outputs
            if name == "3b":
                self.maxpool3 = pool(3)
            if name == "4e":
                self.maxpool4 = pool(net.last_pool)
            if name in HEADS_AFTER and net.aux_heads:
                self.add_module(HEADS_AFTER[name], AuxiliaryHead(net, channels))
        self.avgpool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.dropout = nn.Dropout(net.dropout)
        self.fc = nn.Linear(channels, net.num_classes)

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, ...]:
        if self.transform_input:
            mean, std = x.new_tensor([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]
            x = 2 * (x * std + mean) - 1
        auxiliary = []
        for layer in self.children():
            if not isinstance(layer, AuxiliaryHead):
                x = layer(x)
            elif self.training:
                auxiliary.append(layer(x))
        return (x, *auxiliary) if auxiliary else x
