"""The layers are ordinary Flax: their options, their subclasses and their initial weights."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_inception as fi
from flax_inception.layers import Block, Dense
from tests.compiler.cases import QUICK
from tests.models.variables import random_variables

IMAGES = np.random.default_rng(0).standard_normal((2, 5, 5, 3), np.float32)


class Negated(fi.Conv):
    def __call__(self, x, train=False):
        return -super().__call__(x, train)


class Pair(Block):
    second: type = fi.Conv

    def branches(self):
        return [fi.Conv(4, name="first")], [self.second(4, name="second")]


@pytest.mark.parametrize("wrap", [jax.jit, fi.accelerate])
def test_a_subclass_of_conv_is_called_inside_a_block(wrap):
    variables = random_variables(Pair(), IMAGES.shape[1:])
    expected = jax.jit(Pair().apply)(variables, IMAGES) * np.repeat([1, -1], 4)
    np.testing.assert_allclose(wrap(Pair(Negated).apply)(variables, IMAGES), expected, atol=1e-5)


@pytest.mark.parametrize("layer", [fi.Conv, Dense])
def test_dtype_precision_and_kernel_init(layer):
    options = {"dtype": jnp.bfloat16, "precision": "highest", "kernel_init": nn.initializers.ones}
    module = layer(4, relu=True, **options)
    variables = jax.jit(module.init)(jax.random.key(0), IMAGES)
    kernel = variables["params"]["kernel"]
    assert kernel.dtype == jnp.float32 and (np.asarray(kernel) == 1).all()
    jaxpr = jax.make_jaxpr(module.apply)(variables, IMAGES)
    (product,) = (
        each
        for each in jaxpr.eqns
        if each.primitive.name.endswith("general" if layer is Dense else "dilated")
    )
    assert set(product.params["precision"]) == {jax.lax.Precision.HIGHEST}
    assert {each.aval.dtype for each in (*product.invars, *jaxpr.jaxpr.outvars)} == {
        jnp.dtype("bfloat16")
    }


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        (fi.create("lenet"), [0.024683, -0.035868, -0.012412, 0.068677, -0.063133]),
        (
            fi.InceptionBlock(2, (2, 3), (2, 2), 2, fi.BatchNorm()),
            [1.429177, -0.766442, 0.214628, 2.123144, -0.402606, 0.846439],
        ),
    ],
    ids=["lenet", "block"],
)
def test_a_seed_gives_the_initial_weights_of_the_first_release(module, expected):
    """`expected` has the last value of each kernel."""
    init = jax.jit(module.init, compiler_options=QUICK)
    leaves = jax.tree.leaves(init(jax.random.key(7), np.zeros((1, 32, 32, 1), "f4")))
    found = [np.ravel(leaf)[-1] for leaf in leaves if leaf.ndim > 1]
    np.testing.assert_allclose(found, expected, atol=2e-6)
