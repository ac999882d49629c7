"""Fetching a task's next chunk from main memory, a little at each product of this one.

A whole batch's tensors outgrow the caches, and a core that waits for them multiplies nothing.
"""

from collections.abc import Iterator

from ..builder import Value, Variable, loop, minimum, when, where
from ..program import Kernel, Operand, Output, Type, ceil_div
from ..target import ROWS
from ..vectors import LINE, prefetch
from .task import Task


def fetch_output(task: Task, pixels: Value, start: Value, count: Value) -> None:
    """What the next product's epilogue reads and writes, for `count` vectors from `start`. A wide
    layer's whole chunk of that would push its weights out of the cache."""
    with when(task.step.chunk < task.step.block):
        for tensor, size in _tensors(task, task.output()):
            vector = task.target.lanes * size
            first = tensor.place + start * vector
            rows = [first + (pixels + 8 * i).load() * tensor.stride for i in range(ROWS)]
            for offset in loop(count * vector, 0, LINE):
                for row in rows:
                    prefetch(row + offset)


def _tensors(task: Task, output: Output) -> Iterator[tuple[Operand, Value]]:
    """The output and its residual, each with the bytes of a value, or 0 if there is none."""
    for place, stride, stored in (
        (output.place, output.stride, output.type),
        (output.residual, output.residual_stride, output.residual_type),
    ):
        size = where(stored.equals(Type.FLOAT32), 4, where(stored.equals(Type.NONE), 0, 2))
        yield Operand(task.address(place), stride), size


class Stream:
    """The first `size` bytes of a tensor's pixels from `start` to `stop`, in so many `turns`."""

    def __init__(
        self, tensor: Operand, size: Value, start: Value, stop: Value, turns: Value
    ) -> None:
        self._tensor, self._size, self._stop = tensor, size, stop
        self._next, self._count = Variable(start), ceil_div(stop - start, turns)

    def advance(self) -> None:
        start = self._next.get()
        self._next.set(minimum(start + self._count, self._stop))
        for pixel in loop(self._next.get(), start):
            for offset in loop(self._size, 0, LINE):
                prefetch(self._tensor.place + pixel * self._tensor.stride + offset)


class NextChunk:
    """The rows of pixels that the chunk after this one adds, in the input and in the results."""

    def __init__(self, chunk: Task, kernel: Kernel, turns: Value) -> None:
        self._task, self._tile, self._turns = chunk, kernel.tile, turns
        self._streams: list[Stream] = []
        step, end = chunk.step, chunk.first + chunk.count
        self._ends = end, minimum(end + step.chunk, chunk.end)
        self._is_wanted = end < chunk.end
        rows = step.window_height - step.top, self._tile[0] * step.stride, step.height, step.width
        size = minimum(step.depth * kernel.input.size, step.input_stride)
        self._add(chunk.input(), size, *rows)

    def add_result(self, tensor: Operand, size: Value) -> None:
        step, rows = self._task.step, self._tile[0] * self._task.step.next_column
        width = step.next_row // step.next_column
        self._add(tensor, size, rows, rows, step.next_image // width, width)

    def add_output(self, output: Output) -> None:
        """And its residual."""
        for tensor, size in _tensors(self._task, output):
            self.add_result(tensor, output.channels * size)

    def advance(self) -> None:
        with when(self._is_wanted):
            for stream in self._streams:
                stream.advance()

    def _add(
        self, tensor: Operand, size: Value, first: Value, each: Value, height: Value, width: Value
    ) -> None:
        """A tensor of which the first strip of tiles needs `first` rows, and `each` other more."""
        step = self._task.step
        down, across = map(ceil_div, (step.output_height, step.output_width), self._tile)

        def pixels_for(tiles: Value) -> Value:
            strip = (tiles - 1) // across
            return (strip // down * height + minimum(first + strip % down * each, height)) * width

        start, stop = map(pixels_for, self._ends)
        self._streams.append(Stream(tensor, size, start, where(size > 0, stop, start), self._turns))
