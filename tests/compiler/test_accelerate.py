"""`accelerate` gives its function's results, under every transformation."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import flax_inception as fi
from tests.models.variables import random_variables

IMAGES = np.random.default_rng(0).normal(size=(4, 17, 14, 3)).astype(np.float32)


class ResNet(nn.Module):
    """Stock layers only."""

    dtype: jnp.dtype = jnp.float32

    @nn.compact
    def __call__(self, x, train=False):
        conv, norm = (
            partial(nn.Conv, dtype=self.dtype),
            partial(nn.BatchNorm, not train, dtype=self.dtype),
        )
        x = nn.max_pool(nn.relu(norm()(conv(16, (5, 5), 2)(x))), (3, 3), (2, 2), "SAME")
        for features in 16, 24:
            y = norm()(conv(features, (3, 3))(nn.relu(norm()(conv(features, (3, 3))(x)))))
            x = nn.relu(y + (x if features == x.shape[3] else conv(features, (1, 1))(x)))
        x = nn.avg_pool(x, (3, 3), padding="SAME", count_include_pad=False)
        return nn.Dense(5, dtype=self.dtype)(x.mean((1, 2)))


@pytest.fixture(scope="module")
def net():
    variables = random_variables(ResNet(), IMAGES.shape[1:])
    return ResNet().apply, variables, jax.jit(ResNet().apply)(variables, IMAGES)


def close(actual, expected, tolerance=1e-5):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * abs(b).max(initial=0))


def calls(lowered):
    return lowered.as_text().count("custom_call @flax_inception_")


def test_a_network_of_stock_layers_is_one_call(net):
    apply, variables, expected = net
    for function, arguments in (apply, (variables, IMAGES)), (partial(apply, variables), (IMAGES,)):
        lowered = jax.jit(fi.accelerate(function)).lower(*arguments)
        assert calls(lowered) == 1 and "stablehlo.convolution" not in lowered.as_text()
        close(lowered.compile()(*arguments), expected)


def test_it_needs_no_jit_and_takes_static_arguments(net):
    apply, variables, expected = net
    fast = fi.accelerate(apply)
    close(fast(variables, IMAGES, train=False), expected)
    options = {"train": True, "mutable": ["batch_stats"]}
    close(
        fast(variables, IMAGES, **options),
        jax.jit(partial(apply, **options))(variables, IMAGES),
        1e-4,
    )


def test_new_weights_give_new_answers(net):
    apply, variables, _ = net
    variables = jax.tree.map(np.copy, variables)
    for _ in range(2):
        close(
            jax.jit(fi.accelerate(partial(apply, variables)))(IMAGES),
            jax.jit(apply)(variables, IMAGES),
        )
        variables["params"]["Conv_1"]["kernel"][1, 1] *= -2


def test_bfloat16_is_no_further_from_float32_than_xlas(net):
    _, variables, expected = net
    apply = ResNet(jnp.bfloat16).apply
    ours, theirs = (jax.jit(f)(variables, IMAGES) for f in (fi.accelerate(apply), apply))
    assert ours.dtype == theirs.dtype
    assert np.linalg.norm(ours - expected) <= np.linalg.norm(theirs - expected)


def test_an_nnx_network():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Conv(3, 20, (3, 3), rngs=rngs),
        nnx.BatchNorm(20, use_running_average=True, rngs=rngs),
        nnx.relu,
    )
    structure, state = nnx.split(model)
    lowered = jax.jit(fi.accelerate(lambda state, x: nnx.merge(structure, state)(x))).lower(
        state, IMAGES
    )
    assert calls(lowered) == 1
    close(lowered.compile()(state, IMAGES), model(IMAGES))


def test_an_nnx_network_that_trains_keeps_its_updates():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def means(wrap):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Conv(3, 20, (3, 3), rngs=rngs), nnx.BatchNorm(20, rngs=rngs))
        wrap(lambda model, x: model(x))(model, IMAGES)
        return model.layers[1].mean[...]

    close(means(fi.accelerate), means(nnx.jit))
    close(means(lambda f: nnx.jit(fi.accelerate(f))), means(nnx.jit))


def test_bfloat16_keeps_its_digits_when_channels_differ_in_size():
    rng = np.random.default_rng(0)
    sizes = np.exp(2 * rng.normal(size=64))
    x = jnp.asarray(rng.normal(size=(1, 28, 28, 64)) * sizes, jnp.bfloat16)
    kernel = jnp.asarray(rng.normal(size=(3, 3, 64, 64)) / sizes[:, None], jnp.bfloat16)
    exact = convolve(x.astype(np.float32), kernel.astype(np.float32))
    ours = fi.accelerate(lambda x: convolve(x, kernel))(x)
    assert np.linalg.norm(ours - exact) < 2**-8 * np.linalg.norm(exact)


def test_a_transpose_and_a_result_that_is_not_mapped():
    def both(wrap):
        linear = wrap(lambda x, kernel: convolve(x, kernel))
        kernel = jnp.asarray(SQUARE[:, :, :3])
        back = jax.linear_transpose(lambda x: linear(x, kernel), IMAGES)(linear(IMAGES, kernel))
        pair = wrap(lambda x, kernel: (convolve(x, kernel), 2 * kernel))
        return back, jax.vmap(pair, (0, None), (0, None))(IMAGES[:, None], kernel)

    close(both(fi.accelerate), both(jax.jit))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(lambda v, x: (f(v, x) ** 2).sum(), (0, 1)),
        lambda f: lambda v, x: jax.jvp(partial(f, v), [x], [x[::-1]]),
        lambda f: lambda v, x: jax.grad(lambda x: jax.checkpoint(f)(v, x).sum())(x),
        lambda f: lambda v, x: jax.vmap(f, (None, 1))(v, jnp.stack([x, -x], 1)),
        lambda f: lambda v, x: lax.map(lambda x: f(v, x), jnp.stack([x, -x])),
    ],
    ids=["grad", "jvp", "remat", "vmap", "scan"],
)
def test_transformations(net, transform):
    apply, variables, _ = net
    close(*(jax.jit(transform(f))(variables, IMAGES) for f in (fi.accelerate(apply), apply)))


def test_weights_that_it_closes_over_keep_their_gradient(net):
    apply, variables, _ = net
    gradients = (
        jax.jit(jax.grad(lambda v, x, wrap=wrap: wrap(partial(apply, v))(x).sum()))(
            variables, IMAGES
        )
        for wrap in (fi.accelerate, lambda f: f)
    )
    close(*gradients)


def test_each_device_runs_kernels_on_its_own_share(net):
    apply, variables, expected = net
    fast, mesh = fi.accelerate(apply), jax.make_mesh((2,), ("batch",), (AxisType.Auto,))
    mapped = jax.pmap(fast, in_axes=(None, 0))
    assert calls(mapped.lower(variables, IMAGES[:, None])) == 1
    close(np.asarray(mapped(variables, IMAGES[:, None]))[:, 0], expected)
    split = PartitionSpec("batch")
    mapped = jax.jit(
        jax.shard_map(fast, mesh=mesh, in_specs=(PartitionSpec(), split), out_specs=split)
    )
    assert calls(mapped.lower(variables, IMAGES)) == 1
    close(mapped(variables, IMAGES), expected)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_batch_that_the_compiler_shards_is_left_to_it(kind):
    kernel = np.ones((3, 3, 3, 4), np.float32)
    with jax.set_mesh(mesh := jax.make_mesh((2,), ("batch",), (kind,))):
        images = jax.device_put(IMAGES, NamedSharding(mesh, PartitionSpec("batch")))
        lowered = jax.jit(fi.accelerate(convolve)).lower(images, kernel)
        result = lowered.compile()(images, kernel)
    assert not calls(lowered) and len(result.devices()) == 2
    close(result, convolve(IMAGES, kernel))


def test_no_kernel_goes_into_an_export_another_platform_or_a_plain_trace(net):
    apply, variables, expected = net
    fast = jax.jit(fi.accelerate(partial(apply, variables)))
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 17, 14, 3"), np.float32)
    for images in IMAGES, shape:
        exported = jax.export.export(fast)(images)
        assert "flax_inception_" not in exported.mlir_module()
        close(exported.call(IMAGES), expected)
    assert not calls(fast.trace(IMAGES).lower(lowering_platforms=("tpu",)))
    with fi.plain():
        assert not calls(fast.lower(IMAGES))
    assert calls(fast.lower(IMAGES))


def convolve(x, kernel, strides=(1, 1), padding="SAME", layout=("NHWC", "HWIO", "NHWC"), **options):
    return lax.conv_general_dilated(
        x, kernel, strides, padding, dimension_numbers=layout, **options
    )


RNG = np.random.default_rng(1)
STEM, SQUARE, POINT = (
    RNG.normal(size=s).astype("f4") / 5 for s in [(3, 3, 3, 16), (3, 3, 16, 16), (1, 1, 16, 8)]
)
VECTOR = RNG.normal(size=16).astype("f4")
UNUSUAL = {
    "dilation": lambda y: convolve(y, SQUARE, rhs_dilation=(2, 2)),
    "transposed": lambda y: convolve(y, SQUARE, padding=[(1, 1)] * 2, lhs_dilation=(2, 2)),
    "groups": lambda y: convolve(y, SQUARE[:, :, :4], feature_group_count=4),
    "unequal strides": lambda y: convolve(y, SQUARE, (2, 1)),
    "negative padding": lambda y: convolve(y, SQUARE, padding=[(-1, 0), (2, -2)]),
    "wide padding": lambda y: convolve(y, SQUARE, padding=[(5, 0), (0, 4)]),
    "channels first": lambda y: convolve(
        y.transpose(0, 3, 1, 2), SQUARE, layout=("NCHW", "HWIO", "NCHW")
    ),
    "PyTorch's kernel": lambda y: convolve(y, SQUARE.T, layout=("NHWC", "OIWH", "NHWC")),
    "a kernel from the images": lambda y: convolve(y, y[0, :3, :3, :, None]),
    "one dimension": lambda y: convolve(y[:, 0], SQUARE[0], (1,), layout=("NHC", "HIO", "NHC")),
    "other activations": lambda y: convolve(nn.gelu(y) + nn.leaky_relu(y) + nn.relu6(y), SQUARE),
    "squeeze and excite": lambda y: (
        y * nn.sigmoid(y.mean((1, 2), keepdims=True)) + y.mean((1, 2), keepdims=True)
    ),
    "a Python bool": lambda y: jnp.where(y > 0, True, 0.0),
    "gain after ReLU": lambda y: convolve(nn.relu(y) * VECTOR - 1, SQUARE),
    "subtracted from": lambda y: (
        VECTOR - y,
        2 / (abs(y) + 1),
        y - y[::-1],
        y + y,
        jnp.maximum(y, 1),
    ),
    "gain for each row": lambda y: (
        y * np.arange(17, dtype="f4")[:, None, None]
        + np.arange(4.0, dtype="f4")[:, None, None, None]
    ),
    "broadcast up": lambda y: y[..., :1] * VECTOR + VECTOR,
    "a signed max-pool": lambda y: nn.max_pool(y - 9, (3, 3), padding="SAME"),
    "a pool of padding": lambda y: lax.reduce_window(
        y, 0.0, lax.add, (1, 2, 2, 1), (1,) * 4, [(0, 0), (3, 0), (0, 0), (0, 0)]
    ),
    "a pool of channels": lambda y: lax.reduce_window(
        y, -np.inf, lax.max, (1, 1, 1, 2), (1, 1, 1, 2), "VALID"
    ),
    "pool, then 1x1": lambda y: convolve(nn.avg_pool(y, (3, 3), padding="SAME") * VECTOR, POINT),
    "a part used twice": lambda y: (y, jnp.concatenate([y, nn.relu(y), y, IMAGES], 3)),
    "dense connections": lambda y: jnp.concatenate(
        [z := jnp.concatenate([y, convolve(y, POINT)], 3), nn.relu(z)], 3
    ),
    "joined along the batch": lambda y: convolve(jnp.concatenate([y, y]), SQUARE) + 1,
    "reshaped": lambda y: convolve(y.reshape(2, 28, 17, 16), SQUARE) + y.reshape(2, 28, 17, 16),
    "reshaped channels": lambda y: (
        nn.relu(y.reshape(4, 17, 7, 32) * np.tile(VECTOR, 2)).reshape(8, -1) - 1
    ),
    "flattened": lambda y: y.reshape(4, -1) @ np.resize(VECTOR, (17 * 14 * 16, 3)),
    "a dense layer on pixels": lambda y: (y @ POINT[0, 0], y.reshape(-1, 16) @ POINT[0, 0]),
    "integers and halves": lambda y: (
        (y > 0).sum(),
        y.argmax(3),
        convolve(y.astype("f2"), SQUARE.astype("f2")).astype("f4")[..., :0],
    ),
    "control flow": lambda y: lax.cond(y.sum() > 0, lambda: convolve(y, SQUARE), lambda: y),
    "random": lambda y: y * jax.random.bernoulli(jax.random.key(0), 0.5, y.shape),
    "nested": lambda y: fi.accelerate(convolve)(y, SQUARE),
    "no images": lambda y: convolve(y[:0], SQUARE),
    "constants": lambda y: (1.5, VECTOR, {"y": y, "none": None}),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_what_it_does_not_understand_still_gives_the_same_answer(name):
    def function(x):
        return UNUSUAL[name](convolve(x, STEM))

    close(jax.jit(fi.accelerate(function))(IMAGES), jax.jit(function)(IMAGES))


def test_effects_still_happen():
    seen = []

    def function(x):
        jax.debug.callback(seen.append, x.shape[0] + 0 * x.sum())
        return convolve(x, STEM)

    jax.jit(fi.accelerate(function))(IMAGES).block_until_ready()
    jax.effects_barrier()
    assert seen == [4]


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(seed, monkeypatch):
    """Any wiring, batch and number of threads: this is what tries the plan of memory."""
    rng = np.random.default_rng(seed)
    monkeypatch.setattr("flax_inception.compiler.cpu.backend.cores", lambda: 1 + seed % 4)
    for name, value in {
        "MIN_THREAD_WORK": 1,
        "MIN_GROUP_WORK": seed % 3 * 20,
        "STAGE_PIXELS": 100,
        "GROUP_PIXELS": 1000,
    }.items():
        monkeypatch.setattr(f"flax_inception.compiler.cpu.schedule.{name}", value)
    images = rng.normal(size=(rng.choice([1, 3, 8, 13]), 17, 14, 3)).astype("f4")

    def function(x):
        rng, tensors = np.random.default_rng(seed), [convolve(x, STEM)]
        for _ in range(25):
            a = tensors[-int(rng.integers(1, min(len(tensors), 4) + 1))]
            alike = [t for t in tensors if t.shape[:3] == a.shape[:3]]
            b, side = alike[rng.integers(len(alike))], rng.choice([1, 1, 3])
            kernel = rng.normal(size=(side, side, a.shape[3], rng.choice([7, 16, 32]))).astype("f4")
            tensors.append(
                [
                    lambda a=a, k=kernel: nn.relu(
                        convolve(a, k / np.sqrt(k[..., 0].size, dtype="f4")) + 0.1
                    ),
                    lambda a=a, k=kernel: convolve(a, k / np.sqrt(k[..., 0].size, dtype="f4")),
                    lambda a=a, b=b: jnp.concatenate([a, b], 3),
                    lambda a=a, b=b: a + b if a.shape == b.shape else nn.relu(a),
                    lambda a=a: nn.avg_pool(a, (3, 3), padding="SAME"),
                    lambda a=a: nn.max_pool(a, (3, 3), (2, 2), "SAME"),
                ][rng.integers(6)]()
            )
        return tensors[-4:], tensors[12]

    close(jax.jit(fi.accelerate(function))(images), jax.jit(function)(images), 3e-5)
