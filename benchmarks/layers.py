"""Each kernel's time in a network, on one core, beside the time that its products alone would take.

python benchmarks/layers.py NETWORK [--precision P] [--batch N] [--train] [--each]
"""

import argparse
import ctypes
import math
import time
from collections import defaultdict
from unittest import mock

import jax
import numpy as np
import optax

import flax_inception as fi
from flax_inception.compiler import lowering
from flax_inception.compiler.cpu import backend, operations
from flax_inception.compiler.cpu.library import library
from flax_inception.compiler.cpu.program import Header, Step, ceil_div, size_of
from flax_inception.compiler.cpu.region import Region
from flax_inception.compiler.cpu.table import build_table
from flax_inception.compiler.cpu.target import current
from flax_inception.compiler.graph import FLOAT32, Conv, Tensor
from flax_inception.layers.window import POINT

KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)


def regions(name, precision, batch, train):
    """What `model.compile`, or a train step, hands to the kernels."""
    module = fi.create(name)
    module = module.clone(aux_heads=True) if train and hasattr(module, "aux_heads") else module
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
        if train:
            state = fi.TrainState.create(module, variables, optax.sgd(0.1))
            jax.jit(fi.train_step).lower(state, (images.astype(precision), np.zeros(batch, int)))
        else:
            run(images)
    return [each.args[0] for each in call.call_args_list]


def aligned(size):
    raw = np.zeros(size + 2**22, np.uint8)
    return raw[-raw.ctypes.data % 2**21 :]


def noise(like):
    size = math.prod(like.shape)
    array = aligned(size * like.dtype.itemsize).view(like.dtype)[:size]
    array[:] = np.resize(np.random.default_rng(0).uniform(0.1, 1, 9973).astype(like.dtype), size)
    return array


def step_times(region, rounds):
    """Each step's kernel, record and seconds, in one thread's run of the whole program."""
    kernels, kinds = library(region.target), {}
    table = build_table(region, lambda k: kinds.setdefault(k, kernels.slot(k)), threads=1)
    header, kinds = Header(*table[: len(Header._fields)].tolist()), {n: k for k, n in kinds.items()}
    constants = jax.ShapeDtypeStruct((sum(each.size for each in region.constants),), FLOAT32)
    buffers = [
        *[aligned(header.group_scratch + header.shared_scratch)] * 2,
        table,
        *map(noise, [constants, *region.weights, *region.inputs, *region.outputs]),
    ]
    addresses, workspace = np.array([b.ctypes.data for b in buffers]), aligned(header.workspace)
    offsets = range(header.group_steps, header.end, size_of(Step))
    steps = [Step(*table[offset // 8 :][: len(Step._fields)].tolist()) for offset in offsets]
    times = np.zeros((rounds, len(steps)))
    for row in times:
        for number, (offset, step) in enumerate(zip(offsets, steps, strict=True)):
            kernel, record = KERNEL(kernels.addresses[step.kernel]), table.ctypes.data + offset
            rest = addresses.ctypes.data, workspace.ctypes.data, kernels.addresses[step.microkernel]
            start = time.perf_counter()
            for task in range(step.tasks):
                kernel(record, task, *rest)
            row[number] = time.perf_counter() - start
    for offset, step, seconds in zip(offsets, steps, np.median(times, 0), strict=True):
        repeats = header.groups if offset < header.shared_steps else 1
        yield kinds[step.kernel], step, repeats * np.array([seconds, products(kinds, step)])


def products(kinds, step):
    """The instructions that multiply."""
    kernel = kinds[step.kernel]
    if kernel.kind not in ("direct", "winograd", "kernel_gradient"):
        return 0
    size = kinds[step.microkernel].input.size
    taps = step.window_height * step.window_width
    return step.tiles * taps * ceil_div(step.depth * size, 4) * step.vectors


def peak_rate():
    """Products a second, in a layer so deep and small that it does nothing else."""
    x, out = Tensor((1, 48, 1, 1024), FLOAT32), Tensor((1, 48, 1, 64), FLOAT32)
    region, kernel = Region(current(), set(), [x], [out]), np.ones((1, 1, 1024, 64), FLOAT32)
    operations.add(region, [Conv(x=x, out=out, kernel=kernel, window=POINT, dtype=FLOAT32)])
    ((_, _, (seconds, count)),) = step_times(region, 300)
    return count / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("network")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--train", action="store_true", help="a train step, and not inference")
    parser.add_argument("--each", action="store_true", help="a row for each layer, not each kind")
    arguments = parser.parse_args()
    found = regions(arguments.network, arguments.precision, arguments.batch, arguments.train)
    peak, rows = peak_rate(), defaultdict(lambda: np.zeros(2))
    for region in found:
        for kernel, step, spent in step_times(region, arguments.rounds):
            name = kernel.kind
            if spent[1]:
                taps = step.window_height * step.window_width
                name += ", tiles" if kernel.tile != (1, 1) else ", 1x1" if taps == 1 else ", other"
            if arguments.each:
                name += f" {kernel.window} tile {kernel.tile}, {step.depth} to {step.vectors}"
                name += f" vectors at {step.output_height}x{step.output_width}"
            rows[name] += 1e3 * spent / (1, peak) / arguments.batch
    print("| kernel | ms an image | its products at the peak rate | share |\n|---|--:|--:|--:|")
    for name, (taken, least) in [*rows.items(), ("all", sum(rows.values()))]:
        print(f"| {name} | {taken:.3f} | {least:.3f} | {least / taken:.0%} |")


if __name__ == "__main__":
    main()
