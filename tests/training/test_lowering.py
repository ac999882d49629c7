"""The very `pmap` that trains, lowered for hardware that is not here."""

import re
import subprocess
import sys
from functools import cache, partial
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

from flax_inception import models
from tests.training.toys import Toy, started

CPU_KERNELS = re.compile("custom_call @flax_inception_")
CALLBACK = re.compile(r"custom_call @\w*callback|stablehlo\.(send|recv|outfeed)")


def traced_programs(module, devices, **settings):
    """What a run compiles, by name. Traced for no platform, so that the lowering chooses."""
    parallel, state = started(module, devices, batch_size=2 * devices, **settings)
    traced = {}

    def trace(function, *arguments):
        traced[function.__name__] = jax.jit(parallel.pmap(function)).trace(*arguments)

    with mock.patch.object(parallel, "_compiled", trace):
        parallel.compile(state)
    assert traced.keys() == {"train", "update_batch_stats", "score"}
    return traced


@cache
def lowered(traced, platform):
    return traced.lower(lowering_platforms=(platform,)).as_text(debug_info=True)


def all_reduces(text):
    """The number of values in each."""
    shapes = re.findall(r"all_reduce.*?\}\) : \(tensor<([\dx]*)[a-z]+\d+>", text, re.DOTALL)
    return sorted(int(np.prod([int(n) for n in shape.split("x") if n])) for shape in shapes)


@pytest.fixture(scope="module")
def googlenet():
    module = models.create("googlenet_bn", aux_heads=True, small_images=True, width=0.25)
    settings = {"optimiser": "lamb", "precision": "bfloat16", "norm_group": 2, "averaging": 0.9}
    return traced_programs(module, 4, **settings)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_each_program_lowers_without_callbacks_or_cpu_kernels(googlenet, platform):
    for name, program in googlenet.items():
        text = lowered(program, platform)
        assert "num_partitions = 4" in text and "stablehlo.convolution" in text
        assert not CPU_KERNELS.search(text) and not CALLBACK.search(text)
        assert ("stablehlo.all_gather" in text) == (name == "score")


def test_a_callback_would_be_found():
    assert CALLBACK.search(lowered(jax.jit(partial(jax.debug.callback, print)).trace(1), "cpu"))


def test_the_same_trace_holds_cpu_kernels_for_a_cpu():
    assert CPU_KERNELS.search(lowered(traced_programs(Toy(), 2)["train"], "cpu"))


def test_what_a_device_exchanges_does_not_grow_with_the_pod():
    few = lowered(traced_programs(Toy(), 4)["train"], "tpu")
    command = [sys.executable, "-m", __name__]
    many = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert "num_partitions = 256" in many and "all_gather" not in many
    assert all_reduces(many) == all_reduces(few)
    # The gradient; for 24 channels, 3 values forwards and 3 back; the metrics and the flags.
    weights = sum(x.size for x in jax.tree.leaves(started(Toy(), 1)[1].params))
    assert sum(all_reduces(few)) == weights + 24 * 6 + 2 + 2


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_float32_is_never_rounded_in_a_step_or_an_evaluation(precision):
    for name, program in traced_programs(Toy(), 2, precision=precision).items():
        products = re.findall(r"stablehlo\.(?:convolution|dot_general).*", lowered(program, "tpu"))
        exact = precision == "float32" or name == "score"
        assert products and all(("HIGHEST" in product) == exact for product in products)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 256)
    print(lowered(traced_programs(Toy(), 256)["train"], "tpu"))
