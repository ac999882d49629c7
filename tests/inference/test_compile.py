"""The compiled network: any batch, few compilations, and each precision against plain Flax."""

import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest

import flax_inception as fi
from flax_inception.compiler import ahead, lowering, platforms, sharing
from flax_inception.compiler.cpu import batching
from flax_inception.compiler.cpu.target import current
from flax_inception.compiler.quantise import Range
from flax_inception.inference import compile as compiling
from flax_inception.inference.compile import Compiled, int8_ranges
from flax_inception.layers import (
    AveragePool,
    Dense,
    Fork,
    GlobalAveragePool,
    LocalResponseNorm,
    MaxPool,
)
from tests.models.variables import random_variables

SHAPE = (23, 19, 3)


class Everything(fi.Network):
    """One of each kind of layer that compiling treats in a way of its own."""

    def layers(self):
        norm = fi.BatchNorm()
        yield fi.Conv(64, 7, 2, norm=norm, name="stem")
        yield LocalResponseNorm()
        yield Fork(
            [AveragePool(3, 1, 1, count_padding=False), fi.Conv(16, norm=norm, name="pooled")],
            [fi.Conv(128, norm=norm, bias=True, name="reduce"), fi.Conv(192, 3, name="wide")],
            [MaxPool(3, 1, 1), fi.Conv(16, relu=False, name="signed")],
        )
        yield fi.Conv(32, 3, 2, norm=norm, name="halve")
        yield GlobalAveragePool()
        yield Dense(32, relu=True, name="hidden")


def compile_network(module, variables, precision="float32", calibration=None):
    pixels = Range(-1, 1)
    ranges = (
        int8_ranges(module, variables, SHAPE, calibration, pixels) if precision == "int8" else None
    )
    return Compiled(module, variables, precision, ranges=ranges)


@pytest.fixture(params=["kernels", "avx2", "xla"])
def backend(request, monkeypatch):
    if request.param == "xla":
        monkeypatch.setattr(lowering, "backend", lambda platform: None)
    if request.param == "avx2":
        monkeypatch.setenv("FLAX_INCEPTION_ISA", "avx2")
    return request.param


@pytest.fixture(scope="module")
def network():
    module = Everything(10)
    variables = random_variables(module, SHAPE)
    images = np.random.default_rng(0).uniform(-1, 1, (37, *SHAPE)).astype(np.float32)
    with fi.plain():
        return module, variables, images, np.asarray(jax.jit(module.apply)(variables, images))


@pytest.mark.parametrize(
    ("precision", "least", "most"),
    [("float32", 0, 1e-5), ("bfloat16", 1e-5, 0.02), ("int8", 1e-4, 0.03)],
)
def test_each_precision_is_near_the_plain_network(network, backend, precision, least, most):
    module, variables, images, expected = network
    logits = compile_network(module, variables, precision, calibration=images[8:])(images[:8])
    assert logits.dtype == np.float32
    if precision == "bfloat16" and backend != "xla" and not current().has_bfloat16:
        least = 0  # it multiplies in float32
    assert least <= abs(logits - expected[:8]).max() / abs(expected).max() <= most


class MixedPrecision(nn.Module):
    """Each branch goes back to bfloat16 only where it is read, which is in the other order."""

    @nn.compact
    def __call__(self, images, train=False):
        def unit(x, features):
            x = nn.Conv(features, (3, 3), dtype=images.dtype)(x)
            return nn.relu(nn.BatchNorm(use_running_average=True)(x))

        x = unit(images, 16)
        a, b = unit(x, 16), unit(x, 32)
        return nn.Dense(3)((unit(b, 16) + unit(a, 16)).mean((1, 2)))


def test_int8_gives_each_range_to_its_own_layer(network):
    module, images = MixedPrecision(), network[2]
    variables = random_variables(module, SHAPE)
    expected = module.apply(variables, images)
    for calibration in images, None:
        logits = compile_network(module, variables, "int8", calibration)(images)
        assert abs(logits - expected).max() < 0.03 * abs(expected).max()


def test_a_constant_batch_inside_a_jit(network):
    module, variables, images, expected = network
    run = compile_network(module, variables)
    for logits in jax.jit(lambda: run(images[:2]))(), run(images[:2]):
        np.testing.assert_allclose(logits, expected[:2], atol=1e-5 * abs(expected).max())


