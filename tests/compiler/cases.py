"""Random layers, and what `lax` makes of them."""

from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from numpy.lib.stride_tricks import sliding_window_view

from flax_inception.compiler.cpu import convolutions, operations
from flax_inception.compiler.cpu.region import Region
from flax_inception.compiler.graph import BFLOAT16, FLOAT32, UINT8, Conv, Grid, Layer, Pool, Tensor
from flax_inception.layers.window import LAYOUT, POINT, Window

CHANNELS = (1, 2, 3, 5, 8, 15, 16, 17, 24, 33, 64, 70)
# XLA's optimiser would take most of these tests' time.
QUICK = {"xla_backend_optimization_level": 0}


class Case(NamedTuple):
    nodes: list
    arrays: dict  # by input tensor
    tolerance: float  # as a share of the largest sum
    nonnegative: bool = False


def values(rng, tensor, nonnegative=False):
    if tensor.dtype == UINT8:
        return rng.integers(0, 256, tensor.shape, np.uint8)
    x = rng.normal(size=tensor.shape)
    return (abs(x) if nonnegative else x).astype(tensor.dtype)


def tensor(rng, shape, dtype):
    scale = rng.uniform(0.01, 0.02, shape[3]).astype(FLOAT32) if dtype == UINT8 else None
    return Tensor(tuple(map(int, shape)), dtype, scale)


def geometry(rng, size=None, stride=None):
    """An input's shape and a window over it. A third of the grids are 1x1 or nearly."""
    size = size or tuple(rng.choice([1, 1, 2, 3, 3, 5, 7], 2).tolist())
    padding = tuple(tuple(rng.integers(0, span, 2).tolist()) for span in size)
    window = Window(size, stride or int(rng.integers(1, 4)), padding)
    least = [max(span - sum(sides), 1) for span, sides in zip(size, padding, strict=True)]
    height, width = least + rng.integers(0, rng.choice([1, 6, 20]), 2)
    return tuple(map(int, (rng.choice([1, 2, 5]), height, width, rng.choice(CHANNELS)))), window


def epilogue(rng, x, window, features):
    shape = (x.shape[0], *window.output(x.shape), features)
    out = tensor(rng, shape, [FLOAT32, FLOAT32, BFLOAT16, UINT8][rng.integers(4)])
    adds = out.dtype != UINT8 and rng.random() < 0.4
    return {
        "x": x,
        "out": out,
        "gain": rng.normal(size=rng.choice([1, features])).astype(FLOAT32),
        "bias": rng.normal(size=features).astype(FLOAT32) if rng.random() < 0.7 else None,
        "residual": tensor(rng, shape, [FLOAT32, BFLOAT16][rng.integers(2)]) if adds else None,
        "relu": out.dtype == UINT8 or bool(rng.integers(2)),
    }


def conv(rng, x, window, dtype):
    """Its kernel needs no rounding in any type, so that the answer is sharp."""
    features, channels, grid = int(rng.choice([*CHANNELS, 130])), x.shape[3], None
    kernel = rng.integers(-127, 128, (*window.size, channels, features)).astype(FLOAT32)
    kernel[0, 0, 0] = 127
    kernel /= 2 ** round(np.log2(70 * np.sqrt(kernel[..., 0].size)))
    if dtype == UINT8:
        scale = np.full(channels, 1 / 32, FLOAT32) if x.scale is None else x.scale
        grid = Grid(scale, 100 * (x.scale is None), np.zeros(channels, FLOAT32))
        kernel /= 64 * scale[:, None]
    return Conv(
        kernel=kernel, window=window, dtype=dtype, grid=grid, **epilogue(rng, x, window, features)
    )


def case_of(rng, nodes, tolerance, nonnegative=False):
    made = {node.out for node in nodes}
    inputs = {t: None for node in nodes for t in node.inputs if t not in made}
    return Case(nodes, {t: values(rng, t, nonnegative) for t in inputs}, tolerance, nonnegative)


def direct_case(rng, dtype):
    """One to three convolutions of one input, which merge if they are 1x1."""
    shape, window = geometry(rng, *[(1, 1), 1] if rng.random() < 0.3 else [])
    x = tensor(rng, shape, [dtype, dtype, FLOAT32, BFLOAT16][rng.integers(4)])
    count = rng.integers(1, 4) if window.size == (1, 1) else 1
    return case_of(rng, [conv(rng, x, window, dtype) for _ in range(count)], 2e-6)


