"""The train step, against arithmetic and against itself on other devices."""

import re

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flax_inception.errors import UserError
from flax_inception.models import ARCHITECTURES
from flax_inception.ops import plain
from flax_inception.training.optimisers import optimiser, schedule
from flax_inception.training.packing import Packing, from_stored, to_stored
from flax_inception.training.recipes import RECIPES, Recipe
from flax_inception.training.replicas import statistics_groups
from flax_inception.training.statistics import settled_variables
from flax_inception.training.step import AXIS, classification_loss
from tests.training.toys import GREY, Toy, random_batches, started, trained


class FlaxLayers(nn.Module):
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, name="bn")(x)
        x = nn.Dropout(self.dropout, deterministic=not train)(x)
        return nn.Dense(10)(x.reshape(len(x), -1))


class Linear(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(10, name="fc")(x.reshape(len(x), -1))


@pytest.mark.parametrize(
    ("module", "accumulate"), [(Toy(aux_heads=True), 1), (Toy(), 2), (FlaxLayers(), 1)]
)
def test_one_device_and_four_give_the_same_losses_and_weights(float64, module, accumulate):
    settings = float64 | {"averaging": 0.9, "clip": 1.0, "accumulate": accumulate}
    one, four = (trained(*started(module, n, **settings), random_batches(5)) for n in (1, 4))
    assert one[0].weights.learned["kernels"][0].dtype == np.float64
    chex.assert_trees_all_close(one, four, rtol=1e-9, atol=1e-11)


class FlaxConvolution(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Conv(10, (3, 3))(x).mean((1, 2))


def in_a_loop(replicas):
    return re.search(r"while/body/.*conv_general_dilated", replicas._program.as_text())


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_users_convolution_stays_out_of_loops_on_a_cpu(float64, accumulate):
    replicas, start = started(FlaxConvolution(), 2, **float64, accumulate=accumulate)
    once, _ = trained(replicas, start, random_batches(1))
    assert replicas.capacity == 1 and not in_a_loop(replicas)
    looped, _ = started(FlaxConvolution(), 2, **float64, accumulate=accumulate)
    looped.learner.unrolled = False
    chex.assert_trees_all_close(once, trained(looped, start, random_batches(1))[0], rtol=1e-12)
    assert in_a_loop(looped)


def test_a_users_network_of_our_layers_makes_several_steps_a_call():
    class Mine(Toy):
        pass

    replicas, _ = started(Mine(aux_heads=True), 2)
    assert [replicas.pace(seconds) for seconds in (0.01, 0.2, 1.3, 60)] == [16, 8, 3, 1]


def test_a_users_module_may_regroup_its_batch_and_name_an_axis_of_its_own():
    class Synchronised(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            x = x.reshape(4, -1, *x.shape[1:]).reshape(x.shape) if train else x
            return nn.BatchNorm(not train, axis_name="devices")(nn.Conv(10, (1, 1))(x)).mean((1, 2))

    state, _ = trained(*started(Synchronised(), 2), random_batches(1))
    assert state.step == 1


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_step_on_each_platform_matches_the_plain_forms_on_a_cpu(platform):
    if jax.default_backend() != platform:
        pytest.skip(f"trains on a {jax.default_backend()}")
    (replicas, start), batches = started(Toy(aux_heads=True), 1), random_batches(1)
    step = jax.pmap(replicas.learner.step, AXIS, devices=jax.devices("cpu")[:1])
    with jax.default_matmul_precision("highest"):
        actual, _ = trained(replicas, start, batches)
    with plain():
        expected, _ = step(*jax.tree.map(lambda x: np.array(x)[None], (start, *batches[0])))
    expected = jax.tree.map(lambda x: np.array(x)[0], expected)
    chex.assert_trees_all_close(actual.weights, expected.weights, atol=1e-5)


def test_sgd_weight_decay_and_averaging_follow_the_arithmetic(float64):
    settings = {"warmup": 0.0, "staircase": (1.0, 1), "weight_decay": 0.1, "averaging": 0.15}
    replicas, state = started(Linear(), 2, **float64, **settings)
    first = replicas.learner.unpack(state.weights)["params"]["fc"]
    kernel, bias = first["kernel"], first["bias"]
    kernel_speed, bias_speed, average, losses = 0, 0, kernel, []
    for (images, labels), decay in zip(random_batches(3), (0.1, 0.15, 0.15), strict=True):
        x = np.float64(GREY.normalise(images)).reshape(8, -1)
        exponentials = np.exp(x @ kernel + bias)
        probabilities = exponentials / exponentials.sum(1, keepdims=True)
        targets = 0.9 * np.eye(10)[labels] + 0.01
        losses.append(-(targets * np.log(probabilities)).sum() / 8)
        error = (probabilities - targets) / 8
        kernel_speed = 0.9 * kernel_speed + x.T @ error + 0.1 * kernel
        bias_speed = 0.9 * bias_speed + error.sum(0)
        kernel, bias = kernel - 0.05 * kernel_speed, bias - 0.05 * bias_speed
        average = decay * average + (1 - decay) * kernel

    state, got = trained(replicas, state, random_batches(3))
    np.testing.assert_allclose(got, losses, rtol=1e-7)  # Optax's rates are float32
    last = replicas.learner.unpack(state.weights)["params"]["fc"]
    chex.assert_trees_all_close(last, {"kernel": kernel, "bias": bias}, atol=1e-8)
    evaluated = settled_variables(replicas, state, [])["params"]["fc"]
    np.testing.assert_allclose(evaluated["kernel"], average, atol=1e-8)


def test_accumulation_gives_the_whole_batchs_update(float64):
    whole, parts = (
        trained(*started(Linear(), 2, **float64, accumulate=n), random_batches(3)) for n in (1, 4)
    )
    chex.assert_trees_all_close(whole, parts, rtol=1e-10, atol=1e-13)


def test_calls_of_any_length_give_the_same_bits_from_one_compilation(monkeypatch):
    traces = []

    class Counted(Toy):
        def layers(self):
            traces.append(self.is_initializing())
            return super().layers()

    monkeypatch.setitem(ARCHITECTURES, "counted", Counted)  # a user's is traced once more
    replicas, start = started(Counted(), 2, optimiser="adamw")
    batches = random_batches(7)
    whole, _ = trained(replicas, start, batches)
    state = replicas.replicate(start)
    for piece in (batches[:1], batches[1:5], batches[5:]):
        given = state
        state, _ = replicas.train(given, replicas.stage(piece))
        assert given.weights.learned["kernels"][0].is_deleted()
    chex.assert_trees_all_equal(replicas.fetch(state), whole)
    assert traces == [True, False]


def test_groups_take_their_own_statistics_and_keep_one_running_average():
    images, labels = random_batches(1)[0]
    images[:4] //= 4
    replicas, start = started(FlaxLayers(), 4, norm_group=2)
    state, _ = replicas.train(replicas.replicate(start), replicas.stage([(images, labels)]))
    x = GREY.normalise(images)
    expected = [0.01 * x.mean(), 0.99 + 0.01 * (x[:4].var() + x[4:].var()) / 2]
    assert abs(expected[1] - (0.99 + 0.01 * x.var())) > 1e-3
    np.testing.assert_allclose(state.weights.statistics["vectors"][0], [expected] * 4, rtol=1e-5)
    with pytest.raises(UserError, match="4 devices cannot form groups of 3"):
        statistics_groups(3, 4)


def test_flax_dropout_draws_another_mask_on_each_device():
    images, labels = random_batches(1, size=1)[0]
    copies = [(images.repeat(4, 0), labels.repeat(4))]
    replicas, start = started(FlaxLayers(dropout=0.8), 4, batch_size=4, weight_decay=0.0)
    state, _ = trained(replicas, start, copies)
    moved = state.weights.learned["kernels"][0] != start.weights.learned["kernels"][0]
    assert moved.mean() > 0.4  # one mask would keep 0.2 of the pixels, and four keep 0.59


@pytest.mark.parametrize("accumulate", [1, 2])
def test_evaluated_statistics_are_the_datas_whatever_the_momentum(accumulate):
    batches = [(images // 2, labels) for images, labels in random_batches(4, size=16)]
    replicas, start = started(FlaxLayers(), 2, batch_size=16, accumulate=accumulate)
    statistics = settled_variables(replicas, start, batches)["batch_stats"]["bn"]
    x = GREY.normalise(np.concatenate([images for images, _ in batches]))
    np.testing.assert_allclose(statistics["mean"], [x.mean()], rtol=1e-3)
    np.testing.assert_allclose(statistics["var"], [x.var()], rtol=3e-3)


def test_evaluated_statistics_belong_to_the_averaged_weights():
    replicas, start = started(Toy(), 2, averaging=0.5)
    state = start._replace(average=jax.tree.map(lambda x: 3 * x, start.average))
    batches = random_batches(1)
    variables = settled_variables(replicas, state, batches)
    kernel = variables["params"]["conv1"]["conv"]["kernel"]
    layout = ("NHWC", "HWIO", "NHWC")
    x = GREY.normalise(batches[0][0])
    y = np.asarray(jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout))
    np.testing.assert_array_equal(
        kernel, 3 * replicas.learner.unpack(start.weights)["params"]["conv1"]["conv"]["kernel"]
    )
    expected = {"mean": y.mean((0, 1, 2)), "var": y.var((0, 1, 2), ddof=1)}
    got = variables["batch_stats"]["conv1"]["bn"]
    chex.assert_trees_all_close(got, expected, rtol=1e-4, atol=1e-5)


def test_mixed_precision_keeps_float32_weights_and_follows_float32():
    (_, exact), (state, mixed) = (
        trained(*started(Toy(), 2, precision=precision), random_batches(3))
        for precision in ("float32", "bfloat16")
    )
    assert {leaf.dtype for leaf in jax.tree.leaves(state.weights)} == {np.dtype("float32")}
    assert not np.array_equal(exact, mixed)
    np.testing.assert_allclose(mixed, exact, rtol=0.03)


def test_auxiliary_heads_count_three_tenths():
    unsure, sure = jnp.zeros((1, 4)), jnp.log(jnp.array([[0.5, 0.25, 0.125, 0.125]]))
    heads = {"aux1": (sure,), "aux2": (unsure,)}
    loss = classification_loss(unsure, heads, jnp.array([0]), RECIPES["googlenet"])
    assert loss == pytest.approx(np.log(4) + 0.3 * np.log(2) + 0.3 * np.log(4))


@pytest.mark.parametrize(
    ("name", "rate", "factor", "epochs"),
    [("googlenet", 0.01, 0.96, 8), ("inception_v3", 0.045, 0.94, 2)],
)
def test_the_papers_rates_fall_in_stairs(name, rate, factor, epochs):
    rates = schedule(RECIPES[name], examples=100 * RECIPES[name].batch_size)
    stair = 100 * epochs
    got = [rates(step) for step in (0, stair - 1, stair, 3 * stair)]
    np.testing.assert_allclose(got, [rate, rate, rate * factor, rate * factor**3], rtol=1e-6)


def test_the_default_rate_warms_up_then_falls_to_zero():
    rates = np.asarray(schedule(Recipe(steps=200), 1)(jnp.arange(201)))
    assert rates[0] > 0 and rates.argmax() == 10
    np.testing.assert_allclose(rates[[10, 105, 200]], [1e-3, 5e-4, 0], atol=1e-9)


def test_v3s_optimiser_clips_then_takes_tensorflows_rmsprop_step():
    recipe = RECIPES["inception_v3"]
    update = optimiser(recipe, schedule(recipe, 1000))
    weights = {"kernels": jnp.array([10.0]), "vectors": jnp.array([10.0])}
    gradient = {"kernels": jnp.array([3.0]), "vectors": jnp.array([4.0])}
    change, _ = update.update(gradient, update.init(weights), weights)
    clipped = np.array([1.2 + 4e-5 * 10, 1.6])
    expected = -0.045 * clipped / np.sqrt(0.9 + 0.1 * clipped**2 + 1.0)
    np.testing.assert_allclose(np.concatenate(jax.tree.leaves(change)), expected, rtol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_packing_round_trips(seed, monkeypatch):
    random = np.random.default_rng(seed)
    tree = {
        f"layer.{n}": {"w": np.float32(random.random(random.integers(1, 4, random.integers(5))))}
        for n in random.permutation(12)
    }
    whole = Packing(tree, np.dtype("float32")).pack(tree)
    assert len(jax.tree.leaves(whole)) <= 2
    monkeypatch.setattr("flax_inception.training.packing.LARGE", 4)
    packing = Packing(tree, np.dtype("float32"))
    pieces = packing.pack(tree)
    assert len(jax.tree.leaves(pieces)) > 2
    chex.assert_trees_all_equal(to_stored(pieces), {kind: x for kind, [x] in whole.items()})
    chex.assert_trees_all_equal(from_stored(to_stored(whole), pieces), pieces)
    chex.assert_trees_all_equal(packing.unpack(packing.pack(tree)), tree)
    chex.assert_trees_all_equal(jax.jit(packing.pack)(tree), packing.pack(tree))
