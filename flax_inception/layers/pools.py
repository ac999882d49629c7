"""Layers without parameters."""

import flax.linen as nn
from jax import Array

from ..ops import normalisation, pooling
from ..ops.window import Padding, Window
from .recording import record


class MaxPool(nn.Module):
    size: int
    stride: int
    padding: Padding = 0

    def __call__(self, x: Array, train: bool = False) -> Array:
        window = Window.over(x.shape, self.size, self.stride, self.padding)
        return pooling.max_pool(x, window=window)


class AveragePool(nn.Module):
    """An average pool. `count_padding` is PyTorch's `count_include_pad`."""

    size: int
    stride: int
    padding: Padding = 0
    count_padding: bool = True

    @nn.nowrap
    def over(self, shape: tuple[int, ...]) -> pooling.Average:
        window = Window.over(shape, self.size, self.stride, self.padding)
        return pooling.Average(window, self.count_padding)

    def __call__(self, x: Array, train: bool = False) -> Array:
        return self.over(x.shape)(x)


class AdaptivePool(nn.Module):
    """Averages any input to `cells` by `cells`.

    `paper` is the (size, stride) of a paper's fixed pool, used on the inputs that it fits exactly.
    """

    cells: int
    paper: tuple[int, int] | None = None

    def __call__(self, x: Array, train: bool = False) -> Array:
        if self.paper:
            size, stride = self.paper
            if x.shape[1] == x.shape[2] == size + (self.cells - 1) * stride:
                return pooling.Average(Window.over(x.shape, size, stride, 0))(x)
        return pooling.adaptive_average_pool(x, (self.cells, self.cells))


class GlobalAveragePool(nn.Module):
    """Averages each channel over the whole image, to [N, C]."""

    def __call__(self, x: Array, train: bool = False) -> Array:
        return record(self, x, "feature_map").mean((1, 2))


class LocalResponseNorm(nn.Module):
    """Damps each channel by the energy of its neighbours, as AlexNet and GoogLeNet did."""

    def __call__(self, x: Array, train: bool = False) -> Array:
        return normalisation.alexnet_response_norm(x)
