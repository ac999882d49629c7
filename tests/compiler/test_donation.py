"""A train step keeps its large buffers from call to call, and learns just as it would without."""

from unittest import mock

import jax
import numpy as np
import pytest

import flax_inception as fi
from flax_inception.compiler.cpu import donation
from tests.training.toys import Toy, random_batches, started, trained


def run(devices, **settings):
    """The trained state and its losses, and the bytes that XLA allocates for each step."""
    compiled, usual = [], donation.compile_lowered

    def recording(lowered):
        compiled.append(usual(lowered))
        return compiled[-1]

    parallel, state = started(Toy(aux_heads=True), devices, batch_size=256, **settings)
    with mock.patch.object(donation, "compile_lowered", recording):
        results = trained(parallel, state, random_batches(3, 256))
    return jax.tree.leaves(results), compiled[0].memory_analysis().temp_size_in_bytes


@pytest.fixture
def keeping(monkeypatch):
    """Call it to have even a toy's buffers kept."""
    return lambda: [
        monkeypatch.setattr(donation, n, 2**12) for n in ("MIN_BYTES", "MMAP_THRESHOLD")
    ]


@pytest.mark.parametrize(("devices", "accumulate"), [(1, 1), (2, 1), (1, 2)])
def test_the_same_bits_from_a_fraction_of_the_temporary_memory(keeping, devices, accumulate):
    expected, before = run(devices, accumulate=accumulate)
    keeping()
    found, after = run(devices, accumulate=accumulate)
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_array_equal(a, b)
    assert after < before / 2


def test_a_run_leaves_no_buffer_behind(keeping, tmp_path):
    keeping()
    ((images, labels),) = random_batches(1, 300)
    with mock.patch.object(donation, "_uninitialised", wraps=donation._uninitialised) as made:
        fi.train("lenet", (images, labels), tmp_path / "run", steps=2, batch_size=64)
    sizes = set(made.call_args.args[0])
    assert not [
        x for x in jax.live_arrays() if x.dtype == np.uint8 and x.size in sizes and x.ndim == 1
    ]
