"""Random nodes of a backward pass, and what `jax.vjp` of `lax` makes of them in float64."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flax_inception.compiler.cpu import convolutions, operations
from flax_inception.compiler.cpu.program import Kernel
from flax_inception.compiler.cpu.region import Region
from flax_inception.compiler.graph import (
    BFLOAT16,
    FLOAT32,
    UINT8,
    ByChannel,
    Conv,
    KernelGradient,
    Pool,
    Tensor,
    channel_vector,
)
from flax_inception.layers.window import LAYOUT
from tests.compiler.cases import CHANNELS, QUICK, geometry, values


class Case(NamedTuple):
    nodes: list
    arrays: dict  # by input tensor
    expected: dict  # by output tensor
    tolerance: float  # as a share of each output's largest value
    kernel: Kernel | None = None  # for a convolution
    nonnegative: bool = False

    def region(self, target, monkeypatch):
        for name in "choose_kernel", "choose_gradient_kernel":
            monkeypatch.setattr(convolutions, name, lambda *_: self.kernel)
        rectified = {self.nodes[0].inputs[0]} if self.nonnegative else set()
        region = Region(target, rectified, list(self.arrays), list(self.expected), whole_batch=True)
        operations.add(region, self.nodes)
        return region

    def check(self, results):
        for (tensor, expected), result in zip(self.expected.items(), results, strict=True):
            np.testing.assert_allclose(
                result.astype(np.float64),
                np.reshape(expected, tensor.shape),
                rtol=2**-8 * (tensor.dtype == BFLOAT16),
                atol=self.tolerance * abs(expected).max(),
                err_msg=str(self.nodes),
            )


def exact_vjp(function, g, *primals):
    """The result, and then the gradient of each primal."""

    def both(g, *primals):
        y, pull = jax.vjp(function, *primals)
        return y, *pull(g)

    with jax.enable_x64():
        wide = (x.astype(np.float64) for x in (g, *primals))
        return jax.device_get(jax.jit(both, compiler_options=QUICK)(*wide))


def convolution(rng, dtype, size, stride):
    """Its window, tensors, arrays and gradients. Wide padding makes the transpose's negative."""
    shape, window = geometry(rng, size, stride)
    if rng.random() < 0.25:
        window = window._replace(padding=np.add(window.padding, rng.integers(0, 4, (2, 2))))
        window = window._replace(padding=tuple(map(tuple, window.padding.tolist())))
    features = int(rng.choice([*CHANNELS, 130]))
    x, g = Tensor(shape, dtype), Tensor((shape[0], *window.output(shape), features), dtype)
    arrays = {x: values(rng, x), g: values(rng, g)}
    kernel = values(rng, Tensor((*window.size, shape[3], features), dtype)).astype(FLOAT32)

    def convolve(x, kernel):
        return lax.conv_general_dilated(
            x, kernel, window.strides, window.padding, None, None, LAYOUT
        )

    return window, arrays, kernel, exact_vjp(convolve, arrays[g], arrays[x], kernel)[1:]


def convolution_cases(rng, stored, size=None, stride=None):
    """Its input's gradient, added to an earlier one or not, and its kernel's."""
    window, arrays, kernel, (of_x, of_kernel) = convolution(rng, stored, size, stride)
    x, g = arrays
    out = Tensor(x.shape, stored)
    back = Conv(x=g, out=out, kernel=kernel, window=window, dtype=stored, transposed=True)
    by_input = Case([back], {g: arrays[g]}, {out: of_x}, 3e-6)
    if rng.random() < 0.5:
        expected = {out: of_x + arrays[x].astype(np.float64)}
        by_input = Case([replace(back, residual=x)], arrays, expected, 3e-6)
    node = KernelGradient(x, g, Tensor(kernel.shape, FLOAT32), window, stored)
    return by_input, Case([node], arrays, {node.out: of_kernel}, 3e-6)


