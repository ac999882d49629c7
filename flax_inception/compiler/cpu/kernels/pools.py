"""Pools. With a window of one pixel, a sum is any element-wise layer."""

from functools import reduce
from operator import add

from ....layers.normalisation import RESPONSE_GAIN, RESPONSE_WINDOW
from ..builder import (
    F32,
    Value,
    Variable,
    Vector,
    constant,
    loop,
    maximum,
    when,
    where,
)
from ..program import TABLE_ROW, Kernel
from ..target import ROWS
from ..vectors import fill, first_lanes, prefetch, sqrt
from .epilogue import finish
from .task import Addresses, Task


def pool(task: Task, kernel: Kernel) -> None:
    """A sum or a maximum in float32, times each output pixel's own gain if there are any."""
    step, target = task.step, task.target
    lanes, size = target.lanes, target.vector_bytes
    sums, table = task.allocate(ROWS * target.panel * size), Addresses(task)
    neutral = constant(0 if kernel.kind == "sum" else float("-inf"), Vector(F32, lanes))
    for first in loop(task.count, 0, ROWS):
        inputs, pixels = table.inputs(first), table.outputs(first)
        gains = _pixel_gains(task, pixels)
        for start, count in task.panels():
            for v in loop(count):
                offset = (start + v) * (lanes * kernel.input.size)
                totals = [Variable(neutral) for _ in range(ROWS)]
                for used in first_lanes(target, step.depth - (start + v) * lanes):
                    for tap in loop(table.taps):
                        for i, total in enumerate(totals):
                            pixel = (inputs + tap * TABLE_ROW + 8 * i).load()
                            x = used.read(pixel + offset, kernel.input)
                            prefetch(pixel + offset + 2 * ROWS * step.input_stride)
                            greater = where(x.is_nan(), x, maximum(total.get(), x))
                            total.set(total.get() + x if kernel.kind == "sum" else greater)
                for i, total in enumerate(totals):
                    (sums + (i * target.panel + v) * size).store(total.get() * gains[i])
            finish(task, sums, start, count, pixels)


def _pixel_gains(task: Task, pixels: Value) -> list[Value]:
    step, gains = task.step, [Variable(constant(1, F32)) for _ in range(ROWS)]
    with when(step.scales > 0):
        for i, gain in enumerate(gains):
            pixel = (pixels + 8 * i).load() % step.next_image
            gain.set((task.address(step.scales) + 4 * pixel).load(F32))
    return [gain.get() for gain in gains]


def response_norm(task: Task, kernel: Kernel) -> None:
    """`x / (1 + gain * energy) ** 0.75`, where the energy is that of the neighbouring channels."""
    step, target, reach = task.step, task.target, RESPONSE_WINDOW // 2
    lanes, size, floats = target.lanes, target.vector_bytes, Vector(F32, target.lanes)
    results, table = task.allocate(ROWS * target.panel * size), Addresses(task)
    length = (step.vectors + 2) * size  # of one pixel, between two vectors of zeros
    copies = task.allocate(ROWS * length)
    fill(copies, constant(0), ROWS * length)
    for first in loop(task.count, 0, ROWS):
        for i in loop(ROWS):
            pixel = (table.inputs(first) + 8 * i).load()
            for v in loop(step.vectors):
                for used in first_lanes(target, step.depth - v * lanes):
                    x = used.read(pixel + v * (lanes * kernel.input.size), kernel.input)
                    (copies + i * length + (v + 1) * size).store(x)
        for start, count in task.panels():
            for i in loop(ROWS):
                for v in loop(count):
                    middle = copies + i * length + (start + v + 1) * size
                    near = [(middle + 4 * j).load(floats) for j in range(-reach, reach + 1)]
                    root = sqrt(reduce(add, (x * x for x in near)) * RESPONSE_GAIN + 1)
                    y = near[reach] / (root * sqrt(root))
                    (results + (i * target.panel + v) * size).store(y)
            finish(task, results, start, count, table.outputs(first))
