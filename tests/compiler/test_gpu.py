"""The operations that `accelerate` gives a GPU, against the plain network on a CPU.

Each test also runs on a CPU with its kernels off, which is given the same operations.
"""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import flax_inception as fi
from flax_inception.compiler import lowering, xla_training
from flax_inception.compiler.graph import BFLOAT16, FLOAT32, ByChannel, Tensor, channel_vector
from flax_inception.compiler.rewrites import REWRITES, without
from flax_inception.layers import AveragePool, Fork, GlobalAveragePool, MaxPool
from tests.models.variables import random_variables


class Block(fi.Network):
    """Something for each rewrite."""

    def layers(self):
        conv = partial(fi.Conv, norm=fi.BatchNorm())
        yield conv(16, 3, 2)
        yield Fork([conv(8)], [fi.Conv(8), conv(8, 3)], [AveragePool(3, 1, 1), conv(8)])
        yield MaxPool(3, 2)
        yield GlobalAveragePool()


NET, LABELS = Block(5), np.arange(8) % 5
IMAGES = np.random.default_rng(0).normal(size=(8, 19, 16, 3)).astype(np.float32)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def platform(request, monkeypatch):
    if jax.default_backend() != request.param:
        pytest.skip(f"runs on a {jax.default_backend()}")
    monkeypatch.setattr(lowering, "backend", lambda platform: None)
    return request.param


def variables():
    return random_variables(NET, IMAGES.shape[1:])


def infer(images):
    with jax.default_matmul_precision("highest"):
        return fi.accelerate(NET.apply)(variables(), images)


def train(images):
    """With SGD at a rate of 1, the parameters' change is their gradient."""
    before = fi.TrainState.create(NET, variables(), optax.sgd(1.0))
    after, metrics = fi.train_step(before, (images, LABELS))
    return jax.tree.map(jnp.subtract, before.params, after.params), after.model_state, metrics


@cache
def on_a_cpu(function, dtype="float32"):
    with fi.plain(), jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(function)(IMAGES.astype(dtype)))


def errors(got, expected):
    """Of each array, relative to its norm."""
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True)
    return np.array(
        [np.linalg.norm(np.float32(x) - y) / (np.linalg.norm(y) + 1e-6) for x, y in pairs]
    )


@pytest.mark.parametrize(("dtype", "most"), [("float32", 1e-5), ("bfloat16", 0.02)])
def test_inference(platform, dtype, most):
    logits = jax.jit(infer)(IMAGES.astype(dtype))
    assert logits.device.platform == platform
    assert errors(logits, on_a_cpu(infer)).max() <= most


@pytest.mark.parametrize("off", [(), *((name,) for name in REWRITES)], ids="".join)
def test_a_train_steps_gradients_with_any_rewrite_off(platform, off):
    with without(*off):
        lowered = jax.jit(train).lower(IMAGES)
    text = lowered.as_text()
    assert ("select_and_scatter" in text) == ("pool_argmax" in off)
    assert errors(lowered.compile()(IMAGES), on_a_cpu(train)).max() <= 1e-4


def test_a_bfloat16_step_is_about_as_near_to_float32_as_the_plain_one(platform):
    ours = errors(jax.jit(train)(IMAGES.astype("bfloat16")), on_a_cpu(train))
    assert ours.mean() <= 2 * errors(on_a_cpu(train, "bfloat16"), on_a_cpu(train)).mean()


@pytest.mark.parametrize(("dtype", "most"), [(FLOAT32, 1e-5), (BFLOAT16, 2**-9)])
@pytest.mark.parametrize(("mean", "outlier"), [(0, 0), (200, 0), (0, 1e3)])
def test_moments_survive_a_large_mean_and_an_odd_first_image(platform, dtype, most, mean, outlier):
    x = mean + np.random.default_rng(0).normal(size=(32, 5, 5, 4))
    x[0] += outlier
    x, tensor = x.astype(dtype), Tensor(x.shape, dtype)
    node = ByChannel("moments", (tensor,), (), (channel_vector(tensor), channel_vector(tensor)))
    got = jax.jit(partial(xla_training.by_channel, node))(x)
    exact = x.astype(np.float64).reshape(-1, 4)
    np.testing.assert_allclose(got[0].ravel(), exact.mean(0), rtol=most, atol=1e-6)
    np.testing.assert_allclose(got[1].ravel(), exact.var(0), rtol=most)


def test_each_switch_changes_the_program_and_an_unknown_one_is_refused():
    step, programs = jax.jit(train), set()
    for off in [(), *((name,) for name in REWRITES)]:
        with without(*off):
            programs.add(step.lower(IMAGES).as_text())
    assert len(programs) == 1 + len(REWRITES)
    with pytest.raises(fi.UserError, match="Choose from pool_argmax"):
        without("argmax")