def test_any_batch_takes_few_programs(network, monkeypatch):
    module, variables, images, expected = network
    monkeypatch.setattr(batching, "EXACT_SIZES", 4)
    monkeypatch.setattr(batching, "MAX_IMAGES", 4)
    monkeypatch.setattr(batching, "cores", lambda: 2)
    traced, trace = [], ahead.trace
    monkeypatch.setattr(ahead, "trace", lambda *a: traced.append(a[-1].shape[0]) or trace(*a))
    run = compile_network(module, variables)
    for count in range(1, 38):
        batch = images[:count] if count % 2 else jax.device_put(images[:count])
        np.testing.assert_allclose(run(batch), expected[:count], atol=1e-5 * abs(expected).max())
    assert traced == [1, 2, 3, 4, 8] and run(images[:0]).shape == (0, 10)


def test_accelerators_each_take_a_share_of_a_padded_batch(network, monkeypatch):
    module, variables, images, expected = network
    monkeypatch.setattr(platforms, "MAX_IMAGES", 2)
    monkeypatch.setattr(platforms, "tuning", lambda platform: None)
    monkeypatch.setattr(lowering, "backend", lambda platform: None)
    run = compile_network(module, variables)
    assert len(run(images[:8]).devices()) == 4
    for count in 1, 3, 13:
        np.testing.assert_allclose(
            run(images[:count]), expected[:count], atol=1e-5 * abs(expected).max()
        )


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_an_answer_does_not_depend_on_the_rest_of_the_batch(network, precision):
    module, variables, images, _ = network
    run = compile_network(module, variables, precision)
    beside_black = np.concatenate([-np.ones_like(images[:15]), images[:1]])
    np.testing.assert_array_equal(run(images[:1]), run(beside_black)[15:])


def test_programs_are_few_and_share_one_copy_of_the_weights(network, monkeypatch):
    module, variables, images, _ = network
    variables = jax.tree.map(lambda x: x * np.float32(1.01), variables)  # that no other test has
    monkeypatch.setattr(compiling, "MAX_PROGRAMS", 2)
    run, before = compile_network(module, variables), set(sharing._packed)
    run(images[:1])
    packed = set(sharing._packed) - before
    for count in 2, 3, 4:
        run(images[:count])
    assert packed and set(sharing._packed) - before == packed
    assert run._program.cache_info().currsize == 2
    del run
    gc.collect()
    assert not set(sharing._packed) - before


def test_several_threads_may_call_at_once(network):
    module, variables, images, expected = network
    run, counts = compile_network(module, variables), [1, 16, 5] * 40
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda count: run(images[count : 2 * count]), counts))
    for count, logits in zip(counts, results, strict=True):
        np.testing.assert_allclose(
            logits, expected[count : 2 * count], atol=1e-5 * abs(expected).max()
        )


def test_compiling_leaves_the_stored_variables_alone(network):
    module, variables, images, _ = network
    before = jax.tree.map(np.copy, variables)
    compile_network(module, variables, "int8", images[:2])(images[:1])
    jax.tree.map(np.testing.assert_array_equal, variables, before)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerator_gets_int8_products_and_no_batch_norm(network, platform):
    module, variables, images, _ = network
    ranges = int8_ranges(module, variables, SHAPE, images[:2], None)
    traced = ahead.trace(partial(compiling.forward, module, "int8", "logits"), variables, images)
    prepared = ahead.prepare(traced, platform, ranges)
    program = jax.jit(prepared.apply).trace(prepared.arrays, images)
    text = program.lower(lowering_platforms=(platform,)).as_text()
    _stem, *others = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert len(others) == 5 and all("xi8>" in line for line in others)
    assert text.count("stablehlo.rsqrt") == 1 and "custom_call" not in text  # the response norm's


def test_int8_takes_its_ranges_from_batch_norm_or_asks(network):
    module, variables, images, expected = network
    logits = compile_network(module, variables, "int8")(images)
    assert 1e-4 < abs(logits - expected).max() / abs(expected).max() <= 0.05
    lenet = fi.create("lenet")
    with pytest.raises(fi.UserError, match="--calibration"):
        compile_network(lenet, random_variables(lenet, SHAPE), "int8")


def test_int8_hides_no_nan(network):
    module, variables, images, _ = network
    spoilt = images[:2].copy()
    spoilt[1, 3, 3, 0] = np.nan
    logits = jax.jit(compile_network(module, variables, "int8"))(spoilt)
    assert np.isfinite(logits[0]).all() and np.isnan(logits[1]).all()
    variables = jax.tree.map(np.copy, variables)
    variables["params"]["wide"]["kernel"][0, 0, 0, 0] = np.nan
    with pytest.raises(fi.UserError, match="not finite"):
        compile_network(module, variables, "int8")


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


def test_int8_refuses_a_module_that_it_could_not_change():
    module, images = nn.Dense(4), np.ones((1, *SHAPE), np.float32)
    with pytest.raises(fi.UserError, match="has none"):
        compile_network(module, module.init(jax.random.key(0), images), "int8", images)
