"""Layers without parameters."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .dtypes import widen
from .normalisation import alexnet_response_norm
from .recording import record
from .window import Padding, Window


class MaxPool(nn.Module):
    size: int
    stride: int
    padding: Padding = 0

    def __call__(self, x: Array, train: bool = False) -> Array:
        window = Window.over(x.shape, self.size, self.stride, self.padding)
        return nn.max_pool(x, window.size, window.strides, window.padding)


class AveragePool(nn.Module):
    """An average pool. `count_padding` is PyTorch's `count_include_pad`."""

    size: int
    stride: int
    padding: Padding = 0
    count_padding: bool = True

    def __call__(self, x: Array, train: bool = False) -> Array:
        window = Window.over(x.shape, self.size, self.stride, self.padding)
        return _average(x, window, self.count_padding)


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
                return _average(x, Window.over(x.shape, size, stride, 0), count_padding=True)
        for axis in 1, 2:  # PyTorch's cells, which may overlap
            if (length := x.shape[axis]) != (cells := self.cells):
                edges = [(i * length // cells, -(-(i + 1) * length // cells)) for i in range(cells)]
                x = jnp.stack([lax.slice_in_dim(x, *e, axis=axis).mean(axis) for e in edges], axis)
        return x


class GlobalAveragePool(nn.Module):
    """Averages each channel over the whole image, to [N, C]."""

    def __call__(self, x: Array, train: bool = False) -> Array:
        return record(self, x, "feature_map").mean((1, 2))


class LocalResponseNorm(nn.Module):
    """Damps each channel by the energy of its neighbours, as AlexNet and GoogLeNet did."""

    def __call__(self, x: Array, train: bool = False) -> Array:
        return alexnet_response_norm(x)


def _average(x: Array, window: Window, count_padding: bool) -> Array:
    total = nn.pooling.pool(widen(x), 0.0, lax.add, window.size, window.strides, window.padding)
    rows, columns = (
        np.convolve(
            np.pad(np.ones(length), sides, constant_values=count_padding), np.ones(span), "valid"
        )
        for length, span, sides in zip(x.shape[1:3], window.size, window.padding, strict=True)
    )
    counts = np.outer(rows, columns)[:: window.stride, :: window.stride]
    return (total * (1 / counts[None, ..., None]).astype(total.dtype)).astype(x.dtype)
