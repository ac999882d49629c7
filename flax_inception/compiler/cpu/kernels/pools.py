"""Pools. With a window of one pixel, a sum is any element-wise layer."""

from ..builder import F32, Value, Variable, Vector, constant, loop, maximum, when, where
from ..program import TABLE_ROW, Kernel
from ..target import ROWS
from ..vectors import first_lanes, prefetch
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
