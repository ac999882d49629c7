"""What every architecture promises."""

import json
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import flax_inception as fi
from flax_inception.layers import AUX_LOGITS
from flax_inception.models import ARCHITECTURES, describe
from tests.models.variables import random_variables

# Parameters, parameters with auxiliary heads, MACs. All but Inception-ResNet-v1's and
# googlenet_bn's are those of the papers' tables or of the PyTorch references.
COUNTS = {
    "lenet": (61_706, None, 416_520),
    "alexnet": (61_100_840, None, 714_188_480),
    "vgg16": (138_357_544, None, 15_470_264_320),
    "googlenet": (6_998_552, 13_378_280, 1_582_671_872),
    # A scale and an offset for each of 7,280 biases, and for 256 more in the auxiliary heads.
    "googlenet_bn": (6_998_552 + 7_280, 13_378_280 + 7_280 + 256, 1_582_671_872),
    "googlenet_torchvision": (6_624_904, 13_004_888, 1_498_376_192),
    "inception_v2": (11_295_240, None, 2_032_600_064),
    "inception_v3": (23_834_568, 27_161_264, 5_713_216_096),
    "inception_v4": (42_679_816, 46_039_280, 12_253_974_624),
    "inception_resnet_v1": (22_756_328, 26_099_408, 6_206_361_696),
    "inception_resnet_v2": (55_843_464, 59_211_120, 13_155_794_016),
}
# The grid and channels before the global pool, or the width of the last hidden dense layer.
FEATURES = {
    "lenet": (84,),
    "alexnet": (4096,),
    "vgg16": (4096,),
    "googlenet": (7, 7, 1024),
    "googlenet_bn": (7, 7, 1024),
    "googlenet_torchvision": (7, 7, 1024),
    "inception_v2": (7, 7, 1024),
    "inception_v3": (8, 8, 2048),
    "inception_v4": (8, 8, 1536),
    "inception_resnet_v1": (8, 8, 1792),
    "inception_resnet_v2": (8, 8, 1536),
}
# Their Hessians take too long even to trace. Another test runs their gradients.
DEEPEST = ("inception_v4", "inception_resnet_v1", "inception_resnet_v2")
# Each program runs once on three tiny images, so only its compilation takes time.
QUICK_COMPILE = {"xla_backend_optimization_level": 0}
if jax.__version_info__ <= (0, 10, 2):  # later versions have dropped the quicker emitters
    QUICK_COMPILE["xla_cpu_use_fusion_emitters"] = False

pytestmark = pytest.mark.parametrize("name", ARCHITECTURES)


def with_heads(name, **options):
    return fi.create(name, aux_heads=COUNTS[name][1] is not None, **options)


def square(net, side):
    return side, side, net.channels


def test_counts(name):
    params, with_aux, macs = COUNTS[name]
    net = fi.create(name)
    cost = fi.count(net, square(net, net.image_size))
    assert (cost.params, cost.macs, cost.flops) == (params, macs, 2 * macs)
    if with_aux:
        cost = fi.count(with_heads(name), square(net, net.image_size))
        assert (cost.params, cost.macs) == (with_aux, macs)  # inference drops the heads
    for rows in (cost.layers, cost.stages):
        assert sum(row.params for row in rows) == cost.params
        assert sum(row.macs for row in rows) == cost.macs


def test_shapes_of_the_named_activations_in_bfloat16(name):
    net = fi.create(name, num_classes=7)
    images = jax.ShapeDtypeStruct((2, *square(net, net.image_size)), jnp.bfloat16)
    variables = jax.eval_shape(net.init, jax.random.key(0), images)
    named = jax.eval_shape(lambda v, x: fi.activations(net, v, x), variables, images)

    chex.assert_type(jax.tree.leaves(variables), jnp.float32)
    chex.assert_shape(named["embedding"], (2, FEATURES[name][-1]))
    chex.assert_shape(named.get("feature_map", named["embedding"]), (2, *FEATURES[name]))
    for last in (named.pop(net.classifier), named.pop("logits")):
        chex.assert_shape(last, (2, 7))
        chex.assert_type(last, jnp.float32)
    chex.assert_type(list(named.values()), jnp.bfloat16)


