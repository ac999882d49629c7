"""`count` on modules that are not ours, against arithmetic and PyTorch's own counter."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import flax_inception as fi


class Around(nn.Module):
    """Hands `function` a product with one 4x4 matrix, which costs 16 MACs each time it is used."""

    function: object

    @nn.compact
    def __call__(self, x):
        matrix = self.param("matrix", nn.initializers.ones, (4, 4))
        return self.function(lambda y: y @ matrix, x)


def with_custom_jvp(times, x):
    function = jax.custom_jvp(times)
    function.defjvp(lambda primals, tangents: (times(*primals), times(*tangents)))
    return function(x)


def with_custom_vjp(times, x):
    function = jax.custom_vjp(times)
    function.defvjp(lambda y: (times(y), None), lambda _, gradient: (times(gradient),))
    return function(x)


def repeated(times, x, length):
    return lax.scan(lambda y, _: (times(y), None), x, length=length)[0]


@pytest.mark.parametrize(
    ("function", "products"),
    [
        (lambda times, x: jnp.tanh(x), 0),
        (lambda times, x: times(times(x)), 2),
        (lambda times, x: jax.jit(lambda y: jax.jit(times)(times(y)))(x), 2),
        (lambda times, x: jax.checkpoint(times)(x), 1),
        (lambda times, x: repeated(lambda y: repeated(jax.jit(times), y, 3), x, 5), 15),
        (lambda times, x: lax.fori_loop(2, 6, lambda _, y: times(y), x), 4),
        (lambda times, x: lax.cond(x.sum() > 0, times, lambda y: times(times(y)), x), 2),
        (lambda times, x: lax.while_loop(lambda y: y.sum() < 9, lambda y: y + 1, times(x)), 1),
        (lambda times, x: jax.vmap(times)(jnp.stack([x] * 7)), 7),
        (with_custom_jvp, 1),
        (with_custom_vjp, 1),
    ],
)
def test_products_inside_transforms(function, products):
    cost = fi.count(Around(function), (4,))
    assert (cost.params, cost.macs) == (16, 16 * products)


def test_a_loop_of_unknown_length_is_refused():
    module = Around(lambda times, x: lax.while_loop(lambda y: y.sum() < 9, times, x))
    with pytest.raises(fi.UserError, match="while loop"):
        fi.count(module, (4,))


@pytest.mark.parametrize("seed", range(24))
def test_convolutions_cost_what_pytorch_counts(seed):
    torch = pytest.importorskip("torch")
    from torch.utils.flop_counter import FlopCounterMode

    rng = np.random.default_rng(seed)
    rank, groups, inputs, outputs, stride, dilation = rng.integers(1, 4, 6).tolist()
    kernel, size = tuple(rng.integers(1, 4, rank).tolist()), rng.integers(7, 11, rank).tolist()
    if seed % 3:
        inputs, outputs = inputs * groups, outputs * groups
        ours = nn.Conv(outputs, kernel, stride, 1, 1, dilation, groups)
        reference = getattr(torch.nn, f"Conv{rank}d")(
            inputs, outputs, kernel, stride, 1, dilation, groups
        )
    else:
        ours = nn.ConvTranspose(outputs, kernel, (stride + 1,) * rank, "VALID")
        reference = getattr(torch.nn, f"ConvTranspose{rank}d")(inputs, outputs, kernel, stride + 1)
    with FlopCounterMode(display=False) as counter:
        reference(torch.zeros(1, inputs, *size))

    cost = fi.count(ours, (*size, inputs))
    assert cost.flops == counter.get_total_flops()
    assert cost.params == sum(math.prod(p.shape) for p in reference.parameters())


def test_attention_on_token_ids():
    tokens, width = 10, 8
    module = nn.Sequential([nn.Embed(50, width), nn.MultiHeadDotProductAttention(num_heads=2)])
    cost = fi.count(module, (tokens,), jnp.int32)
    assert cost.params == 50 * width + 4 * (width * width + width)
    assert cost.macs == 4 * tokens * width * width + 2 * tokens * tokens * width


class Cell(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return nn.Dense(x.shape[-1], name="dense")(x), None


class Mixed(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.jit(nn.Conv)(4, (3, 3), name="jitted")(x)
        x = nn.BatchNorm(not train, name="norm")(x).mean((1, 2))
        boxed = nn.with_partitioning(nn.initializers.ones, (None, "model"))
        shared = nn.remat(nn.Dense)(4, kernel_init=boxed, name="shared")
        x = nn.Dropout(0.5, deterministic=not train, name="dropout")(shared(shared(x)))
        tower = nn.scan(Cell, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        x, _ = tower(name="tower")(x, None)
        return x @ self.param("head", nn.initializers.ones, (4, 2))


@pytest.mark.parametrize("train", [False, True, False])
def test_rows_follow_the_layers_through_lifted_transforms(train):
    cost = fi.count(Mixed(), (6, 5, 3), train=train)
    assert {row.name: (row.shape, row.params, row.macs) for row in cost.layers} == {
        "jitted": ((6, 5, 4), 3 * 3 * 3 * 4 + 4, 6 * 5 * 3 * 3 * 3 * 4),
        "norm": ((6, 5, 4), 8, 0),
        "shared": ((4,), 20, 2 * 16),
        "dropout": ((4,), 0, 0),
        "tower.dense": ((4,), 3 * 20, 3 * 16),
        "Mixed": ((2,), 8, 8),
    }
    assert [row.name for row in cost.stages] == [
        "Mixed",
        "jitted",
        "norm",
        "shared",
        "dropout",
        "tower",
    ]


def test_counting_allocates_nothing():
    assert fi.count(nn.Dense(10**7, use_bias=False), (10**7,)).macs == 10**14


@pytest.mark.parametrize("shape", [224, (224, 0, 3), (None, 8, 3), "8x8"])
def test_a_wrong_shape_is_named(shape):
    with pytest.raises(fi.UserError, match="one example's shape"):
        fi.count(nn.Dense(3), shape)


def test_a_shape_with_a_batch_is_named_as_it_was_given():
    with pytest.raises(fi.UserError, match=r"without a batch, not \(1, 224, 224, 3\)"):
        fi.count(fi.GoogLeNet(), (1, 224, 224, 3))


def test_a_name_is_no_module():
    with pytest.raises(fi.UserError, match="a Flax Linen module, not a str"):
        fi.count("googlenet", (224, 224, 3))
