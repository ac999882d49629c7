"""The real step, lowered for hardware that is not here."""

import re
from functools import cache, partial

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from flax_inception import models
from flax_inception.data.preprocessing import Preprocessing
from flax_inception.training.recipes import RECIPES, Recipe
from flax_inception.training.replicas import Staged, run_steps, statistics_groups
from flax_inception.training.step import AXIS, Learner
from tests.training.toys import GREY, Toy

DEVICES = 256
MESH = AbstractMesh((DEVICES,), (AXIS,))
CPU_FORM = re.compile(r"\bcpu_form[/)]")  # the named scope that every one of them is under
CALLBACK = re.compile(r"custom_call @\w*callback|stablehlo\.(send|recv|outfeed)")


def spread(*shape, dtype):
    return jax.ShapeDtypeStruct(
        (DEVICES, *shape), dtype, sharding=NamedSharding(MESH, PartitionSpec(AXIS))
    )


def spread_like(x):
    return spread(*x.shape, dtype=x.dtype)


def on_every_device(function):
    """What `jax.pmap` makes of a function, but over devices that need not exist."""

    def mapped(*arguments):
        results = function(*jax.tree.map(lambda x: x[0], arguments))
        return jax.tree.map(lambda x: x[None], results)

    specs = {"in_specs": PartitionSpec(AXIS), "out_specs": PartitionSpec(AXIS)}
    return jax.jit(jax.shard_map(mapped, mesh=MESH, check_vma=False, **specs))


@cache
def lowered(traced, platform):
    return traced.lower(lowering_platforms=(platform,)).as_text(debug_info=True)


def assert_portable(text):
    assert "stablehlo.convolution" in text
    assert not CPU_FORM.search(text) and not CALLBACK.search(text)


@pytest.fixture(scope="module")
def learner():
    module = models.create("googlenet_bn", aux_heads=True)
    recipe = RECIPES["inception_v3"].override(batch_size=8 * DEVICES, precision="bfloat16")
    return Learner(module, recipe, Preprocessing(224), examples=1_281_167)


@pytest.fixture(scope="module")
def step(learner):
    """Traced for no platform in particular, so that only the lowering chooses the forms."""
    variables = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), learner.shapes)
    state = jax.tree.map(spread_like, learner.first_state(variables, 0))
    staged = Staged(
        spread(dtype=np.int32),
        spread(4, 8, 224, 224, 3, dtype=np.uint8),
        spread(4, 8, dtype=np.int32),
    )
    groups = statistics_groups(8, DEVICES)
    return on_every_device(partial(run_steps, learner, groups)).trace(state, staged)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_step_lowers_without_callbacks_or_cpu_forms(step, platform):
    text = lowered(step, platform)
    assert f"num_partitions = {DEVICES}" in text
    assert_portable(text)


def test_the_gradient_is_exchanged_in_flat_buffers(step, learner):
    sizes = re.findall(r"all_reduce.*?\}\) : \(tensor<(\d+)x", lowered(step, "tpu"), re.DOTALL)
    variables = sum(leaf.size for leaf in jax.tree.leaves(learner.shapes))
    large = [size for size in map(int, sizes) if size > 5000]  # more than one layer's statistics
    assert len(large) <= 16 and sum(large) == variables


def test_a_callback_would_be_found():
    assert CALLBACK.search(lowered(jax.jit(partial(jax.debug.callback, print)).trace(1), "cpu"))


def test_the_same_trace_holds_cpu_forms_for_a_cpu(step):
    assert CPU_FORM.search(lowered(step, "cpu"))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_float32_is_never_rounded_in_a_step_or_an_evaluation(precision):
    learner = Learner(Toy(), Recipe(batch_size=8 * DEVICES, precision=precision), GREY, 10**6)
    state = jax.tree.map(spread_like, learner.first_state(learner.initialise(0), 0))
    images, labels = spread(8, *GREY.shape, dtype=np.uint8), spread(8, dtype=np.int32)
    programs = [on_every_device(learner.logits).trace(state.weights, images)]
    if precision == "float32":
        programs.append(on_every_device(learner.step).trace(state, images, labels))
    for program in programs:
        products = re.findall(r"stablehlo\.(?:convolution|dot_general).*", lowered(program, "tpu"))
        assert products and all("HIGHEST" in product for product in products)
