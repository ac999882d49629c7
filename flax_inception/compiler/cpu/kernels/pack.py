"""Packing weights that are not known until the call. XLA would take longer over it than the network
does. The source is float32 [taps, rows, K] at `input`, and `packing`'s layout goes to `weights`."""

import math
from collections.abc import Iterator

from ..builder import (
    F32,
    I32,
    Value,
    Variable,
    Vector,
    constant,
    loop,
    maximum,
    minimum,
    strided,
    when,
)
from ..program import Kernel, Type, ceil_div
from ..vectors import (
    first_lanes,
    lane_sums,
    narrow,
    prefetch,
    sqrt,
    store_in_word,
    transposed,
)
from .task import Task
from .winograd import KERNEL_NORM, both_ways, matrices, point_count, point_norms

AHEAD = 8  # rows


def pack(task: Task, kernel: Kernel) -> None:
    """A tile is a row."""
    for row in loop(task.end, task.first):
        for v in loop(task.stop, task.start):
            for values in _points(task, kernel, row, v):
                places = strided(*_place(task, kernel, row, v), len(values))
                for place, value in zip(places, values, strict=True):
                    store_in_word(place, narrow(task.target, value, kernel.input), row)


def point_scales(task: Task, kernel: Kernel) -> None:
    """What `packing.point_scales` gives, but for a common factor in the gains."""
    step, lanes, out = task.step, task.target.lanes, task.address(task.step.weights)
    with when(task.first.equals(0)):
        for point, norm in enumerate(point_norms(kernel)):
            (out + 4 * point).store(constant(norm, F32))
    for row in loop(task.end, task.first):
        total = Variable(constant(1e-12, Vector(F32, lanes)))
        for tap in loop(math.prod(kernel.window)):
            source = task.address(step.input) + (tap * step.tiles + row) * step.input_stride
            for column in loop(step.depth, 0, lanes):
                prefetch(source + 4 * column + step.input_stride)
                for used in first_lanes(task.target, step.depth - column):
                    value = used.read(source + 4 * column, Type.FLOAT32)
                    total.set(total.get() + maximum(value, -value))
        (out + 4 * (point_count(kernel) + row)).store(
            lane_sums([total.get()]).shuffle(total.get(), [0])
        )


def pack_int16(task: Task, kernel: Kernel) -> None:
    """As `pack_winograd` scales them. Each column's unit, times the layer's gain, becomes the gain
    of the convolution's output. A task has all the rows of some columns."""
    step, target, points = task.step, task.target, point_count(kernel)
    size, floats = target.vector_bytes, Vector(F32, target.lanes)
    at_a_point = (step.tiles + 1) * size
    wide, scales = task.allocate(points * at_a_point), task.address(step.scales)
    output = task.output()
    for v in loop(task.stop, task.start):
        for row in loop(step.tiles):
            gain = constant(1, F32) / (scales + 4 * (points + row)).load(F32)
            for values in _points(task, kernel, row, v, gain):
                for place, value in zip(
                    strided(wide + row * size, at_a_point, points), values, strict=True
                ):
                    place.store(value)

        unit = Variable(constant(1e-30, floats))
        for point in loop(points):
            squares, greatest = Variable(constant(0, floats)), Variable(constant(0, floats))
            for row in loop(step.tiles):
                value = (wide + point * at_a_point + row * size).load(floats)
                squares.set(squares.get() + value * value)
                greatest.set(maximum(greatest.get(), value * value))
            least = sqrt(maximum(squares.get() * KERNEL_NORM**-2, greatest.get() * 32767**-2))
            least /= (scales + 4 * point).load(F32)
            unit.set(maximum(unit.get(), least) + least * 0)  # a NaN lives on in the unit
        gain = (task.address(output.gain) + v * size).load(floats)
        (task.address(output.place) + v * size).store(unit.get() * gain)

        for point in loop(points):
            factor = constant(1, floats) / (unit.get() * (scales + 4 * point).load(F32))
            first, stride = _place(task, kernel, constant(0), v)
            for row in loop(step.tiles):
                value = (wide + point * at_a_point + row * size).load(floats) * factor
                place = first + point * stride + (row >> 1) * step.panel * size
                store_in_word(place, narrow(target, value, Type.INT16), row)


def transpose(task: Task, kernel: Kernel) -> None:
    """From [taps, height, width] to [tiles, width, height]. `scales` has each tile's tap."""
    step, lanes = task.step, task.target.lanes
    tap, size = (task.address(step.scales) + 8 * task.first).load(), 4 * step.height * step.width
    source, out = (
        task.address(step.input) + tap * size,
        task.address(step.weights) + task.first * size,
    )
    for top in loop(task.stop * lanes, task.start * lanes, lanes):
        for left in loop(step.width, 0, lanes):
            # Past the edge, the last row and column are taken again.
            rows = [minimum(top + i, step.height - 1) for i in range(lanes)]
            addresses = [source + 4 * (row * step.width + left) for row in rows]
            for across in first_lanes(task.target, step.width - left):
                for address in addresses:
                    prefetch(address + 4 * lanes * step.width)
                square = transposed([across.load(address, I32) for address in addresses])
                for down in first_lanes(task.target, step.height - top):
                    for i, values in reversed(list(enumerate(square))):
                        column = minimum(left + i, step.width - 1)
                        down.store(out + 4 * (column * step.height + top), values)


def _points(
    task: Task, kernel: Kernel, row: Value, v: Value, gain: Value | None = None
) -> Iterator[list[Value]]:
    """One vector of one row, at each of Winograd's points."""
    step = task.step
    source = task.address(step.input) + row * step.input_stride + v * task.target.vector_bytes
    for used in first_lanes(task.target, step.depth - v * task.target.lanes):
        values = []
        for tap in strided(source, step.tiles * step.input_stride, math.prod(kernel.window)):
            prefetch(tap + AHEAD * step.input_stride)
            value = used.read(tap, Type.FLOAT32)
            values.append(value if gain is None else value * gain)
        yield both_ways([each.kernel for each in matrices(kernel)], values)


def _place(task: Task, kernel: Kernel, row: Value, v: Value) -> tuple[Value, Value]:
    """Where that vector's word lies at the first point, and the bytes from point to point."""
    step, size, group = task.step, task.target.vector_bytes, 4 // kernel.input.size
    at_a_point = ceil_div(step.tiles, group) * step.panel * size
    panel = task.address(step.weights) + v // step.panel * point_count(kernel) * at_a_point
    return panel + (row // group * step.panel + v % step.panel) * size, at_a_point
