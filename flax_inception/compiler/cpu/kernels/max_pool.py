"""Max-pools with nothing after them, and their gradient. A tile is a row of the output."""

from collections.abc import Iterator
from functools import reduce
from itertools import product

from ..builder import F32, I8, Value, Vector, constant, loop, maximum, minimum, where
from ..program import Kernel, Operand
from ..vectors import AHEAD, STORAGE, first_lanes, narrow, prefetch, unsigned_maximum
from .task import Task

NO_TAP = 255


def max_pool(task: Task, kernel: Kernel) -> None:
    """An `argmax` also writes each maximum's tap to its operand.

    After a ReLU, numbers sort as their bits do, and NaN sorts above them, so nothing is converted.
    """
    step, target, size = task.step, task.target, kernel.input.size
    by_bits, x = kernel.kind.endswith("after_relu"), task.input()
    operands = task.operands(int(kernel.kind.startswith("argmax")))
    lanes = target.vector_bytes // size if by_bits else target.lanes

    def clamped(first: Value, count: int, limit: Value) -> list[Value]:
        """A pixel that is counted twice changes no maximum."""
        return [minimum(maximum(first + i, 0), limit - 1) for i in range(count)]

    for image, row, column, pixel, out in _pixels(task):
        top, left = row * step.stride - step.top, column * step.stride - step.left
        rows, columns = (
            clamped(top, kernel.window[0], step.height),
            clamped(left, kernel.window[1], step.width),
        )
        taps = [_at(task, x, image, i, j) for i, j in product(rows, columns)]
        numbers = [
            ((i - top) * kernel.window[1] + j - left).to(I8) for i, j in product(rows, columns)
        ]
        for channel in loop(step.depth, 0, lanes):
            for used in first_lanes(target, step.depth - channel, lanes):
                addresses = [tap + channel * size for tap in taps]
                for address in (
                    *addresses[-2:],
                    *addresses[4:6],
                    out + channel * size,
                ):  # the new ones
                    prefetch(address + AHEAD)
                if by_bits:
                    values = [used.load(each, STORAGE[kernel.input]) for each in addresses]
                    stored = greatest = reduce(unsigned_maximum, values)
                else:
                    values = [used.read(each, kernel.input) for each in addresses]
                    greatest = reduce(lambda a, b: where(b.is_nan(), b, maximum(a, b)), values)
                    stored = narrow(target, greatest, kernel.input)
                used.store(out + channel * size, stored)
                for argmax in operands:  # the first among equals, as in XLA and PyTorch
                    winner = numbers[-1].splat(lanes)
                    for number, value in zip(numbers[-2::-1], values[-2::-1], strict=True):
                        winner = where(value.equals(greatest), number, winner)
                    used.store(argmax.place + pixel * argmax.stride + channel, winner)


def max_gradient(task: Task, kernel: Kernel) -> None:
    """Each pixel sums the gradients of the windows that it won. `kernel.window` is how many of
    them can overlap."""
    step, target, (stored, added) = task.step, task.target, kernel.types
    gradient, (argmax,), output = task.input(), task.operands(1), task.output()
    residuals = task.address(output.residual)

    def windows(place: Value, count: int, span: Value, limit: Value) -> list[tuple[Value, ...]]:
        """Along one axis: each window's step, its tap at this place, and whether there is one."""
        last, tap = place // step.stride, place % step.stride
        pairs = [(last - i, tap + i * step.stride) for i in range(count)]
        return [
            (minimum(maximum(at, 0), limit - 1), t, at.within(limit) & (t < span))
            for at, t in pairs
        ]

    for image, row, column, pixel, out in _pixels(task):
        rows = windows(row + step.top, kernel.window[0], step.window_height, step.height)
        columns = windows(column + step.left, kernel.window[1], step.window_width, step.width)
        taps = [
            (
                _at(task, gradient, image, i, j),
                _at(task, argmax, image, i, j),
                where(down & across, dy * step.window_width + dx, NO_TAP).to(I8),
            )
            for (i, dy, down), (j, dx, across) in product(rows, columns)
        ]
        for channel in loop(step.depth, 0, target.lanes):
            for used in first_lanes(target, step.depth - channel):
                prefetch(taps[0][0] + channel * kernel.input.size + AHEAD)
                prefetch(taps[0][1] + channel + AHEAD)
                prefetch(out + channel * stored.size + AHEAD)
                total = constant(0, Vector(F32, target.lanes))
                if added:
                    residual = residuals + pixel * output.residual_stride + channel * added.size
                    prefetch(residual + AHEAD)
                    total = used.read(residual, added)
                for source, winners, number in taps:
                    won = used.load(winners + channel, I8).equals(number)
                    g = used.read(source + channel * kernel.input.size, kernel.input)
                    total = where(won, total + g, total)
                used.store(out + channel * stored.size, narrow(target, total, stored))


def _pixels(task: Task) -> Iterator[tuple[Value, ...]]:
    """Each output pixel's image, row, column, index and address."""
    step = task.step
    output = task.output()
    start = task.address(output.place)
    for line in loop(task.end, task.first):
        image, row = line // step.output_height, line % step.output_height
        for column in loop(step.output_width):
            pixel = line * step.output_width + column
            yield image, row, column, pixel, start + pixel * output.stride


def _at(task: Task, tensor: Operand, image: Value, row: Value, column: Value) -> Value:
    start = tensor.place + (image * task.step.height + row) * task.step.width * tensor.stride
    return start + column * tensor.stride
