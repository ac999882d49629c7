"""Batch norm's passes, and the gradients of a ReLU and a bias. A tile is a pixel.

A kernel that sums over the pixels leaves each task's sums at `weights`, and `combine` adds those up
in a fixed order. So the result does not depend on which thread took which task.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..builder import F32, Value, Variable, Vector, constant, loop, minimum, where
from ..program import Kernel, Operand, Type
from ..vectors import Lanes, fill, first_lanes, narrow, prefetch, sqrt
from .task import Task

RUN = 16  # the pixels that one vector of channels takes at a time, with its constants in registers
MAX_SUMS = 3
SUMMING = {"moments": 2, "norm_sums": 3, "channel_sums": 1}  # with the number of their results


class Run(NamedTuple):
    """One vector of channels at a few pixels."""

    task: Task
    first: Value
    length: Value
    channel: Value
    used: Lanes

    def pixels(self) -> Iterator[Value]:
        return loop(self.first + self.length, self.first)

    def address(self, tensor: Operand, stored: Type, pixel: Value) -> Value:
        """It also fetches what the next run will want there."""
        address = tensor.place + self.channel * stored.size + pixel * tensor.stride
        prefetch(address + RUN * tensor.stride)
        return address

    def read(self, tensor: Operand, stored: Type, pixel: Value) -> Value:
        return self.used.read(self.address(tensor, stored, pixel), stored)

    def write(self, tensor: Operand, stored: Type, pixel: Value, values: Value) -> None:
        self.used.store(
            self.address(tensor, stored, pixel), narrow(self.task.target, values, stored)
        )

    def vector(self, tensor: Operand) -> Value:
        return self.used.read(tensor.place + 4 * self.channel, Type.FLOAT32)

    def zeros(self) -> Variable:
        return Variable(constant(0, Vector(F32, self.used.width)))


class Norm:
    """Batch norm's constants for a run. Both passes find the ReLU's input in the same way."""

    def __init__(self, run: Run, vectors: Sequence[Operand]) -> None:
        self.mean, variance, self.scale, self.offset = map(run.vector, vectors)
        epsilon, self.floor = (
            (run.task.address(run.task.step.scales) + i).load(F32) for i in (0, 4)
        )
        self.inverse = constant(1, variance.type) / sqrt(variance + epsilon)

    def standard(self, x: Value) -> Value:
        return (x - self.mean) * self.inverse

    def through_relu(self, standard: Value, passed: Value | None = None) -> Value:
        """The output, or else what is `passed` back through it."""
        y = standard * self.scale + self.offset
        return where(y <= self.floor, *((self.floor, y) if passed is None else (0, passed)))


def moments(task: Task, kernel: Kernel) -> None:
    """Each run's squares are taken around its own mean, so a large mean costs no digits."""
    x, partials = task.input(), _Partials(task)
    for run in _runs(task):
        total, squares = run.zeros(), run.zeros()
        for pixel in run.pixels():
            total.set(total.get() + run.read(x, kernel.input, pixel))
        mean = total.get() / run.length.to(F32)
        for pixel in run.pixels():
            deviation = run.read(x, kernel.input, pixel) - mean
            squares.set(squares.get() + deviation * deviation)
        earlier, new = partials.load(run.channel), [mean, squares.get()]
        partials.store(run.channel, _merged(earlier, run.first - task.first, new, run.length))


def normalise(task: Task, kernel: Kernel) -> None:
    x, (*vectors, out) = task.input(), task.operands(5)
    for run in _runs(task):
        norm = Norm(run, vectors)
        for pixel in run.pixels():
            y = norm.through_relu(norm.standard(run.read(x, kernel.input, pixel)))
            run.write(out, kernel.types[1], pixel, y)


def norm_sums(task: Task, kernel: Kernel) -> None:
    x, (gradient, *vectors), partials = task.input(), task.operands(5), _Partials(task)
    for run in _runs(task):
        norm, sums = Norm(run, vectors), [run.zeros() for _ in range(3)]
        for pixel in run.pixels():
            standard = norm.standard(run.read(x, kernel.input, pixel))
            g = norm.through_relu(standard, run.read(gradient, kernel.types[0], pixel))
            for total, term in zip(sums, (g, g * standard, standard), strict=True):
                total.set(total.get() + term)
        partials.add(run.channel, [total.get() for total in sums])


