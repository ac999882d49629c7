"""The backward pass's kernels, on random layers between guard pages, for each instruction set."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from flax_inception.compiler.cpu import convolutions, schedule
from flax_inception.compiler.cpu.program import Kernel, Type
from flax_inception.compiler.graph import BFLOAT16, FLOAT32
from tests.compiler import gradient_cases as cases
from tests.compiler.guarded import run_guarded
from tests.compiler.test_kernels import generators, multiplies, target  # noqa: F401

pytestmark = pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)


@cache
def drawn(count, make, *arguments):
    """All instruction sets get the same cases, whose answers take the most time."""
    return [make(rng, *arguments) for rng in generators(count, count)]


@pytest.fixture
def run(target, monkeypatch):  # noqa: F811
    """With one to three threads, and tasks and chunks so small that there are several."""
    rng = np.random.default_rng(target.lanes)

    def run(case):
        words, least = int(rng.choice([6, 18, 120])), int(rng.choice([1, 2**15]))
        limits = {"MIN_THREAD_WORK": 1, "MAX_WORDS": words, "MIN_CHANNEL_BYTES": least}
        for name, value in limits.items():
            monkeypatch.setattr(schedule, name, value)
        region = case.region(target, monkeypatch)
        return run_guarded(region, list(case.arrays.values()), int(rng.integers(1, 4)))

    run.target = target
    return run


def test_direct_input_gradients(run, dtype, monkeypatch):
    multiplies(run.target, dtype)
    for late in False, True:
        monkeypatch.setattr(convolutions, "packs_late", lambda conv, late=late: late)
        for case, _ in drawn(24, cases.convolution_cases, dtype):
            case.check(run(case._replace(kernel=Kernel("direct", Type.of(dtype)))))


def test_winograd_input_gradients(run, dtype, monkeypatch):
    """At stride 2, each lattice of a 6x6 window has 3x3 taps."""
    multiplies(run.target, dtype)
    kernel = Kernel("winograd", Type.of(dtype), (3, 3), (4, 4))
    dense = drawn(8, cases.convolution_cases, dtype, (3, 3), 1)
    strided = drawn(4, cases.convolution_cases, dtype, (6, 6), 2)
    for late in False, True:
        monkeypatch.setattr(convolutions, "packs_late", lambda conv, late=late: late)
        for case, _ in dense + strided:
            case = case._replace(kernel=kernel, tolerance=3e-5 if dtype == FLOAT32 else 4e-3)
            case.check(run(case))


def test_direct_kernel_gradients(run, dtype):
    factors = dtype if run.target.has_bfloat16 else FLOAT32
    kernel = Kernel("kernel_gradient", Type.of(dtype), types=(Type.of(dtype), Type.of(factors)))
    for _, case in drawn(24, cases.convolution_cases, dtype):
        case.check(run(case._replace(kernel=kernel, nodes=[replace(case.nodes[0], dtype=factors)])))


@pytest.mark.parametrize(("size", "tile"), [((3, 3), (4, 4)), ((3, 3), (2, 2)), ((1, 7), (1, 4))])
def test_winograd_kernel_gradients(run, dtype, size, tile):
    """Only the smallest tile can do with factors in bfloat16."""
    factors = dtype if tile == (2, 2) else FLOAT32
    if not run.target.cpu and (tile, dtype) != ((4, 4), FLOAT32):
        pytest.skip("the tile's shape does not depend on the instruction set")
    multiplies(run.target, factors)
    stored = Type.of(dtype)
    kernel = Kernel("kernel_gradient", stored, size, tile, (stored, Type.of(factors)))
    for _, case in drawn(8, cases.convolution_cases, dtype, size, 1):
        case = case._replace(kernel=kernel, tolerance=3e-5 if factors == FLOAT32 else 2**-6)
        case.check(run(case))


@pytest.mark.parametrize(
    "make", [cases.batch_norm_case, cases.bias_and_relu_case, cases.response_norm_case]
)
def test_passes_by_channel(run, dtype, make):
    for case in drawn(6, make, dtype):
        case.check(run(case))


def test_average_pools(run, dtype):
    for case in drawn(10, cases.pool_case, dtype, "sum"):
        case.check(run(case))


@pytest.mark.parametrize("nonnegative", [False, True], ids=["signed", "rectified"])
def test_max_pools_give_a_tie_to_the_first(run, dtype, nonnegative):
    windows = [((3, 3), 2), ((3, 3), 1), ((2, 1), 3)]
    for size, stride in windows if run.target.cpu else windows[:1]:
        for case in drawn(4, cases.pool_case, dtype, "max", size, stride, nonnegative):
            case.check(run(case))


@pytest.mark.parametrize("nonnegative", [False, True], ids=["signed", "rectified"])
def test_a_max_pool_passes_on_nan_and_loses_no_gradient(run, dtype, nonnegative):
    case = drawn(4, cases.pool_case, dtype, "max", (3, 3), 2, nonnegative)[0]
    (x, images), (g, gradient) = case.arrays.items()
    images = images.copy()
    images[0, 0, 0, 0] = np.nan
    y, of_x = run(case._replace(arrays={x: images, g: np.ones_like(gradient)}))
    assert np.isnan(y[0, 0, 0, 0]) and not np.isnan(y.astype(FLOAT32)[..., 1:]).any()
    assert of_x.astype(FLOAT32).sum() == y.size
