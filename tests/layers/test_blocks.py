"""The public building blocks, on their own."""

import chex
import jax
import numpy as np
import pytest

import flax_inception as fi
from flax_inception.layers.blocks import (
    GridReduction,
    ScaledResidual,
    Stack,
    asymmetric,
    bottleneck,
    conv,
    halve,
    two_threes,
)
from tests.models.variables import random_variables


def images(*shape):
    return np.random.default_rng(0).standard_normal((2, *shape), np.float32)


@pytest.mark.parametrize(
    ("branch", "field"),
    [
        (bottleneck(2, 4, 5), (5, 5)),
        (two_threes(4, 4), (5, 5)),
        (asymmetric(7, 4, 4), (7, 7)),
        (asymmetric(3, 4, 4)[:1], (1, 3)),
        (asymmetric(3, 4, 4, rows_first=False)[:1], (3, 1)),
    ],
)
def test_a_branch_spreads_one_pixel_over_its_receptive_field(branch, field):
    stack = Stack(branch)
    variables = jax.tree.map(
        lambda leaf: np.full_like(leaf, leaf.ndim > 1), random_variables(stack, (11, 11, 3))
    )
    dot = np.zeros((1, 11, 11, 3), np.float32)
    dot[0, 5, 5] = 1
    lit = np.asarray(jax.jit(stack.apply)(variables, dot))[0, ..., 0] > 0.5
    rows, columns = (np.abs(np.arange(11) - 5) <= side // 2 for side in field)
    np.testing.assert_array_equal(lit, np.outer(rows, columns))


def test_a_grid_reduction_passes_on_its_inputs_maxima():
    block = GridReduction((halve(8), conv(4) + halve(16)), fi.BatchNorm())
    x = images(9, 7, 5)
    y = jax.jit(block.apply)(random_variables(block, x.shape[1:]), x)
    chex.assert_shape(y, (2, 4, 3, 8 + 16 + 5))
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))[:, ::2, ::2]
    np.testing.assert_array_equal(y[..., -5:], windows.max((-1, -2)))


@pytest.mark.parametrize("relu", [True, False])
def test_a_scaled_residual_adds_a_linear_projection_of_its_branches(relu):
    block = ScaledResidual((conv(4), conv(3)), scale=0.17, relu=relu)
    x = images(3, 3, 6)
    variables = random_variables(block, x.shape[1:])

    def linear(x, name):
        layer = variables["params"][name]
        return x @ layer["kernel"][0, 0] + layer["bias"]

    joined = np.concatenate([linear(x, "branch0"), linear(x, "branch1")], -1).clip(0)
    expected = x + 0.17 * linear(joined, "conv2d")
    y = jax.jit(block.apply)(variables, x)
    np.testing.assert_allclose(y, expected.clip(0) if relu else expected, atol=1e-5)