def norm_gradient(task: Task, kernel: Kernel) -> None:
    x, (gradient, *vectors, out) = task.input(), task.operands(9)
    for run in _runs(task):
        norm = Norm(run, vectors[:4])
        mean, slope, drift = (run.vector(each) / task.step.tiles.to(F32) for each in vectors[4:])
        shift = mean - drift * slope
        for pixel in run.pixels():
            standard = norm.standard(run.read(x, kernel.input, pixel))
            g = norm.through_relu(standard, run.read(gradient, kernel.types[0], pixel))
            g = (g - shift - standard * slope) * (norm.scale * norm.inverse)
            run.write(out, kernel.types[1], pixel, g)


def relu_gradient(task: Task, kernel: Kernel) -> None:
    y, (gradient, out) = task.input(), task.operands(2)
    for run in _runs(task):
        for pixel in run.pixels():
            g = run.read(gradient, kernel.types[0], pixel)
            run.write(
                out, kernel.types[1], pixel, where(run.read(y, kernel.input, pixel) > 0, g, 0)
            )


def channel_sums(task: Task, kernel: Kernel) -> None:
    x, partials = task.input(), _Partials(task)
    for run in _runs(task):
        total = run.zeros()
        for pixel in run.pixels():
            total.set(total.get() + run.read(x, kernel.input, pixel))
        partials.add(run.channel, [total.get()])


KERNELS = {
    kernel.__name__: kernel
    for kernel in (moments, normalise, norm_sums, norm_gradient, relu_gradient, channel_sums)
}


def combine(task: Task, kernel: Kernel) -> None:
    """Of the kernel whose name follows `combine_`. Its operands are that one's outputs."""
    step, lanes, kind = task.step, task.target.lanes, kernel.kind.removeprefix("combine_")
    outputs = task.operands(SUMMING[kind])
    for channel in loop(step.depth, 0, lanes):
        totals = [Variable(constant(0, Vector(F32, lanes))) for _ in outputs]
        for first in loop(step.tiles, 0, step.chunk):
            earlier = [total.get() for total in totals]
            new = _Partials(task, first // step.chunk).load(channel)
            both = [a + b for a, b in zip(earlier, new, strict=False)]
            if kind == "moments":
                both = _merged(earlier, first, new, minimum(step.tiles - first, step.chunk))
            for total, value in zip(totals, both, strict=True):
                total.set(value)
        if kind == "moments":
            totals[1].set(totals[1].get() / step.tiles.to(F32))
        for used in first_lanes(task.target, step.depth - channel):
            for out, total in zip(outputs, totals, strict=True):
                used.store(out.place + 4 * channel, narrow(task.target, total.get(), Type.FLOAT32))


class _Partials:
    """The sums for each channel: another task's, or this one's, which start at zero."""

    def __init__(self, task: Task, number: Value | None = None) -> None:
        self._floats, self._size = Vector(F32, task.target.lanes), task.target.vector_bytes
        length = MAX_SUMS * self._size * task.step.vectors
        own = task.first // task.step.block
        self._address = (
            task.address(task.step.weights) + (own if number is None else number) * length
        )
        if number is None:
            fill(self._address, constant(0), length)

    def load(self, channel: Value) -> list[Value]:
        return [address.load(self._floats) for address in self._addresses(channel)]

    def store(self, channel: Value, sums: Sequence[Value]) -> None:
        for address, each in zip(self._addresses(channel), sums, strict=False):
            address.store(each)

    def _addresses(self, channel: Value) -> list[Value]:
        return [self._address + 4 * MAX_SUMS * channel + i * self._size for i in range(MAX_SUMS)]

    def add(self, channel: Value, sums: Sequence[Value]) -> None:
        self.store(channel, [a + b for a, b in zip(self.load(channel), sums, strict=False)])


def _runs(task: Task) -> Iterator[Run]:
    end, depth = task.end, task.step.depth
    for first in loop(end, task.first, RUN):
        for channel in loop(depth, 0, task.target.lanes):
            for used in first_lanes(task.target, depth - channel):
                yield Run(task, first, minimum(end - first, RUN), channel, used)


def _merged(a: Sequence[Value], m: Value, b: Sequence[Value], n: Value) -> list[Value]:
    """The mean and the squared deviations of m values and n others (Chan, Golub and LeVeque)."""
    gap, share = b[0] - a[0], n.to(F32) / (m + n).to(F32)
    return [a[0] + gap * share, a[1] + b[1] + gap * (share * m.to(F32)) * gap]
