"""Each kernel's time in a network, on one core, beside the time that its products alone would take.

python benchmarks/layers.py NETWORK [--precision P] [--batch N] [--each]
"""

import argparse
import ctypes
import math
import time
from collections import defaultdict
from unittest import mock

import jax
import numpy as np

import flax_inception as fi
from flax_inception.compiler import lowering
from flax_inception.compiler.cpu import backend, operations
from flax_inception.compiler.cpu.kernels.winograd import factors, point_count
from flax_inception.compiler.cpu.library import library
from flax_inception.compiler.cpu.program import Header, Step, ceil_div, size_of
from flax_inception.compiler.cpu.region import Region
from flax_inception.compiler.cpu.table import Table, build_table
from flax_inception.compiler.cpu.target import current
from flax_inception.compiler.graph import FLOAT32, Conv, Tensor
from flax_inception.layers.window import POINT

KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)


def regions(name, precision, batch):
    """What `model.compile` hands to the kernels, for seeded weights."""
    module = fi.create(name)
    halves = (0.5,) * module.channels
    preprocessing = fi.Preprocessing(module.image_size, mean=halves, std=halves)
    rng = np.random.default_rng(0)
    images = rng.uniform(-1, 1, (batch, *preprocessing.shape)).astype(np.float32)

    def fill(leaf):
        noise = rng.standard_normal(leaf.shape, np.float32)
        return noise / np.float32(np.sqrt(noise[..., 0].size)) if leaf.ndim > 1 else 1 + noise / 9

    variables = jax.tree.map(fill, jax.eval_shape(module.init, jax.random.key(0), images))
    model = fi.Model(module, variables, preprocessing, tuple(map(str, range(module.num_classes))))
    run = model.compile(precision, images[:1] if precision == "int8" else None)
    lowering.backend("cpu")  # its self-test is no part of the network
    with mock.patch.object(backend, "call", wraps=backend.call) as call:
        run(images)
    return [each.args[0] for each in call.call_args_list]


def aligned(size):
    raw = np.zeros(size + 2**21, np.uint8)
    return raw[-raw.ctypes.data % 2**21 :]


def step_times(region, rounds):
    """Each step's operation and least seconds, in one thread's run of the whole program."""
    kernels, steps, make = library(region.target), [], Table.step
    with mock.patch.object(Table, "step", lambda *a: steps.append(a[1]) or make(*a)):
        table = build_table(region, kernels.slot, threads=1)
    header, rng = Header(*table[: len(Header._fields)].tolist()), np.random.default_rng(0)
    buffers = [
        *[aligned(header.group_scratch)] * 2,
        table,
        np.asarray(jax.device_put(region.all_constants())),
        *map(np.asarray, region.weights),
        *(rng.uniform(-1, 1, t.shape).astype(t.dtype) for t in region.inputs + region.outputs),
    ]
    addresses, workspace = np.array([b.ctypes.data for b in buffers]), aligned(header.workspace)
    rest, calls = (addresses.ctypes.data, workspace.ctypes.data), []
    for offset in range(header.group_steps, header.shared_steps, size_of(Step)):
        step = Step(*table[offset // 8 :][: len(Step._fields)].tolist())
        calls.append(
            (KERNEL(kernels.addresses[step.kernel]), table.ctypes.data + offset, step.tasks)
        )
    times = np.zeros((rounds, len(calls)))
    for row in times:
        for number, (kernel, step, tasks) in enumerate(calls):
            start = time.perf_counter()
            for task in range(tasks):
                kernel(step, task, *rest)
            row[number] = time.perf_counter() - start
    return zip(steps, np.median(times, 0) * header.groups, strict=False)


def products(op):
    """The instructions that multiply, for one image."""
    if op.weights is None:
        return 0
    tiled = op.kernel.kind == "winograd"
    taps = point_count(op.kernel) if tiled else math.prod(op.window.size)
    depth = ceil_div(op.depth * (factors(op.kernel) if tiled else op.kernel.input).size, 4)
    return math.prod(map(ceil_div, op.size, op.kernel.tile)) * taps * depth * op.vectors


def peak_rate():
    """Products a second, in a layer so deep and small that it does nothing else."""
    x, out = Tensor((1, 48, 1, 1024), FLOAT32), Tensor((1, 48, 1, 64), FLOAT32)
    region, kernel = Region(current(), set(), [x], [out]), np.ones((1, 1, 1024, 64), FLOAT32)
    operations.add(region, [Conv(x=x, out=out, kernel=kernel, window=POINT, dtype=FLOAT32)])
    ((op, seconds),) = step_times(region, 300)
    return products(op) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("network")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--each", action="store_true", help="a row for each layer, not each kind")
    arguments = parser.parse_args()
    seconds = defaultdict(float)
    for region in regions(arguments.network, arguments.precision, arguments.batch):
        for op, least in step_times(region, arguments.rounds):
            seconds[op] += least / arguments.batch
    peak, rows = peak_rate(), defaultdict(lambda: np.zeros(2))
    for op, least in seconds.items():
        name = f"{op.kernel.kind} {op.window.size[0]}x{op.window.size[1]}"
        if arguments.each:
            features = sum(result.tensor.shape[3] for result in op.results)
            name += f" tile {op.kernel.tile}, {op.depth} to {features} at {op.size}"
        rows[name] += 1e3 * least, 1e3 * products(op) / peak
    print("| kernel | ms an image | its products at the peak rate | share |\n|---|--:|--:|--:|")
    for name, (taken, least) in [*rows.items(), ("all", sum(rows.values()))]:
        print(f"| {name} | {taken:.3f} | {least:.3f} | {least / taken:.0%} |")


if __name__ == "__main__":
    main()
