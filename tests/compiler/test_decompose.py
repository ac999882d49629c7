"""Grouped and dilated convolutions run on kernels, with XLA's results and gradients."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import flax_inception as fi
from flax_inception.inference.compile import Compiled, int8_ranges
from tests.compiler.test_accelerate import IMAGES, close, convolve
from tests.compiler.test_gradients import (
    SPLIT,
    WHOLE,
    compare,
    gradient_of,
    mesh_of,
    quick_jit,
    score,
    training,
)
from tests.models.variables import random_variables


class Mobile(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        for conv in (
            nn.Conv(40, (3, 3), use_bias=False),
            nn.Conv(40, (3, 3), 2, feature_group_count=40, use_bias=False),
            nn.Conv(32, (1, 1), use_bias=False),
            nn.Conv(32, (3, 3), kernel_dilation=2, use_bias=False),
            nn.Conv(48, (3, 3), feature_group_count=2, use_bias=False),
        ):
            x = nn.relu(nn.BatchNorm(not train)(conv(x)))
        return nn.Dense(5)(x.mean((1, 2)))


@pytest.mark.parametrize("seed", range(12))
def test_random_groups_and_dilations(seed):
    rng = np.random.default_rng(seed)
    groups, depth, each = map(int, map(rng.choice, ([1, 2, 7, 19], [1, 3, 16], [1, 2, 5])))
    dilation = (1, 1) if groups > 1 and seed % 2 else (int(rng.integers(1, 4)), 2)
    x = rng.normal(size=(2, 11, 9, groups * depth)).astype("f4")
    kernel = rng.normal(size=(*rng.integers(1, 4, 2), depth, groups * each)).astype("f4")
    function = partial(
        lax.conv_general_dilated,
        window_strides=[int(rng.integers(1, 3)) if max(dilation) == 1 else 1] * 2,
        padding=rng.integers(0, 4, (2, 2)).tolist(),
        rhs_dilation=dilation,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
    )
    lowered = quick_jit(fi.accelerate(lambda x: function(x, kernel))).lower(x)
    assert "stablehlo.convolution" not in lowered.as_text()
    close(lowered.compile()(x), function(x, kernel))
    compare(gradient_of(lambda *both: jnp.square(function(*both))), x, kernel, kernels=True)


def test_a_faint_channel_keeps_its_digits_in_bfloat16():
    rng = np.random.default_rng(0)
    x = jnp.asarray(rng.normal(size=(2, 28, 28, 32)) * 10.0 ** rng.uniform(-4, 4, 32), "bfloat16")
    kernel = jnp.asarray(rng.normal(size=(3, 3, 1, 32)), "bfloat16")
    depthwise = partial(convolve, feature_group_count=32)
    exact = np.asarray(depthwise(x.astype("f4"), kernel.astype("f4")))
    error = np.asarray(fi.accelerate(depthwise)(x, kernel), "f4") - exact
    assert (error.std((0, 1, 2)) < 2**-8 * exact.std((0, 1, 2))).all()


def test_a_network_trains_on_each_devices_share():
    apply, params = training(Mobile())

    def gradient(wrap):
        loss = lambda params, x: lax.psum(score(wrap(apply)(params, x)[0]), "batch")  # noqa: E731
        mapped = jax.shard_map(loss, mesh=mesh_of(), in_specs=(WHOLE, SPLIT), out_specs=WHOLE)
        return jax.grad(mapped)

    compare(gradient, params, IMAGES, kernels=True)


@pytest.mark.parametrize(
    ("precision", "most"), [("float32", 1e-5), ("bfloat16", 0.02), ("int8", 0.03)]
)
def test_a_network_compiles_in_each_precision(precision, most):
    variables = random_variables(Mobile(), IMAGES.shape[1:])
    int8 = precision == "int8"
    ranges = int8_ranges(Mobile(), variables, IMAGES.shape[1:], IMAGES, None) if int8 else None
    logits = Compiled(Mobile(), variables, precision, ranges=ranges)(IMAGES)
    close(logits, Mobile().apply(variables, IMAGES), most)
