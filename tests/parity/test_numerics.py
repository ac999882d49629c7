"""The places where two frameworks are known to differ quietly, each in isolation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_inception as fi
from flax_inception.inference.load import from_torch, to_torch
from flax_inception.layers import AdaptivePool, AveragePool, BatchNorm, Conv, MaxPool
from flax_inception.models import ARCHITECTURES
from tests.parity.references import functional, nn, random_reference, torch

SIZES = [(8, 8), (7, 7), (9, 12), (10, 5)]


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def in_torch(layer, images):
    return layer(torch.tensor(images).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).detach().numpy()


@pytest.mark.parametrize("size", SIZES)
def test_a_strided_7x7_is_padded_by_three_on_each_side(size):
    images, kernel = noise(2, *size, 3), noise(7, 7, 3, 8)
    actual = jax.jit(Conv(8, 7, 2, bias=False).apply)({"params": {"kernel": kernel}}, images)
    weight = torch.tensor(kernel).permute(3, 2, 0, 1)
    expected = in_torch(lambda x: functional.conv2d(x, weight, stride=2, padding=3).relu(), images)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (MaxPool(3, 2, "ceil"), nn.MaxPool2d(3, 2, ceil_mode=True)),
        (MaxPool(2, 2, "ceil"), nn.MaxPool2d(2, 2, ceil_mode=True)),
        (MaxPool(3, 2), nn.MaxPool2d(3, 2)),
        (AveragePool(3, 1, 1), nn.AvgPool2d(3, 1, 1)),
        (AveragePool(3, 1, 1, count_padding=False), nn.AvgPool2d(3, 1, 1, count_include_pad=False)),
        (AdaptivePool(6), nn.AdaptiveAvgPool2d(6)),
    ],
    ids=["ceil 3", "ceil 2", "floor", "padding counted", "padding not counted", "adaptive"],
)
def test_pools_treat_their_edges_as_pytorch_does(ours, theirs):
    for size in SIZES:
        images = noise(2, *size, 3) - 2  # mostly negative, so that padding with zeros would show
        np.testing.assert_allclose(
            jax.jit(ours.apply)({}, images), in_torch(theirs, images), atol=1e-6
        )


def batch_norm_step(images, momentum):
    """The output and the new running statistics of batch norm alone."""
    unit = Conv(images.shape[-1], norm=BatchNorm(momentum=momentum), relu=False)
    variables = jax.jit(unit.init)(jax.random.key(0), images)
    variables["params"]["conv"]["kernel"] = jnp.eye(images.shape[-1])[None, None]
    step = jax.jit(lambda variables, x: unit.apply(variables, x, True, mutable="batch_stats"))
    output, changed = step(variables, images)
    return output, changed["batch_stats"]["bn"]


def test_running_statistics_have_pytorchs_momentum_and_unbiased_variance():
    images, theirs = 3 * noise(2, 1, 2, 4) + 1, nn.BatchNorm2d(4, eps=1e-3)  # n / (n - 1) is 4/3
    output, running = batch_norm_step(images, BatchNorm().momentum)
    np.testing.assert_allclose(output, in_torch(theirs, images), atol=1e-5)
    np.testing.assert_allclose(running["mean"], theirs.running_mean, rtol=1e-5)
    np.testing.assert_allclose(running["var"], theirs.running_var, rtol=1e-5)


@pytest.mark.parametrize(("dtype", "mean"), [("bfloat16", 100), ("float32", 3000)])
def test_statistics_are_right_for_inputs_with_a_large_mean(dtype, mean):
    images = jnp.asarray(noise(8, 16, 16, 4) + mean, dtype)
    exact = np.asarray(images, np.float64).reshape(-1, 4)
    output, running = batch_norm_step(images, momentum=1.0)
    assert running["mean"].dtype == running["var"].dtype == jnp.float32
    np.testing.assert_allclose(running["mean"], exact.mean(0), rtol=1e-5)
    np.testing.assert_allclose(running["var"], exact.var(0, ddof=1), rtol=1e-3)
    expected = (exact - exact.mean(0)) / np.sqrt(exact.var(0) + 1e-3)
    np.testing.assert_allclose(np.asarray(output, np.float64).reshape(-1, 4), expected, atol=0.02)


def test_a_dense_layer_after_a_flatten_is_permuted_both_ways():
    reference = random_reference("lenet")
    model, channel, row, column = from_torch(reference), 11, 1, 3
    weights = reference.fc1.weight.data[:, channel * 25 + row * 5 + column]
    np.testing.assert_array_equal(
        model.variables["params"]["fc1"]["kernel"][row, column, channel], weights
    )
    assert torch.equal(to_torch(model).fc1.weight, reference.fc1.weight)


@pytest.mark.parametrize(
    "name", ["alexnet", "googlenet_torchvision", "inception_v3", "inception_v4"]
)
def test_a_small_input_is_refused_with_the_size_that_pytorch_needs_too(name):
    smallest = ARCHITECTURES[name].module().smallest_input
    with pytest.raises(fi.UserError, match=f"at least {smallest}x{smallest}"):
        fi.create(name).apply({}, np.zeros((1, smallest - 1, 300, 3), np.float32))
    reference = random_reference(name)
    reference(torch.zeros(1, 3, smallest, smallest))
    with pytest.raises(RuntimeError):
        reference(torch.zeros(1, 3, smallest - 1, smallest))