def winograd_case(rng, dtype, size):
    shape, window = geometry(rng, size, 1)
    layer = conv(rng, tensor(rng, shape, dtype), window, dtype)
    return case_of(rng, [layer], {FLOAT32: 3e-5, BFLOAT16: 4e-3, UINT8: 3e-3}[dtype])


def pool_case(rng, dtype):
    shape, window = geometry(rng)
    x, kind = (
        tensor(rng, shape, dtype),
        rng.choice(["max", "sum", "bare", "plain", "response_norm"]),
    )
    size = window.output(shape)
    if kind == "bare":
        out = Tensor((x.shape[0], *size, x.shape[3]), dtype, x.scale)
        return case_of(rng, [Pool(x=x, out=out, kind="max", window=window)], 0, nonnegative=True)
    if kind == "response_norm" and dtype != UINT8:
        case = case_of(
            rng,
            [Pool(kind="response_norm", window=POINT, **epilogue(rng, x, POINT, x.shape[3]))],
            2e-6,
        )
        return case._replace(arrays={t: a * a.dtype.type(128) for t, a in case.arrays.items()})
    if kind in ("plain", "response_norm"):
        return case_of(rng, [Layer(**epilogue(rng, x, POINT, x.shape[3]))], 1e-6)
    gains = rng.uniform(0.1, 1, size).astype(FLOAT32) if kind == "sum" else None
    return case_of(
        rng,
        [
            Pool(
                kind=str(kind),
                window=window,
                pixel_gain=gains,
                **epilogue(rng, x, window, x.shape[3]),
            )
        ],
        2e-6,
    )


def region_of(case, target, monkeypatch=None, kernel=None):
    if kernel:
        monkeypatch.setattr(convolutions, "choose_kernel", lambda *_: kernel)
    region = Region(
        target,
        set(case.arrays) if case.nonnegative else set(),
        list(case.arrays),
        [node.out for node in case.nodes],
    )
    operations.add(region, case.nodes)
    return region


def _real(tensor, array):
    return array.astype(np.float64) * (1 if tensor.scale is None else tensor.scale)


def _sums(layer, array):
    """In float64, from the input as the layer's own type holds it."""
    x, window = _real(layer.x, array), getattr(layer, "window", None)
    if isinstance(layer, Conv):
        if layer.grid and layer.x.scale is None:
            scale, zero, _ = layer.grid
            x = (np.rint(x / scale + zero).clip(0, 255) - zero) * scale
        elif not layer.grid:
            x = x.astype(layer.dtype).astype(np.float64)
        function = lambda x: lax.conv_general_dilated(  # noqa: E731
            x,
            layer.kernel.astype(np.float64),
            (window.stride,) * 2,
            window.padding,
            dimension_numbers=LAYOUT,
        )
    elif getattr(layer, "kind", None) == "response_norm":
        energy = sliding_window_view(np.pad(x**2, [(0, 0)] * 3 + [(2, 2)]), 5, 3).mean(-1)
        return x / (1 + 1e-4 * energy) ** 0.75
    elif window:
        start, combine = (-np.inf, lax.max) if layer.kind == "max" else (0.0, lax.add)
        sizes = (
            (1, *window.size, 1),
            (1, window.stride, window.stride, 1),
            ((0, 0), *window.padding, (0, 0)),
        )
        function = lambda x: lax.reduce_window(x, start, combine, *sizes)  # noqa: E731
    else:
        return x
    with jax.enable_x64():
        y = np.asarray(jax.jit(function, compiler_options=QUICK)(x))
    gains = getattr(layer, "pixel_gain", None)
    return y if gains is None else y * gains[..., None]


def check(case, results):
    for layer, result in zip(case.nodes, results, strict=True):
        gain, sums = 1 if layer.gain is None else layer.gain, _sums(layer, case.arrays[layer.x])
        expected = sums * gain + (0 if layer.bias is None else layer.bias)
        expected += _real(layer.residual, case.arrays[layer.residual]) if layer.residual else 0
        allowed = case.tolerance * (abs(sums).max() * np.abs(gain).max() + abs(expected).max())
        expected = np.maximum(expected, 0) if layer.relu else expected
        if layer.out.scale is not None:
            expected, allowed = (
                expected.clip(0, 255 * layer.out.scale),
                allowed + 0.5001 * layer.out.scale,
            )
        elif layer.out.dtype == BFLOAT16:
            allowed = allowed + abs(expected) * 2**-8
        assert (abs(_real(layer.out, result) - expected) <= allowed).all(), layer
