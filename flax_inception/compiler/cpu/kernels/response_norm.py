"""Local response normalisation, `x * base ** -0.75`, and its gradient. A tile is a pixel.

The base is `1 + gain * energy`, where the energy is that of the neighbouring channels.
"""

from collections.abc import Iterator
from functools import reduce
from operator import add

from ....layers.normalisation import RESPONSE_GAIN, RESPONSE_WINDOW
from ..builder import F32, Value, Vector, constant, loop
from ..program import Kernel, Type
from ..target import ROWS
from ..vectors import AHEAD, Lanes, fill, first_lanes, narrow, prefetch, sqrt
from .epilogue import finish
from .task import Addresses, Task


class Pixels:
    """The channels of a few pixels in float32, each between two vectors of zeros."""

    def __init__(self, task: Task, count: int) -> None:
        self._task, self._length = task, (task.step.vectors + 2) * task.target.vector_bytes
        self._start = task.allocate(count * self._length)
        fill(self._start, constant(0), count * self._length)

    def address(self, i: Value | int, v: Value) -> Value:
        return self._start + i * self._length + (v + 1) * self._task.target.vector_bytes

    def load(self, i: Value | int, v: Value) -> Value:
        return self.address(i, v).load(Vector(F32, self._task.target.lanes))

    def read(self, i: Value | int, pixel: Value, stored: Type) -> None:
        for v, offset, used in _vectors(self._task):
            prefetch(pixel + offset * stored.size + AHEAD)
            self.address(i, v).store(used.read(pixel + offset * stored.size, stored))

    def neighbours(self, i: Value | int, v: Value) -> list[Value]:
        """The vector, shifted to each place of the window."""
        before, own, after = (self.load(i, v + shift) for shift in (-1, 0, 1))
        lanes, reach = self._task.target.lanes, RESPONSE_WINDOW // 2
        lower = (before.shuffle(own, range(lanes - j, 2 * lanes - j)) for j in range(1, reach + 1))
        return [*lower, *(own.shuffle(after, range(j, lanes + j)) for j in range(reach + 1))]

    def base(self, i: Value | int, v: Value) -> Value:
        return reduce(add, (x * x for x in self.neighbours(i, v))) * RESPONSE_GAIN + 1


def response_norm(task: Task, kernel: Kernel) -> None:
    panel, size = task.target.panel, task.target.vector_bytes
    results, table, x = task.allocate(ROWS * panel * size), Addresses(task), Pixels(task, ROWS)
    for first in loop(task.count, 0, ROWS):
        for i in loop(ROWS):
            x.read(i, (table.inputs(first) + 8 * i).load(), kernel.input)
        for start, count in task.panels():
            for i in loop(ROWS):
                for v in loop(count):
                    y = _damped(x.load(i, start + v), x.base(i, start + v))
                    (results + (i * panel + v) * size).store(y)
            finish(task, results, start, count, table.outputs(first))


def response_norm_gradient(task: Task, kernel: Kernel) -> None:
    """A channel reaches its own output directly, and its neighbours' through their bases."""
    source, (gradient, out), stored = task.input(), task.operands(2), kernel.types[1]
    x, direct, by_base = (Pixels(task, 1) for _ in range(3))
    for pixel in loop(task.end, task.first):
        x.read(0, source.place + pixel * source.stride, kernel.input)
        direct.read(0, gradient.place + pixel * gradient.stride, kernel.types[0])
        for v in loop(task.step.vectors):
            g = _damped(direct.load(0, v), base := x.base(0, v))
            direct.address(0, v).store(g)
            by_base.address(0, v).store(g * x.load(0, v) / base)
        for v, offset, used in _vectors(task):
            through_bases = reduce(add, by_base.neighbours(0, v)) * (-1.5 * RESPONSE_GAIN)
            g = direct.load(0, v) + x.load(0, v) * through_bases
            address = out.place + pixel * out.stride + offset * stored.size
            used.store(address, narrow(task.target, g, stored))


def _damped(x: Value, base: Value) -> Value:
    root = sqrt(base)
    return x / (root * sqrt(root))


def _vectors(task: Task) -> Iterator[tuple[Value, Value, Lanes]]:
    """Each vector of a pixel, its first channel, and those of its lanes that hold one."""
    for v in loop(task.step.vectors):
        channel = v * task.target.lanes
        for used in first_lanes(task.target, task.step.depth - channel):
            yield v, channel, used
