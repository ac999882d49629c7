"""The compiled network: any batch, few compilations, and each precision against the plain form."""

from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest

import flax_inception as fi
from flax_inception.inference import compile as compiling
from flax_inception.inference.compile import compile_network
from flax_inception.inference.functions import Inference
from flax_inception.layers import AveragePool, Dense, Fork, GlobalAveragePool, MaxPool
from tests.models.variables import random_variables

SHAPE = (23, 19, 3)


class Everything(fi.Network):
    """One of each kind of layer that compiling treats in a way of its own."""

    def layers(self):
        norm = fi.BatchNorm()
        yield fi.Conv(64, 7, 2, norm=norm, name="stem")
        yield Fork(
            [AveragePool(3, 1, 1, count_padding=False), fi.Conv(16, norm=norm, name="pooled")],
            [fi.Conv(128, norm=norm, bias=True, name="reduce"), fi.Conv(192, 3, name="wide")],
            [MaxPool(3, 1, 1), fi.Conv(16, relu=False, name="signed")],
        )
        yield fi.Conv(32, 3, 2, norm=norm, name="halve")
        yield GlobalAveragePool()
        yield Dense(32, relu=True, name="hidden")


@pytest.fixture(autouse=True)
def on_every_device(monkeypatch):
    monkeypatch.setattr(compiling, "LEAST_WORK", 1)  # however small the network


@pytest.fixture(scope="module")
def network():
    module = Everything(10)
    variables = random_variables(module, SHAPE)
    images = np.random.default_rng(0).uniform(-1, 1, (37, *SHAPE)).astype(np.float32)
    with fi.plain():
        return module, variables, images, np.asarray(jax.jit(module.apply)(variables, images))


@pytest.mark.parametrize(
    ("precision", "least", "most"),
    [("float32", 0, 1e-5), ("bfloat16", 1e-4, 0.02), ("int8", 1e-4, 0.03)],
)
def test_each_precision_is_near_the_plain_network(network, precision, least, most):
    module, variables, images, expected = network
    logits = compile_network(module, variables, precision, calibration=images[8:])(images[:8])
    assert logits.dtype == np.float32
    assert least <= abs(logits - expected[:8]).max() / abs(expected).max() <= most


def test_any_batch_takes_few_programs(network, monkeypatch):
    module, variables, images, expected = network
    monkeypatch.setattr(compiling, "CPU_PIXELS", 2 * SHAPE[0] * SHAPE[1])
    traced, forward = [], Inference.forward
    monkeypatch.setattr(Inference, "forward", lambda *a: traced.append(a[-1].shape) or forward(*a))
    run = compile_network(module, variables)
    run(jax.device_put(images[:1]))
    for count in 1, 5, 7, 8, 9, 16, 37, 1:
        batch = images[:count] if count % 2 else jax.device_put(images[:count])
        np.testing.assert_allclose(run(batch), expected[:count], atol=1e-5 * abs(expected).max())
    assert [shape[0] for shape in traced] == [1, 2]
    assert run(images[:0]).shape == (0, 10)


def test_compiling_leaves_the_stored_variables_alone(network):
    module, variables, images, _ = network
    before = jax.tree.map(np.copy, variables)
    compile_network(module, variables, "int8", images[:2])(images[:1])
    jax.tree.map(np.testing.assert_array_equal, variables, before)


def test_batch_norm_is_folded_and_products_are_int8(network):
    module, variables, images, _ = network
    inference = Inference(module, "int8", "logits", "cpu")
    variables = variables | inference.ranges(variables, images[:2])
    plan = inference.plan(variables, images.shape)
    variables |= jax.eval_shape(lambda v: inference.prepare(plan, v), variables)
    text = jax.jit(partial(inference.forward, plan)).lower(variables, images).as_text()
    convolutions = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert len(convolutions) == 3
    assert all("xi8>" in line for line in convolutions)
    assert "rsqrt" not in text


def test_a_module_of_flax_layers_compiles_too():
    module = nn.Sequential([nn.Conv(4, (3, 3)), fi.Conv(8, 3), lambda x: x.mean((1, 2))])
    variables, images = random_variables(module, SHAPE), np.ones((3, *SHAPE), np.float32)
    expected = module.apply(variables, images)
    np.testing.assert_allclose(compile_network(module, variables)(images), expected, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "most"), [("float32", 1e-4), ("bfloat16", 0.02), ("int8", 0.03)]
)
def test_a_gpu_agrees_with_the_cpu(network, precision, most):
    module, variables, images, _ = network
    with jax.default_device(jax.devices("cpu")[0]):
        expected = np.asarray(jax.jit(module.apply)(variables, images))
    logits = compile_network(module, variables, precision, calibration=images)(images)
    assert abs(np.asarray(logits) - expected).max() <= most * abs(expected).max()


def test_it_can_be_a_part_of_a_larger_jitted_function(network):
    module, variables, images, expected = network
    run = compile_network(module, variables)
    for function in jax.jit(run), run:
        np.testing.assert_allclose(
            function(images[:1]), expected[:1], atol=1e-5 * abs(expected).max()
        )


@pytest.mark.parametrize(("precision", "most"), [("float32", 1e-4), ("bfloat16", 0.2)])
def test_it_has_a_gradient(network, precision, most):
    module, variables, images, _ = network
    run = compile_network(module, variables, precision)
    actual = jax.jit(jax.grad(lambda x: run(x).sum()))(images[:2])
    with fi.plain():
        expected = jax.jit(jax.grad(lambda x: module.apply(variables, x).sum()))(images[:2])
    assert np.linalg.norm(actual - expected) <= most * np.linalg.norm(expected)


def test_int8_refuses_a_gradient(network):
    module, variables, images, _ = network
    run = compile_network(module, variables, "int8", images[:1])
    with pytest.raises(fi.UserError, match="no gradient"):
        jax.grad(lambda x: run(x).sum())(images[:1])


def test_a_little_work_stays_on_one_device(network, monkeypatch):
    module, variables, images, expected = network
    monkeypatch.undo()
    run = compile_network(module, variables)
    assert len(run(images[:2]).devices()) == 1 < len(run(images[:32]).devices())
    np.testing.assert_allclose(run(images[:3]), expected[:3], atol=1e-5 * abs(expected).max())


def test_int8_refuses_a_module_that_it_could_not_change():
    module, images = nn.Dense(4), np.ones((1, *SHAPE), np.float32)
    with pytest.raises(fi.UserError, match="has none"):
        compile_network(module, module.init(jax.random.key(0), images), "int8", images)


def test_many_batches_may_wait_at_once(network, monkeypatch):
    module, variables, images, expected = network
    monkeypatch.setattr(compiling, "MOST_IMAGES", 1)
    run = compile_network(module, variables)
    for logits in [run(images) for _ in range(20)]:
        assert len(logits.devices()) == 1  # so the devices never had to meet
        np.testing.assert_allclose(logits, expected, atol=1e-5 * abs(expected).max())
