"""The layers under JAX's transformations, as a user's own code applies them."""

import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import flax_inception as fi
from flax_inception.layers import Dropout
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


def test_vmap_and_remat_of_the_tuned_gradient(gradient):
    each = jax.vmap(jax.grad(jax.checkpoint(loss)), in_axes=(None, 0))
    both = jax.jit(each)(VARIABLES["params"], np.stack([IMAGES[::-1] * 2, IMAGES]))
    assert_close(jax.tree.map(lambda pair: pair[1], both), gradient)


def test_forward_mode_and_hessians_work_in_the_plain_form():
    def along(t):
        return loss(VARIABLES["params"], IMAGES[:2] + t * IMAGES[2:4].astype(np.float64))

    with jax.enable_x64():
        value, slope, h = jax.jit(along), jax.jit(lambda t: jax.jvp(along, (t,), (1.0,))[1]), 1e-8
        np.testing.assert_allclose(slope(0.0), (value(h) - value(-h)) / (2 * h), rtol=1e-4)
        curvature = jax.jit(jax.hessian(along))(0.0)
        np.testing.assert_allclose(curvature, (slope(h) - slope(-h)) / (2 * h), rtol=1e-4)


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
