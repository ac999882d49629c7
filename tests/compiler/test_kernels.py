"""Every kernel against `lax`, on random layers between guard pages, for each instruction set."""

import platform

import numpy as np
import pytest

from flax_inception.compiler.cpu import convolutions
from flax_inception.compiler.cpu import target as targets
from flax_inception.compiler.cpu.program import Kernel, Type
from flax_inception.compiler.graph import BFLOAT16, FLOAT32, UINT8, Conv, Grid, Pool, Tensor
from flax_inception.layers.window import Window
from tests.compiler import cases
from tests.compiler.guarded import run_guarded

LIMITS = ["", "avx512", "avxvnni", "avx2", "sse"] if platform.machine() == "x86_64" else [""]
TYPES = pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16, UINT8], ids=str)
SAME = Window((3, 3), 1, ((1, 1), (1, 1)))


@pytest.fixture(params=LIMITS, ids=lambda limit: limit or "host")
def target(request, monkeypatch):
    monkeypatch.setenv("FLAX_INCEPTION_ISA", request.param)
    return targets.current()


def multiplies(target, dtype):
    if dtype == BFLOAT16 and not target.has_bfloat16:
        pytest.skip("bfloat16 is multiplied as float32 here")


def run(case, target, monkeypatch, kernel=None, threads=1):
    region = cases.region_of(case, target, monkeypatch, kernel)
    return run_guarded(region, list(case.arrays.values()), threads)


def generators(count, *seed):
    return (np.random.default_rng([number, *seed]) for number in range(count))


@pytest.fixture(autouse=True)
def threads_for_any_work(monkeypatch):
    monkeypatch.setattr("flax_inception.compiler.cpu.schedule.MIN_THREAD_WORK", 1)


@TYPES
def test_direct_convolutions(target, dtype, monkeypatch):
    multiplies(target, dtype)
    for rng in generators(40, target.lanes, target.has_vnni):
        case, kernel = cases.direct_case(rng, dtype), Kernel("direct", Type.of(dtype))
        cases.check(case, run(case, target, monkeypatch, kernel, int(rng.integers(1, 4))))


@pytest.mark.parametrize(
    ("dtype", "size", "tile"),
    [
        *[(FLOAT32, (3, 3), (m, m)) for m in (2, 3, 4, 5, 6)],
        *[(FLOAT32, (5, 5), (4, 4)), (FLOAT32, (1, 7), (1, 6)), (FLOAT32, (3, 1), (4, 1))],
        *[(BFLOAT16, (3, 3), (m, m)) for m in (2, 3, 4)],
        *[(BFLOAT16, (5, 5), (3, 3)), (BFLOAT16, (7, 1), (6, 1)), (BFLOAT16, (1, 3), (1, 4))],
        *[(UINT8, (3, 3), (2, 2)), (UINT8, (3, 3), (4, 4)), (UINT8, (5, 5), (2, 2))],
        *[(UINT8, (3, 3), (5, 5)), (UINT8, (1, 7), (1, 6))],
    ],
    ids=str,
)
def test_winograd_convolutions(target, dtype, size, tile, monkeypatch):
    multiplies(target, dtype)
    if target.cpu == "" and tile not in [(4, 4), (1, 6)]:
        pytest.skip("the tile's shape does not depend on the instruction set")
    for rng in generators(8, target.lanes, *tile):
        case, kernel = (
            cases.winograd_case(rng, dtype, size),
            Kernel("winograd", Type.of(dtype), size, tile),
        )
        cases.check(case, run(case, target, monkeypatch, kernel, int(rng.integers(1, 4))))


