"""GoogLeNet against its paper's Table 1, and its options."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_inception as fi
from flax_inception.layers import AUX_LOGITS
from tests.models.variables import random_variables

TABLE_1 = {
    "conv1": (112, 112, 64),
    "maxpool1": (56, 56, 64),
    "norm1": (56, 56, 64),
    "conv2": (56, 56, 64),
    "conv3": (56, 56, 192),
    "norm2": (56, 56, 192),
    "maxpool2": (28, 28, 192),
    "inception3a": (28, 28, 256),
    "inception3b": (28, 28, 480),
    "maxpool3": (14, 14, 480),
    "inception4a": (14, 14, 512),
    "inception4b": (14, 14, 512),
    "inception4c": (14, 14, 512),
    "inception4d": (14, 14, 528),
    "inception4e": (14, 14, 832),
    "maxpool4": (7, 7, 832),
    "inception5a": (7, 7, 832),
    "inception5b": (7, 7, 1024),
    "avgpool": (1024,),
    "fc": (1000,),
}
GOOGLENETS = ["googlenet", "googlenet_bn", "googlenet_torchvision"]


def shapes_of(function, net, *size):
    images = jax.ShapeDtypeStruct((2, *size), jnp.float32)
    return jax.eval_shape(function, jax.eval_shape(net.init, jax.random.key(0), images), images)


@pytest.mark.parametrize("name", GOOGLENETS)
def test_every_stage_has_the_papers_shape(name):
    net = fi.create(name)
    named = shapes_of(lambda v, x: fi.activations(net, v, x), net, 224, 224, 3)
    table = {k: v for k, v in TABLE_1.items() if name == "googlenet" or not k.startswith("norm")}
    assert [stage for stage in named if stage in TABLE_1] == list(table)
    for stage, shape in table.items():
        chex.assert_shape(named[stage], (2, *shape))


@pytest.mark.parametrize("size", [(1, 1), (9, 40), (225, 97)])
def test_any_size_gives_one_array_and_two_auxiliary_logits_in_training(size):
    net = fi.GoogLeNet(num_classes=5, aux_heads=True)

    def both_modes(variables, images):
        rngs = {"dropout": jax.random.key(0)}
        trained = net.apply(variables, images, train=True, rngs=rngs)
        _, sown = net.apply(variables, images, train=True, rngs=rngs, mutable=AUX_LOGITS)
        return trained, sown[AUX_LOGITS], *net.apply(variables, images, mutable=AUX_LOGITS)

    trained, heads, inferred, unused = shapes_of(both_modes, net, *size, 3)
    chex.assert_shape([trained, inferred, *jax.tree.leaves(heads)], (2, 5))
    assert list(heads) == ["aux1", "aux2"]
    assert not unused


def test_jit_agrees_with_eager_execution_and_traces_once():
    net = fi.GoogLeNet(num_classes=5, width=0.01)  # eight channels everywhere: few eager kernels
    variables = random_variables(net, (20, 20, 3))
    first, second = np.random.default_rng(0).standard_normal((2, 2, 20, 20, 3), np.float32)
    chex.clear_trace_counter()
    jitted = jax.jit(chex.assert_max_traces(lambda v, x: net.apply(v, x), n=1))
    chex.assert_trees_all_close(jitted(variables, first), net.apply(variables, first), atol=1e-5)
    assert not np.allclose(jitted(variables, first), jitted(variables, second))


@pytest.mark.parametrize(
    ("side", "grids"), [(8, (8, 4, 2)), (16, (16, 8, 4)), (28, (14, 7, 4)), (64, (16, 8, 4))]
)
def test_small_images_keep_a_grid_for_each_stage(side, grids):
    cost = fi.count(fi.create("googlenet_bn", small_images=True), (side, side, 1))
    shapes = {stage.name: stage.shape for stage in cost.stages}
    assert shapes["conv1"] == (side, side, 64)
    assert tuple(shapes[f"inception{stage}a"][0] for stage in (3, 4, 5)) == grids


@pytest.mark.parametrize(("width", "features"), [(0.01, 32), (0.25, 256), (0.3, 304), (2, 2048)])
def test_width_scales_every_channel_count_to_a_multiple_of_eight(width, features):
    net = fi.create("googlenet_bn", width=width, aux_heads=True, num_classes=8)
    params = shapes_of(lambda v, x: v["params"], net, 32, 32, 3)
    assert {leaf.shape[-1] % 8 for leaf in jax.tree.leaves(params)} == {0}
    chex.assert_shape(params["fc"]["kernel"], (features, 8))


@pytest.mark.parametrize(
    ("block", "channels"),
    [
        (fi.InceptionBlock(64, (96, 128), (16, 32), 32), 256),
        (fi.NaiveInceptionBlock(64, 128, 32), 416),
        (fi.NaiveInceptionBlock(64, 128, 32, pool=32), 256),
    ],
)
def test_blocks_keep_the_grid_and_join_their_branches(block, channels):
    chex.assert_shape(shapes_of(block.apply, block, 28, 28, 192), (2, 28, 28, channels))
