"""Pools. With a window of one pixel, a sum is any element-wise layer."""

from functools import reduce
from operator import add

from ....ops.normalisation import RESPONSE_GAIN, RESPONSE_WINDOW
from ..builder import F32, Value, Variable, Vector, constant, loop, maximum, minimum, where
from ..program import TABLE_ROW, Kernel, Output
from ..target import ROWS
from ..vectors import STORAGE, fill, first_lanes, sqrt, unsigned_maximum
from .epilogue import finish
from .task import Addresses, Task, read_record


def pool(task: Task, kernel: Kernel) -> None:
    """A sum or a maximum in float32, times each output pixel's own gain."""
    step, target = task.step, task.target
    lanes, size = target.lanes, target.vector_bytes
    sums, table = task.allocate(ROWS * target.panel * size), Addresses(task)
    neutral = constant(0 if kernel.kind == "sum" else float("-inf"), Vector(F32, lanes))
    area = step.output_height * step.output_width
    for first in loop(task.count, 0, ROWS):
        inputs, pixels = table.inputs(first), table.outputs(first)
        places = [(pixels + 8 * i).load() % area for i in range(ROWS)]
        gains = [(task.address(step.scales) + 4 * place).load(F32) for place in places]
        for start, count in task.panels():
            for v in loop(count):
                offset = (start + v) * (lanes * kernel.input.size)
                totals = [Variable(neutral) for _ in range(ROWS)]
                for used in first_lanes(target, step.depth - (start + v) * lanes):
                    for tap in loop(table.taps):
                        for i, total in enumerate(totals):
                            x = used.read(
                                (inputs + tap * TABLE_ROW + 8 * i).load() + offset, kernel.input
                            )
                            greater = where(x.equals(x), maximum(total.get(), x), x)  # NaN wins
                            total.set(total.get() + x if kernel.kind == "sum" else greater)
                for i, total in enumerate(totals):
                    (sums + (i * target.panel + v) * size).store(total.get() * gains[i])
            finish(task, sums, start, count, pixels)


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


def max_after_relu(task: Task, kernel: Kernel) -> None:
    """Numbers from 0 up sort as their bits do, and NaN sorts above them, so nothing is converted.

    A tile is a row of the output.
    """
    step, size, element = task.step, kernel.input.size, STORAGE[kernel.input]
    lanes = task.target.vector_bytes // size
    output = read_record(Output, task.address(step.outputs))

    def clamped(first: Value, count: int, limit: Value) -> list[Value]:
        """A pixel that is counted twice changes no maximum."""
        return [minimum(maximum(first + i, 0), limit - 1) for i in range(count)]

    for row in loop(task.first + task.count, task.first):
        image, top = row // step.output_height, row % step.output_height * step.stride - step.top
        ys = clamped(top, kernel.window[0], step.height)
        starts = [(image * step.height + y) * step.width for y in ys]
        rows = [task.address(step.input) + start * step.input_stride for start in starts]
        out = task.address(output.place) + row * step.output_width * output.stride
        for x in loop(step.output_width):
            columns = clamped(x * step.stride - step.left, kernel.window[1], step.width)
            taps = [start + column * step.input_stride for start in rows for column in columns]
            for channel in loop(step.depth, 0, lanes):
                for used in first_lanes(task.target, step.depth - channel, lanes):
                    values = (used.load(tap + channel * size, element) for tap in taps)
                    greatest = reduce(unsigned_maximum, values)
                    used.store(out + x * output.stride + channel * size, greatest)
