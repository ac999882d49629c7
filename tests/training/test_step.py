"""The train step, against arithmetic and against itself on other devices."""

from functools import partial

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import flax_inception as fi
from flax_inception import plain
from flax_inception.errors import UserError
from flax_inception.layers import batch_axis
from flax_inception.layers.normalisation import training_batch_norm
from flax_inception.training.batch_stats import recompute_batch_stats
from flax_inception.training.data_parallel import fetch, norm_groups
from flax_inception.training.optimisers import optimiser, schedule
from flax_inception.training.recipes import RECIPES, Recipe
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


def evaluated(parallel, state, batches):
    images = [images for images, _ in batches]
    return fetch(recompute_batch_stats(parallel, parallel.replicate(state), images).variables)


def assert_same(one, other, **tolerance):
    """States of two runs differ in their functions, so only the arrays are compared."""
    chex.assert_trees_all_close(jax.tree.leaves(one), jax.tree.leaves(other), **tolerance)


@pytest.mark.parametrize(
    ("module", "accumulate"), [(Toy(aux_heads=True), 1), (Toy(), 2), (FlaxLayers(), 1)]
)
def test_one_device_and_four_give_the_same_losses_and_weights(float64, module, accumulate):
    settings = float64 | {"averaging": 0.9, "clip": 1.0, "accumulate": accumulate}
    one, four = (trained(*started(module, n, **settings), random_batches(5)) for n in (1, 4))
    assert jax.tree.leaves(one[0].params)[0].dtype == np.float64
    assert_same(one, four, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("groups", [None, [[0, 1], [2, 3]]])
@pytest.mark.parametrize("mean", [0.0, 1e4])
def test_batch_norms_moments_and_their_gradient_survive_a_large_mean(mean, groups):
    random = np.random.default_rng(0)
    x = np.float32(mean + random.normal(size=(4, 6, 3)) + random.normal(size=(4, 1, 3)))

    def variance(x):
        with fi.across_devices("devices", groups):
            ones = np.ones(3, np.float32)
            _, *moments = training_batch_norm(x, ones, ones, 0.0, batch_axis.current())
        return moments[1].sum(), moments

    gradient, (means, variances) = jax.pmap(jax.grad(variance, has_aux=True), "devices")(x)
    for group in groups or [[0, 1, 2, 3]]:
        rows = np.float64(x[group]).reshape(-1, 3)
        np.testing.assert_allclose(np.asarray(means)[group[0]], rows.mean(0), rtol=2e-7, atol=1e-6)
        np.testing.assert_allclose(np.asarray(variances)[group[0]], rows.var(0), rtol=2e-3)
        expected = 2 * (rows - rows.mean(0)) / 6  # of the sum over the group's devices
        np.testing.assert_allclose(np.asarray(gradient)[group].reshape(-1, 3), expected, atol=1e-3)


def test_jit_a_mesh_pmap_and_shard_map_take_the_same_step(float64):
    _, state = started(Toy(aux_heads=True), 1, **float64, accumulate=2, averaging=0.9)
    ((images, labels),) = random_batches(1)
    batch = np.float64(GREY.normalise(images)), labels
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "batch")
    expected = jax.jit(fi.train_step)(state, batch)
    sharded = jax.device_put(batch, jax.NamedSharding(mesh, jax.P("batch")))
    assert_same(jax.jit(fi.train_step)(state, sharded), expected, atol=1e-11)
    step = partial(fi.train_step, axis_name="batch")
    mapped = jax.shard_map(step, mesh=mesh, in_specs=(jax.P(), jax.P("batch")), out_specs=jax.P())
    assert_same(jax.jit(mapped)(state, batch), expected, atol=1e-11)
    shares = [x.reshape(4, 2, *x.shape[1:]) for x in batch]
    got = jax.pmap(step, "batch", in_axes=(None, 0), out_axes=None)(state, shares)
    assert_same(got, expected, atol=1e-11)


def test_only_trainable_paths_learn_and_the_optimiser_sees_their_real_tree():
    module, ((images, labels),) = Toy(), random_batches(1)
    variables = jax.tree.map(jnp.asarray, started(module, 1)[1].variables)
    state = fi.TrainState.create(
        module, variables, optax.adamw(0.1), trainable=lambda path: path[0] != "conv1"
    )
    state, _ = jax.jit(fi.train_step, donate_argnums=0)(state, (GREY.normalise(images), labels))
    assert state.opt_state[0].mu["conv2"]["conv"]["kernel"].shape == (1, 1, 8, 16)
    assert state.opt_state[0].mu.keys() == {"conv2", "fc"}
    for name, same in jax.tree.map(np.array_equal, state.params, variables["params"]).items():
        assert set(jax.tree.leaves(same)) == {name == "conv1"}


