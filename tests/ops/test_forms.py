"""Every tuned form against its plain `lax` form, in values and gradients."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flax_inception.errors import UserError
from flax_inception.ops import compiling_for, plain
from flax_inception.ops.batch_axis import BatchAxis
from flax_inception.ops.convolution import convolve
from flax_inception.ops.copying import convert, join
from flax_inception.ops.cpu import convolution as cpu
from flax_inception.ops.cpu import patches, tiles
from flax_inception.ops.normalisation import batch_norm
from flax_inception.ops.pooling import Average, max_pool
from flax_inception.ops.residual import add_residual
from flax_inception.ops.window import POINT, Window

# The largest error allowed, as a share of the largest value.
TOLERANCE = {"float64": 1e-12, "float32": 2e-5, "bfloat16": 2e-2, "float16": 3e-3}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def with_gradients(function, *arrays):
    outputs, pull = jax.vjp(function, *arrays)
    return outputs, pull(jax.tree.map(lambda y: normal(*y.shape, seed=2).astype(y.dtype), outputs))


def assert_same(tuned, reference, arrays, dtype):
    """`tuned` in `dtype` against `reference`, plain and in float64, on the same rounded inputs."""
    arrays = [np.asarray(a).astype(jnp.dtype(dtype)) for a in arrays]
    with jax.enable_x64(dtype == "float64"):
        actual = jax.jit(partial(with_gradients, tuned))(*arrays)
    with jax.enable_x64(), plain():
        exact = [a.astype(np.float64) for a in arrays]
        expected = jax.jit(partial(with_gradients, reference))(*exact)
    for got, wanted in zip(*map(jax.tree.leaves, jax.device_get((actual, expected))), strict=True):
        assert got.dtype == dtype
        bound = TOLERANCE[dtype] * abs(wanted).max()
        np.testing.assert_allclose(got.astype(np.float64), wanted, rtol=0, atol=bound)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    ("shape", "size", "stride", "padding", "tile"),
    [
        ((2, 9, 7, 16), (1, 1), 1, 0, (1, 1)),
        ((3, 37, 41, 3), (7, 7), 2, 3, (1, 1)),  # the stem
        ((1, 1, 1, 16), (1, 1), 1, 0, (1, 1)),  # a lone row
        ((2, 14, 13, 1), (5, 3), 3, "same", (1, 1)),  # uneven padding
        ((2, 12, 11, 16), (3, 3), 2, 0, (1, 1)),  # its last row is never read
        ((2, 9, 8, 200), (1, 1), 2, 0, (1, 1)),  # pixels that nothing reads
        ((1, 47, 53, 64), (3, 3), 1, 1, (1, 1)),  # several turns, the last one short
        ((1, 95, 107, 64), (3, 3), 2, 0, (1, 1)),
        ((5, 43, 45, 16), (3, 3), 1, 1, (4, 4)),
        ((2, 13, 10, 16), (3, 3), 1, 0, (6, 5)),
        ((1, 1, 2, 16), (3, 3), 1, 1, (2, 2)),
        ((2, 11, 13, 16), (5, 5), 1, 2, (4, 4)),
        ((2, 17, 17, 16), (1, 7), 1, (0, 3), (1, 6)),
        ((2, 8, 9, 16), (3, 1), 1, (1, 0), (8, 1)),
    ],
)
def test_each_form_of_convolution(shape, size, stride, padding, tile, dtype, monkeypatch):
    for form in patches, tiles:  # the small turns of a device among others
        monkeypatch.setattr(form, "turns_merged", lambda backward: 1 + backward)
    window = Window.over(shape, size, stride, padding)
    tuned = partial(cpu.convolve, window=window, tile=tile)
    assert_same(tuned, window.convolve, [normal(*shape), normal(*size, shape[-1], 24)], dtype)


@pytest.mark.parametrize(("size", "stride", "padding"), [(5, 1, 0), (3, 2, 1), (2, 1, 3)])
def test_a_convolution_of_few_channels_to_few_features(size, stride, padding):
    shape = (3, 9, 16, 2)
    window = Window.over(shape, size, stride, padding)
    arrays = normal(*shape), normal(size, size, 2, 6)
    assert_same(partial(cpu.convolve, window=window), window.convolve, arrays, "float32")


def random_window(seed):
    """A batch's shape and a window over it, of any size, stride and kind of padding."""
    rng = np.random.default_rng(seed)
    size = tuple(rng.integers(1, 6, 2).tolist())
    shape = (int(rng.integers(1, 4)), *rng.integers(5, 20, 2).tolist(), int(rng.choice([5, 200])))
    padding = [0, "same", "ceil", (size[0] // 2, size[1] // 2)][seed % 4]
    return shape, Window.over(shape, size, min(int(rng.choice([1, 1, 2, 3])), *size), padding)


@pytest.mark.parametrize("seed", range(8))
def test_the_chosen_form_of_any_convolution(seed):
    shape, window = random_window(seed)

    def function(x, kernel):
        return convolve(x, [kernel], window=window, pools=(None,))

    arrays = normal(*shape), normal(*window.size, shape[-1], 160)
    assert_same(function, function, arrays, "float32")


def test_winograd_is_chosen_where_it_pays():
    def tile(shape, features, stride=1):
        x = jax.ShapeDtypeStruct(shape, jnp.float32)
        return cpu.choose_tile(x, features, Window.over(shape, 3, stride, 1))

    assert min(tile((8, 28, 28, 128), 192)) >= 4
    assert tile((8, 28, 28, 3), 16) == tile((8, 28, 28, 128), 192, stride=2) == (1, 1)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_merged_siblings_with_their_pools(dtype):
    shape = (2, 7, 9, 12)
    window = Window.over(shape, 3, 1, 1)
    pools = (None, Average(window, count_padding=True), Average(window, count_padding=False))

    def function(x, *kernels):
        return convolve(x, kernels, window=POINT, pools=pools)

    kernels = [normal(1, 1, 12, features) for features in (5, 8, 3)]
    assert_same(function, function, [normal(*shape), *kernels], dtype)


@pytest.mark.parametrize("seed", range(8))
def test_pools_on_any_window(seed):
    shape, window = random_window(seed)
    x = normal(*shape).round() - 1  # full of ties, and of windows that hold only negatives

    def function(x):
        return max_pool(x, window=window), Average(window, count_padding=seed > 3)(x)

    assert_same(function, function, [x], list(TOLERANCE)[seed % 4])


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("relu", [True, False])
def test_batch_norm(relu, dtype):
    def function(x, scale, offset):
        wide = jnp.promote_types(x.dtype, jnp.float32)
        y, batch = batch_norm(
            x, scale.astype(wide), offset.astype(wide), epsilon=1e-3, relu=relu, axis=BatchAxis()
        )
        return y, [moment.astype(x.dtype) for moment in batch]

    arrays = 3 + 2 * normal(3, 5, 7, 6), normal(6), normal(6, seed=1)
    assert_same(function, function, arrays, dtype)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("relu", [True, False])
def test_residual_sums(relu, dtype):
    function = partial(add_residual, scale=0.25, relu=relu)
    arrays = [np.round(2 * normal(2, 5, 3, 20, seed=seed)) for seed in (0, 1)]  # some sum to 0
    assert_same(function, function, arrays, dtype)


def normalised(x, offset):
    settings = {"epsilon": 1e-3, "relu": True, "axis": BatchAxis()}
    return batch_norm(x, jnp.ones_like(offset), offset, **settings)[0]


@pytest.mark.parametrize("rows", [3, 11, 16])
def test_no_gradient_passes_a_relu_at_zero(rows):
    x = normal(rows, 1, 1, 3) * [0, 1, 1]  # a dead channel
    assert_same(normalised, normalised, [x, np.array([0.0, 0.0, 1.0])], "float64")


def test_second_derivatives_of_batch_norm():
    def penalty(x, offset):
        return jax.grad(lambda x: (normalised(x, offset) ** 3).sum())(x) ** 2

    assert_same(penalty, penalty, [normal(2, 4, 3, 5), normal(5)], "float64")


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_copies(dtype):
    arrays = [np.round(8 * normal(2, 5, 3, channels)) for channels in (3, 20)]
    assert_same(join, join, arrays, dtype)
    converted = convert(jnp.asarray(arrays[0]), dtype=jnp.bfloat16)
    assert converted.dtype == jnp.bfloat16 and (converted == arrays[0]).all()


def pooled(x):
    return max_pool(x, window=Window.over(x.shape, 3, 2, 0))


def lowered(function, platform):
    traced = function.trace(jax.ShapeDtypeStruct((1, 9, 9, 4), jnp.float32))
    return traced.lower(lowering_platforms=(platform,)).as_text()


def test_the_form_follows_the_platform_compiled_for():
    function = jax.jit(pooled)
    assert "reduce_window" not in lowered(function, "cpu")
    assert "gather" not in lowered(function, "tpu") + lowered(function, "cuda")
    with compiling_for("gpu"):
        assert "gather" not in lowered(function, "cuda")


def test_plain_traces_a_jitted_function_again():
    function = jax.jit(pooled)
    assert "reduce_window" not in lowered(function, "cpu")
    with plain():
        assert "reduce_window" in lowered(function, "cpu")


def test_the_program_does_not_grow_with_the_batch():
    def size(batch):
        def loss(x, kernel):
            window = Window.over(x.shape, 3, 1, 1)
            return pooled(convolve(x, [kernel], window=window, pools=(None,))[0]).sum()

        shapes = [
            jax.ShapeDtypeStruct(s, jnp.float32) for s in ((batch, 28, 28, 96), (3, 3, 96, 96))
        ]
        return len(jax.jit(jax.grad(loss, (0, 1))).lower(*shapes).as_text())

    assert size(4096) < 1.1 * size(64)


def test_no_loop_fills_a_bfloat16_buffer():
    """JAX 0.10 would convert the whole buffer at each turn, which is quadratic in the batch."""

    def loss(x, kernel):
        window = Window.over(x.shape, 3, 2, 0)
        return convolve(x, [kernel], window=window, pools=(None,))[0].sum()

    shapes = [jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in ((64, 35, 35, 32), (3, 3, 32, 32))]
    text = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*shapes).as_text()
    updates = [line for line in text.splitlines() if "stablehlo.dynamic_update_slice" in line]
    assert updates and not any("bf16" in line for line in updates)


def test_second_derivatives_are_right_in_float32_and_refused_in_bfloat16():
    def penalty(x, kernel):
        def loss(x):
            window = Window.over(x.shape, 3, 2, 1)
            return (convolve(x, [kernel], window=window, pools=(None,))[0] ** 2).sum()

        return jax.grad(loss)(x) ** 2

    arrays = normal(2, 7, 7, 64), normal(3, 3, 64, 8)
    assert_same(penalty, penalty, arrays, "float32")
    with pytest.raises(UserError, match="plain"):
        jax.eval_shape(
            partial(with_gradients, penalty), *(jnp.asarray(a, jnp.bfloat16) for a in arrays)
        )


def test_an_empty_or_a_symbolic_batch_takes_the_plain_form():
    assert pooled(jnp.zeros((0, 9, 9, 4))).shape == (0, 4, 4, 4)
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 9, 9, 4"), jnp.float32)
    x = normal(3, 9, 9, 4).astype(np.float32)
    np.testing.assert_array_equal(jax.export.export(jax.jit(pooled))(any_batch).call(x), pooled(x))
