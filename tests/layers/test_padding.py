"""Flax's ways to spell a padding, against Flax's own layers."""

import flax.linen as nn
import jax
import numpy as np
import pytest

import flax_inception as fi
from flax_inception.layers import AveragePool, MaxPool

PADDINGS = ["SAME", "VALID", "valid", ((0, 2), (1, 0)), [[2, 1], [0, 1]], [1, 0], np.int64(1)]


def images(channels=3):
    return np.random.default_rng(0).standard_normal((2, 8, 9, channels), np.float32)


def flax_spelling(padding):
    if isinstance(padding, str):
        return padding.upper()
    axes = [padding] * 2 if np.isscalar(padding) else padding
    return [tuple(np.broadcast_to(sides, 2).tolist()) for sides in axes]


def with_gradient(function, x):
    y, pull = jax.vjp(function, x)
    return y, pull(y)


def assert_same(ours, theirs, x):
    found, expected = jax.jit(lambda x: (with_gradient(ours, x), with_gradient(theirs, x)))(x)
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=2e-5 * np.abs(b).max(), strict=True)


@pytest.mark.parametrize("padding", PADDINGS, ids=str)
@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_pads_as_flax_does(padding, stride):
    x, kernel = images(16), np.random.default_rng(1).standard_normal((3, 4, 16, 8), np.float32)
    variables = {"params": {"kernel": kernel, "bias": np.ones(8, np.float32)}}
    ours = fi.Conv(8, (3, 4), stride, padding, relu=False)
    theirs = nn.Conv(8, (3, 4), stride, flax_spelling(padding))
    assert_same(lambda x: ours.apply(variables, x), lambda x: theirs.apply(variables, x), x)


@pytest.mark.parametrize("padding", PADDINGS[:4], ids=str)
def test_pools_pad_as_flax_does(padding):
    layers = MaxPool(3, 2, padding), AveragePool(3, 2, padding)
    window = (3, 3), (2, 2), flax_spelling(padding)
    assert_same(
        lambda x: [layer.apply({}, x) for layer in layers],
        lambda x: [nn.max_pool(x, *window), nn.avg_pool(x, *window)],
        images(),
    )


@pytest.mark.parametrize("padding", ["CIRCULAR", "no", -1, 1.5, (1, 1, 1, 1), ((1, 1, 1), 1), [1]])
def test_another_padding_gets_a_message(padding):
    with pytest.raises(fi.UserError, match='padding is "SAME", "VALID"'):
        fi.Conv(4, 3, padding=padding).init(jax.random.key(0), images())