def test_a_users_module_may_regroup_its_batch_and_name_an_axis_of_its_own():
    class Synchronised(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            x = x.reshape(4, -1, *x.shape[1:]).reshape(x.shape) if train else x
            return nn.BatchNorm(not train, axis_name="devices")(nn.Conv(10, (1, 1))(x)).mean((1, 2))

    state, _ = trained(*started(Synchronised(), 2), random_batches(1))
    assert state.step == 1


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_step_on_each_platform_matches_the_plain_network_on_a_cpu(platform):
    if jax.default_backend() != platform:
        pytest.skip(f"trains on a {jax.default_backend()}")
    (parallel, start), ((images, labels),) = started(Toy(aux_heads=True), 1), random_batches(1)
    actual, _ = trained(parallel, start, [(images, labels)])
    with plain(), jax.default_device(jax.devices("cpu")[0]):
        expected, _ = jax.jit(fi.train_step)(start, (GREY.normalise(images), labels))
    chex.assert_trees_all_close(actual.variables, fetch(expected.variables), atol=1e-5)


def test_sgd_weight_decay_and_averaging_follow_the_arithmetic(float64):
    settings = {"warmup": 0.0, "staircase": (1.0, 1), "weight_decay": 0.1, "averaging": 0.15}
    parallel, state = started(Linear(), 2, **float64, **settings)
    first = state.params["fc"]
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

    state, got = trained(parallel, state, random_batches(3))
    np.testing.assert_allclose(got, losses, rtol=1e-7)  # Optax's rates are float32
    last = state.params["fc"]
    chex.assert_trees_all_close(last, {"kernel": kernel, "bias": bias}, atol=1e-8)
    ema = evaluated(parallel, state, [])["params"]["fc"]
    np.testing.assert_allclose(ema["kernel"], average, atol=1e-8)


def test_accumulation_gives_the_whole_batchs_update(float64):
    whole, parts = (
        trained(*started(Linear(), 2, **float64, accumulate=n), random_batches(3)) for n in (1, 4)
    )
    assert_same(whole, parts, rtol=1e-10, atol=1e-13)


def test_a_step_compiles_once_and_reuses_the_states_memory():
    traces = []

    class Counted(Toy):
        def layers(self):
            traces.append(self.is_initializing())
            return super().layers()

    parallel, start = started(Counted(), 2, optimiser="adamw")
    state = parallel.replicate(start)
    for batch in random_batches(3):
        given = state
        state, *_ = parallel.train_step(given, parallel.shard(batch))
        assert given.params["fc"]["kernel"].is_deleted()
    assert traces == [True, False] and start.step == 0


def test_groups_take_their_own_statistics_and_keep_one_running_average():
    images, labels = random_batches(1)[0]
    images[:4] //= 4
    parallel, start = started(FlaxLayers(), 4, norm_group=2)
    state, _ = parallel.train_step(parallel.replicate(start), parallel.shard((images, labels)))[:2]
    x = GREY.normalise(images)
    expected = [0.01 * x.mean(), 0.99 + 0.01 * (x[:4].var() + x[4:].var()) / 2]
    assert abs(expected[1] - (0.99 + 0.01 * x.var())) > 1e-3
    for running, value in zip(jax.tree.leaves(state.model_state), expected, strict=True):
        copies = [shard.data for shard in running.addressable_shards]
        np.testing.assert_allclose(copies, [[value]] * 4, rtol=1e-5)
    with pytest.raises(UserError, match="4 devices cannot form groups of 3"):
        norm_groups(3, 4)


def test_flax_dropout_draws_another_mask_on_each_device():
    images, labels = random_batches(1, size=1)[0]
    copies = [(images.repeat(4, 0), labels.repeat(4))]
    parallel, start = started(FlaxLayers(dropout=0.8), 4, batch_size=4, weight_decay=0.0)
    state, _ = trained(parallel, start, copies)
    moved = state.params["Dense_0"]["kernel"] != start.params["Dense_0"]["kernel"]
    assert moved.mean() > 0.4  # one mask would keep 0.2 of the pixels, and four keep 0.59


@pytest.mark.parametrize("accumulate", [1, 2])
def test_evaluated_statistics_are_the_datas_whatever_the_momentum(accumulate):
    batches = [(images // 2, labels) for images, labels in random_batches(4, size=16)]
    parallel, start = started(FlaxLayers(), 2, batch_size=16, accumulate=accumulate)
    statistics = evaluated(parallel, start, batches)["batch_stats"]["bn"]
    x = GREY.normalise(np.concatenate([images for images, _ in batches]))
    np.testing.assert_allclose(statistics["mean"], [x.mean()], rtol=1e-3)
    np.testing.assert_allclose(statistics["var"], [x.var()], rtol=3e-3)


def test_evaluated_statistics_belong_to_the_averaged_weights():
    parallel, start = started(Toy(), 2, averaging=0.5)
    state = start.replace(ema=jax.tree.map(lambda x: 3 * x, start.ema))
    batches = random_batches(1)
    variables = evaluated(parallel, state, batches)
    kernel = variables["params"]["conv1"]["conv"]["kernel"]
    layout = ("NHWC", "HWIO", "NHWC")
    x = GREY.normalise(batches[0][0])
    y = np.asarray(jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout))
    np.testing.assert_array_equal(kernel, 3 * start.params["conv1"]["conv"]["kernel"])
    expected = {"mean": y.mean((0, 1, 2)), "var": y.var((0, 1, 2), ddof=1)}
    got = variables["batch_stats"]["conv1"]["bn"]
    chex.assert_trees_all_close(got, expected, rtol=1e-4, atol=1e-5)


def test_mixed_precision_keeps_float32_weights_and_follows_float32():
    (_, exact), (state, mixed) = (
        trained(*started(Toy(), 2, precision=precision), random_batches(3))
        for precision in ("float32", "bfloat16")
    )
    assert {leaf.dtype for leaf in jax.tree.leaves(state.variables)} == {np.dtype("float32")}
    assert not np.array_equal(exact, mixed)
    np.testing.assert_allclose(mixed, exact, rtol=0.03)


def test_a_bfloat16_loss_does_not_stop_the_ema():
    class Narrow(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(10, dtype=x.dtype, name="fc")(x.reshape(len(x), -1))

    def loss_fn(logits, labels, _):
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    ((images, labels),) = random_batches(1)
    images = jnp.bfloat16(GREY.normalise(images))
    variables = Narrow().init(jax.random.key(0), images)
    state = fi.TrainState.create(
        Narrow(), variables, optax.sgd(0.1), loss_fn=loss_fn, ema_decay=0.999
    ).replace(step=jnp.int32(10**5))
    stepped, metrics = jax.jit(fi.train_step)(state, (images, labels))
    assert metrics["loss"].dtype == metrics["accuracy"].dtype == np.float32
    by_hand = state.apply_gradients(optax.tree.ones_like(state.params), jnp.bfloat16(1))
    for each in stepped, by_hand:  # the bias starts at zero
        np.testing.assert_allclose(each.ema["fc"]["bias"], each.params["fc"]["bias"] / 1000, 1e-4)


@pytest.mark.parametrize("shape", [(3, 1), (1,), (3, 3)])
def test_labels_that_would_broadcast_are_refused(shape):
    with pytest.raises(UserError, match=r"class indices of shape \(3,\)"):
        fi.classification_loss(jnp.eye(3), np.zeros(shape, np.int32))


def test_logits_that_init_sowed_are_no_part_of_the_loss():
    class Sowing(Linear):
        def __call__(self, x):
            logits = super().__call__(x)
            self.sow("aux_logits", "again", logits)
            return logits

    ((images, labels),) = random_batches(1)
    images = GREY.normalise(images)
    variables = Sowing().init(jax.random.key(0), images[:1])
    state = fi.TrainState.create(Sowing(), variables, optax.sgd(0.1))
    logits = Sowing().apply(variables, images)
    main = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    loss = jax.jit(fi.train_step)(state, (images, labels))[1]["loss"]
    np.testing.assert_allclose(loss, 1.3 * main, rtol=1e-6)


def test_auxiliary_heads_count_three_tenths():
    unsure, sure = jnp.zeros((1, 4)), jnp.log(jnp.array([[0.5, 0.25, 0.125, 0.125]]))
    heads = {"aux1": (sure,), "aux2": (unsure,)}
    loss = fi.classification_loss(unsure, jnp.array([0]), heads)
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
    update = optimiser(recipe, 1000)
    weights = {"a": jnp.array([[10.0]]), "b": jnp.array([10.0])}
    gradient = {"a": jnp.array([[3.0]]), "b": jnp.array([4.0])}
    change, _ = update.update(gradient, update.init(weights), weights)
    clipped = np.array([1.2 + 4e-5 * 10, 1.6])
    expected = -0.045 * clipped / np.sqrt(0.9 + 0.1 * clipped**2 + 1.0)
    np.testing.assert_allclose(np.concatenate(jax.tree.leaves(change), None), expected, rtol=1e-6)


@pytest.mark.parametrize("name", ["lars", "lamb"])
def test_layer_wise_optimisers_scale_each_kernel_by_its_own_norm(name):
    random = np.random.default_rng(0)
    shapes = {"small": (2, 3), "large": (4, 5), "bias": (3,)}
    weights, gradient = (
        {key: np.float32(random.normal(size=shape)) for key, shape in shapes.items()} for _ in "wg"
    )
    update = optimiser(Recipe(optimiser=name, learning_rate=0.5, warmup=0, weight_decay=0.1), 1000)
    change, _ = update.update(gradient, update.init(weights), weights)
    for key, w in weights.items():
        g = gradient[key]
        direction = g / (abs(g) + 1e-6) if name == "lamb" else g  # Adam's first step
        direction = direction + 0.1 * w * (key != "bias")
        trust = np.linalg.norm(w) / np.linalg.norm(direction)
        if name == "lars":
            trust = 1 if key == "bias" else 0.001 * trust
        np.testing.assert_allclose(change[key], -0.5 * trust * direction, rtol=1e-4)


def test_the_large_batch_rate_rises_for_five_epochs_then_falls_as_a_square():
    recipe = RECIPES["large_batch"]
    assert recipe.total_steps(1_281_167) == 7116  # as in its source
    rates = np.asarray(schedule(recipe, 1_281_167)(jnp.arange(7117)))
    assert rates.argmax() == 5 * 1_281_167 // 16_384 == 390
    np.testing.assert_allclose(rates[[390, 3753, 7116]], [25, 25 / 4, 0], rtol=1e-5)
