"""The layers under JAX's transformations, as a user's own code applies them."""

import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import flax_inception as fi
from flax_inception import layers
from flax_inception.layers import Dropout
from tests.compiler.cases import QUICK
from tests.models.variables import random_variables

SHAPE = (9, 7, 64)
BLOCK = fi.InceptionBlock(8, (96, 128), (4, 8), 8, fi.BatchNorm())
VARIABLES = random_variables(BLOCK, SHAPE)
IMAGES = np.random.default_rng(0).standard_normal((8, *SHAPE), np.float32)


def loss(params, images):
    y = BLOCK.apply({**VARIABLES, "params": params}, images, train=True)
    return jnp.square(y - 1).mean()


def assert_close(actual, expected):
    chex.assert_trees_all_close(*jax.device_get((actual, expected)), rtol=1e-3, atol=1e-6)


@pytest.fixture(scope="module")
def gradient():
    return jax.jit(jax.grad(loss))(VARIABLES["params"], IMAGES)


@pytest.mark.parametrize("check_vma", [True, False])
def test_shares_under_shard_map_act_as_one_batch(gradient, check_vma):
    def mean_loss(params, images):
        with fi.across_devices("batch"):
            return jax.lax.pmean(loss(params, images), "batch")

    whole, split = PartitionSpec(), PartitionSpec("batch")
    mesh = Mesh(np.array(jax.devices("cpu")), ("batch",))
    mapped = jax.shard_map(
        mean_loss, mesh=mesh, in_specs=(whole, split), out_specs=whole, check_vma=check_vma
    )
    assert_close(jax.jit(jax.grad(mapped))(VARIABLES["params"], IMAGES), gradient)


def test_vmap_and_remat_of_the_gradient(gradient):
    each = jax.vmap(jax.grad(jax.checkpoint(loss)), in_axes=(None, 0))
    both = jax.jit(each)(VARIABLES["params"], np.stack([IMAGES[::-1] * 2, IMAGES]))
    assert_close(jax.tree.map(lambda pair: pair[1], both), gradient)


def test_forward_mode_and_hessians_match_finite_differences():
    def along(t):
        return loss(VARIABLES["params"], IMAGES[:2] + t * IMAGES[2:4].astype(np.float64))

    with jax.enable_x64():
        value, slope, h = jax.jit(along), jax.jit(lambda t: jax.jvp(along, (t,), (1.0,))[1]), 1e-8
        np.testing.assert_allclose(slope(0.0), (value(h) - value(-h)) / (2 * h), rtol=1e-4)
        curvature = jax.jit(jax.hessian(along))(0.0)
        np.testing.assert_allclose(curvature, (slope(h) - slope(-h)) / (2 * h), rtol=1e-4)


class Side(layers.Auxiliary):
    def layers(self):
        return [layers.AdaptivePool(2), layers.Dense(4, relu=True), Dropout(0.5), layers.Dense(3)]


class EveryLayer(layers.Network):
    def layers(self):
        yield from (fi.Conv(6, 3, 2), layers.LocalResponseNorm(), layers.MaxPool(3, 2, "ceil"))
        yield from (fi.InceptionBlock(2, (2, 3), (2, 2), 2, fi.BatchNorm()), Side())
        yield from (layers.AveragePool(3, 1, 1, False), layers.GlobalAveragePool(), Dropout(0.25))


def in_training(variables, images):
    options = {"rngs": {"dropout": jax.random.key(0)}, "mutable": True}
    logits, state = EveryLayer(3).apply(variables, images, train=True, **options)
    heads = logits, *jax.tree.leaves(state[layers.AUX_LOGITS])
    return sum(jnp.square(head - 1).mean() for head in heads)


def test_every_layer_in_training_has_a_slope_and_a_curvature():
    variables, images = (
        random_variables(EveryLayer(3), (20, 20, 3)),
        np.resize(IMAGES, (8, 20, 20, 3)),
    )

    @jax.checkpoint
    def along(t):
        return in_training(variables, images[:4] + t * images[4:].astype(np.float64))

    def derivatives(t):
        return *jax.jvp(along, (t,), (1.0,)), jax.hessian(along)(t)

    with jax.enable_x64():
        points = np.array([-1e-7, 0, 1e-7])
        value, slope, curvature = jax.device_get(
            jax.jit(jax.vmap(derivatives), compiler_options=QUICK)(points)
        )
    np.testing.assert_allclose(slope[1], (value[2] - value[0]) / 2e-7, rtol=1e-4)
    np.testing.assert_allclose(curvature[1], (slope[2] - slope[0]) / 2e-7, rtol=1e-4)


def test_every_layer_in_training_on_automatic_and_explicit_meshes():
    variables, images = (
        random_variables(EveryLayer(3), (20, 20, 3)),
        np.resize(IMAGES, (8, 20, 20, 3)),
    )
    step = jax.jit(jax.value_and_grad(in_training), compiler_options=QUICK)
    expected = step(variables, images)
    for kind in AxisType.Auto, AxisType.Explicit:
        with jax.set_mesh(mesh := jax.make_mesh((2,), ("batch",), (kind,))):
            shared = jax.device_put(images, NamedSharding(mesh, PartitionSpec("batch")))
            copies = jax.device_put(variables, NamedSharding(mesh, PartitionSpec()))
            assert_close(step(copies, shared), expected)


def test_dropout_does_not_depend_on_the_devices():
    def drop(x):
        return Dropout(0.25).apply({}, x, train=True, rngs={"dropout": jax.random.key(0)})

    ones = np.ones((8, 500), np.float32)
    with fi.across_devices("batch"):
        shared = np.asarray(jax.pmap(drop, "batch", backend="cpu")(ones.reshape(4, 2, -1)))
    np.testing.assert_array_equal(shared.reshape(8, -1), drop(ones))
    assert set(np.unique(shared)) == {0, np.float32(4 / 3)}
    assert abs((shared == 0).mean() - 0.25) < 0.03


def test_mutable_true_gains_no_collection():
    _, collections = jax.eval_shape(lambda v: BLOCK.apply(v, IMAGES, mutable=True), VARIABLES)
    assert collections.keys() == VARIABLES.keys()


def test_wrong_channels_are_named():
    with pytest.raises(fi.UserError, match="weights for 64 channels, but its input has 3"):
        BLOCK.apply(VARIABLES, IMAGES[..., :3])


def test_importing_and_help_load_no_heavy_library():
    code = (
        "import sys, flax_inception.cli;"
        "print(*{'jax', 'flax', 'torch', 'grain', 'matplotlib'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