@pytest.mark.parametrize("tile", [1, 4])
def test_weights_that_are_packed_in_the_call(target, tile, monkeypatch):
    monkeypatch.setattr(convolutions, "packs_late", lambda conv: True)
    kernel = (
        Kernel("winograd", Type.FLOAT32, (3, 3), (4, 4))
        if tile > 1
        else Kernel("direct", Type.FLOAT32)
    )
    for rng in generators(10, target.lanes, tile):
        case = (
            cases.winograd_case(rng, FLOAT32, (3, 3))
            if tile > 1
            else cases.direct_case(rng, FLOAT32)
        )
        cases.check(case, run(case, target, monkeypatch, kernel, int(rng.integers(1, 4))))


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_stems_by_space_to_depth(target, dtype, monkeypatch):
    multiplies(target, dtype)
    for rng in generators(8, target.lanes):
        stride = int(rng.integers(2, 5))
        shape, window = cases.geometry(
            rng, tuple((3 * stride - rng.integers(stride, size=2)).tolist()), stride
        )
        x = cases.tensor(rng, (*shape[:3], rng.integers(1, 6)), FLOAT32)
        case = cases.case_of(
            rng, [cases.conv(rng, x, window, dtype)], 3e-5 if dtype == FLOAT32 else 4e-3
        )
        cases.check(
            case,
            run(case, target, monkeypatch, Kernel("winograd", Type.of(dtype), (3, 3), (4, 4)), 2),
        )


@TYPES
def test_pools_and_element_wise_layers(target, dtype, monkeypatch):
    for rng in generators(24, target.lanes, target.has_vnni):
        case = cases.pool_case(rng, dtype)
        cases.check(case, run(case, target, monkeypatch, threads=int(rng.integers(1, 4))))


@pytest.mark.parametrize(
    ("dtype", "tile", "channels"),
    [(UINT8, 1, 8192), (UINT8, 4, 512), (UINT8, 3, 2048), (BFLOAT16, 4, 2048)],
    ids=str,
)
def test_the_largest_sums_do_not_overflow(target, dtype, tile, channels, monkeypatch):
    """Every channel agrees, in a flat image and in the chequers that Winograd amplifies most."""
    multiplies(target, dtype)
    signs = np.array([1, -1, -1, 1, 1, -1])
    patterns = [
        np.ones((6, 6)),
        *(np.outer(a, b) > 0 for a in (signs, signs[::-1]) for b in (signs, -signs)),
    ]
    images = np.repeat(255 * np.array(patterns)[..., None], channels, 3).astype(dtype)
    taps = np.stack([np.ones((3, 3)), -np.ones((3, 3)), np.outer([1, -1, 1], [1, -1, 1])], -1)
    ones = np.ones(channels, FLOAT32)
    x, grid = (
        (Tensor(images.shape, dtype, ones), Grid(ones, 0, 0 * ones))
        if dtype == UINT8
        else (Tensor(images.shape, dtype), None)
    )
    layer = Conv(
        x=x,
        out=Tensor((5, 4, 4, 3), FLOAT32),
        kernel=np.repeat(127 * taps[:, :, None], channels, 2).astype(FLOAT32),
        window=Window((3, 3), 1, ((0, 0), (0, 0))),
        dtype=dtype,
        grid=grid,
    )
    kernel = (
        Kernel("winograd", Type.of(dtype), (3, 3), (tile, tile))
        if tile > 1
        else Kernel("direct", Type.UINT8)
    )
    case = cases.Case([layer], {x: images}, 5e-3)
    cases.check(case, run(case, target, monkeypatch, kernel))


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
@pytest.mark.parametrize("poison", [np.nan, -np.nan, np.inf])
@pytest.mark.parametrize("kind", ["direct", "winograd", "max", "max_after_relu", "sum"])
def test_what_is_not_finite_reaches_every_output_that_reads_it(
    target, dtype, poison, kind, monkeypatch
):
    x, out, kernel = Tensor((2, 9, 9, 20), dtype), Tensor((2, 9, 9, 20), dtype), None
    images = np.ones(x.shape, dtype)
    images[1, 4, 5, 17] = poison
    if kind in ("direct", "winograd"):
        multiplies(target, dtype)
        layer = Conv(
            x=x,
            out=out,
            kernel=np.ones((3, 3, 20, 20), FLOAT32),
            window=SAME,
            dtype=dtype,
            relu=bool(np.isnan(poison)),
        )
        kernel = Kernel(kind, Type.of(dtype), *[(3, 3), (4, 4)] * (kind == "winograd"))
    else:
        layer = Pool(x=x, out=out, kind=kind[:3], window=SAME, relu=kind != "max_after_relu")
    (result,) = run(
        cases.Case([layer], {x: images}, 0, kind == "max_after_relu"), target, monkeypatch, kernel
    )
    finite = np.isfinite(result.astype(FLOAT32))
    assert finite[0].all() and not finite[1, 3:6, 4:7, 17].any()