def test_both_modes_run_and_every_parameter_gets_a_gradient(name):
    net = with_heads(name, num_classes=7)
    shape = square(net, max(net.smallest_input, 16))
    variables = random_variables(net, shape)
    images = np.random.default_rng(1).standard_normal((3, *shape), np.float32)

    def loss(params, variables, images):
        logits, state = net.apply(
            {**variables, "params": params},
            images,
            train=True,
            rngs={"dropout": jax.random.key(0)},
            mutable=["batch_stats", AUX_LOGITS],
        )
        heads = jnp.stack([logits, *jax.tree.leaves(state.get(AUX_LOGITS))])
        labels = jnp.broadcast_to(jnp.arange(3), heads.shape[:2])
        return optax.losses.softmax_cross_entropy_with_integer_labels(heads, labels).sum(), heads

    @partial(jax.jit, compiler_options=QUICK_COMPILE)
    def run(variables, images):
        gradients, heads = jax.grad(loss, has_aux=True)(variables["params"], variables, images)
        return gradients, heads, net.apply(variables, images.astype(jnp.bfloat16))

    gradients, heads, logits = jax.device_get(run(variables, images))

    aux_heads = 0 if COUNTS[name][1] is None else 2 if name.startswith("googlenet") else 1
    chex.assert_shape([heads, logits], [(1 + aux_heads, 3, 7), (3, 7)])
    assert np.isfinite(logits).all() and np.ptp(logits, axis=0).any()
    for path, gradient in jax.tree.leaves_with_path(gradients):
        # Batch norm subtracts the bias before it, whose true gradient is therefore zero.
        cancelled = [key.key for key in path[-2:]] == ["conv", "bias"] and name == "inception_v2"
        assert np.isfinite(gradient).all() and (gradient.any() or cancelled), path


def test_training_traces_under_every_transformation_on_an_explicit_mesh(name):
    """A Hessian is `vmap` of `jvp` of `grad`. Compiling one would take minutes, so the values, and
    automatic meshes, are checked on a small network of the same layers, in `tests/layers`."""
    net = with_heads(name, num_classes=7)
    shape = square(net, max(net.smallest_input, 16))
    images = jax.ShapeDtypeStruct((4, *shape), jnp.float32)
    variables = jax.eval_shape(net.init, jax.random.key(0), images)

    @jax.checkpoint
    def loss(gain, variables, images):
        options = {"rngs": {"dropout": jax.random.key(0)}, "mutable": ["batch_stats", AUX_LOGITS]}
        outputs = net.apply(variables, gain * images, train=True, **options)
        return sum(jnp.square(each).sum() for each in jax.tree.leaves(outputs))

    with jax.set_mesh(mesh := jax.make_mesh((2,), ("batch",), (AxisType.Explicit,))):
        images = images.update(sharding=NamedSharding(mesh, PartitionSpec("batch")))
        derivative = jax.jacfwd if name in DEEPEST else jax.hessian
        chex.assert_shape(jax.eval_shape(derivative(loss), 1.0, variables, images), ())


def test_smallest_input(name, monkeypatch):
    net = with_heads(name)
    side = net.smallest_input
    params, with_aux, _ = COUNTS[name]
    assert fi.count(net, (side, side + 13, net.channels)).params == (with_aux or params)

    def init(height):
        images = jax.ShapeDtypeStruct((1, height, side + 13, net.channels), jnp.float32)
        jax.eval_shape(net.init, jax.random.key(0), images)

    with pytest.raises(fi.UserError, match=f"at least {side}x{side} pixels"):
        init(side - 1)
    # The limit is no larger than it must be: without the check, some layer does run out of pixels.
    monkeypatch.setattr(type(net), "check_input", lambda self, shape: None)
    with pytest.raises(fi.UserError, match="too small"):
        init(side - 1)


def test_name_and_options_rebuild_the_module(name):
    net = with_heads(name, num_classes=np.int64(3), dropout=np.float32(0.25))
    stored_name, options = json.loads(json.dumps(describe(net)))
    assert stored_name == name
    assert fi.create(stored_name, **options) == net != fi.create(name)
