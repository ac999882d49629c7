"""A network in stages gives what the whole network gives."""

from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest

import flax_inception as fi
from flax_inception.inference import compile as compiling
from flax_inception.inference import stages
from flax_inception.inference.compile import compile_network
from flax_inception.inference.functions import Inference
from flax_inception.layers import GlobalAveragePool
from flax_inception.models import ARCHITECTURES
from tests.inference.test_compile import SHAPE, Everything
from tests.models.variables import random_variables


def shapes_of(module, shape):
    return jax.eval_shape(module.init, jax.random.key(0), jax.ShapeDtypeStruct(shape, "float32"))


def test_googlenets_batches_grow_as_its_activations_shrink():
    module, shape = fi.create("googlenet_torchvision"), (16, 224, 224, 3)
    plan = Inference(module, "float32", "logits", "cpu").plan(shapes_of(module, shape), shape)
    # The largest to come: 112 x 112 x 64, 28 x 28 x 480, 14 x 14 x 832, and 7 x 7 x 1024.
    expected = [(1, 224, 224, 3), (2, 28, 28, 192), (4, 14, 14, 480), (16, 7, 7, 832)]
    assert [stage.shape for stage in plan] == expected


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_has_the_same_weights_in_stages_as_whole(name):
    module = fi.create(name)
    shape = (256, module.image_size, module.image_size, module.channels)
    variables, network = shapes_of(module, shape), Inference(module, "float32", "logits", "cpu")
    plan = network.plan(variables, shape)
    with fi.plain():
        staged, whole = (
            jax.eval_shape(partial(network.prepare, each), variables)
            for each in (plan, [stages.Stage(shape)])
        )
    assert len(plan) > 1
    assert staged == whole


@pytest.mark.parametrize(
    ("precision", "output", "most"),
    [
        ("float32", "logits", 1e-5),
        ("float32", "embedding", 1e-5),
        ("bfloat16", "logits", 0.02),
        ("int8", "logits", 0.03),
    ],
)
def test_stages_give_each_image_its_own_result(precision, output, most, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "everything", Everything)
    monkeypatch.setattr(stages, "CACHED_VALUES", 2**16)
    module = Everything(10)
    variables = random_variables(module, SHAPE)
    rng = np.random.default_rng(0)
    images = (rng.uniform(-1, 1, (29, *SHAPE)) * rng.random((29, 1, 1, 1))).astype(np.float32)
    with fi.plain():
        expected = jax.jit(partial(fi.activations, module))(variables, images)[output]
    plans, run = [], stages.run
    monkeypatch.setattr(stages, "run", lambda *a: plans.append(a[1]) or run(*a))
    actual = compile_network(module, variables, precision, images[:8], output)(images)
    assert len(plans[0]) > 1
    np.testing.assert_allclose(actual, expected, rtol=0, atol=most * abs(expected).max())


def test_a_users_network_stays_whole(monkeypatch):
    class Unnamed(fi.Network):
        def layers(self):  # cut between them, both would find the weights of `Dense_0`
            yield lambda x, train: nn.Dense(3)(x)
            yield GlobalAveragePool()
            yield lambda x, train: nn.Dense(3)(x)

    monkeypatch.setattr(stages, "CACHED_VALUES", 100)
    module = Unnamed(5)
    variables, images = random_variables(module, SHAPE), np.ones((4, *SHAPE), np.float32)
    expected = module.apply(variables, images)
    np.testing.assert_allclose(compile_network(module, variables)(images), expected, atol=1e-5)


@pytest.mark.parametrize(("count", "share"), [(7, 4), (16, 8), (20, 4), (48, 8), (1001, 16)])
def test_a_larger_share_never_means_much_more_padding(count, share):
    network = Inference(fi.create("googlenet"), "float32", "logits", "cpu")
    assert compiling.Compiled(network, {})._share(count, 224 * 224, devices=2) == share