def batch_norm_case(rng, dtype):
    x = Tensor((*map(int, rng.integers(2, [5, 14, 14])), int(rng.choice(CHANNELS))), dtype)
    g, y, of_x = (Tensor(x.shape, dtype) for _ in range(3))
    mean, variance, scale, offset, *sums = (channel_vector(x) for _ in range(7))
    arrays = {tensor: values(rng, tensor) for tensor in (x, g, scale, offset)}
    arrays[x] += dtype.type(rng.choice([0, 5]))
    norm, epsilon, relu = (mean, variance, scale, offset), 1e-3, bool(rng.integers(2))
    nodes = [
        ByChannel("moments", (x,), (), (mean, variance)),
        ByChannel("normalise", (x,), norm, (y,), epsilon, relu),
        ByChannel("norm_sums", (x, g), norm, tuple(sums), epsilon, relu),
        ByChannel("norm_gradient", (x, g), (*norm, *sums), (of_x,), epsilon, relu),
    ]

    def normalise(x, scale, offset):
        y = (x - x.mean((0, 1, 2))) / jnp.sqrt(x.var((0, 1, 2)) + epsilon) * scale + offset
        return jax.nn.relu(y) if relu else y

    found = exact_vjp(normalise, *(arrays[tensor] for tensor in (g, x, scale, offset)))
    wide = arrays[x].astype(np.float64)
    expected = dict(zip((y, of_x, sums[1], sums[0]), found, strict=True))
    expected |= {mean: wide.mean((0, 1, 2)), variance: wide.var((0, 1, 2))}
    return Case(nodes, arrays, expected, 2e-5)


def bias_and_relu_case(rng, dtype):
    shape, _ = geometry(rng)
    y, g, of_x = (Tensor(shape, dtype) for _ in range(3))
    x, bias, of_bias = np.rint(values(rng, y)), np.zeros(shape[3]), channel_vector(g)
    arrays = {y: np.maximum(x, dtype.type(0)), g: values(rng, g)}
    nodes = [
        ByChannel("relu_gradient", (y, g), (), (of_x,)),
        ByChannel("channel_sums", (of_x,), (), (of_bias,)),
    ]
    _, *found = exact_vjp(lambda x, bias: jax.nn.relu(x + bias), arrays[g], x, bias)
    return Case(nodes, arrays, dict(zip((of_x, of_bias), found, strict=True)), 3e-6)


def response_norm_case(rng, dtype):
    """Large values, so that the neighbours matter. The answer is PyTorch's formula, by a matrix."""
    shape, _ = geometry(rng)
    x, g, of_x = (Tensor(shape, dtype) for _ in range(3))
    arrays = {x: values(rng, x) * dtype.type(128), g: values(rng, g)}
    near = abs(np.subtract.outer(*[np.arange(shape[3])] * 2)) <= 2
    _, found = exact_vjp(lambda x: x / (1 + 1e-4 / 5 * x**2 @ near) ** 0.75, arrays[g], arrays[x])
    node = ByChannel("response_norm_gradient", (x, g), (), (of_x,))
    return Case([node], arrays, {of_x: found}, 3e-6)


def pool_case(rng, dtype, kind, size=None, stride=None, nonnegative=False):
    """Whole numbers, so that many windows have a tie."""
    shape, window = geometry(rng, size, stride)
    x, of_x = Tensor(shape, dtype), Tensor(shape, dtype)
    y, g = (Tensor((shape[0], *window.output(shape), shape[3]), dtype) for _ in range(2))
    images = np.rint(values(rng, x, nonnegative).astype(FLOAT32) - 1 + nonnegative) + 0
    arrays = {x: images.astype(dtype), g: values(rng, g)}
    start, combine = (-np.inf, lax.max) if kind == "max" else (0.0, lax.add)
    sizes = (1, *window.size, 1), (1, *window.strides, 1), ((0, 0), *window.padding, (0, 0))
    found = exact_vjp(lambda x: lax.reduce_window(x, start, combine, *sizes), arrays[g], images)
    argmax = Tensor(y.shape, UINT8) if kind == "max" else None
    pool = Pool(x=x, out=y, kind=kind, window=window, argmax=argmax)
    nodes = [pool, replace(pool, x=g, out=of_x, transposed=True)]
    expected = dict(zip((y, of_x), found, strict=True))
    return Case(nodes, arrays, expected, 1e-6, nonnegative=nonnegative)
