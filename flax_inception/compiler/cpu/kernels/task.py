"""What every kernel starts with: its share of a step, and the addresses of its pixels."""

import copy
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from ..builder import F64, I32, I64, Value, Variable, constant, loop, minimum, vector, where
from ..program import OFFSET_BITS, TABLE_ROW, Operand, Output, Step, ceil_div, size_of
from ..target import ROWS, Target

Record = TypeVar("Record")
SHIFT = 2**30  # keeps the number of a pixel above the first image from being negative


def read_record(kind: type[Record], address: Value) -> Record:
    return kind(*((address + 8 * i).load() for i in range(size_of(kind) // 8)))


class Task:
    """Tiles `first` to `first + count`, and vectors of output channels `start` to `stop`."""

    def __init__(
        self,
        target: Target,
        step: Value,
        number: Value,
        buffers: Value,
        workspace: Value,
        microkernel: Value,
    ) -> None:
        self.target, self._buffers, self._free = target, buffers, workspace
        self.microkernel = microkernel  # its address
        self.step = read_record(Step, step)
        spans = ceil_div(self.step.vectors, self.step.span)
        self.first = number // spans * self.step.block
        self.count = minimum(self.step.tiles - self.first, self.step.block)
        self.end = self.first + self.count  # which its chunks keep
        self.start = number % spans * self.step.span
        self.stop = minimum(self.start + self.step.span, self.step.vectors)

    def address(self, place: Value) -> Value:
        return (self._buffers + 8 * (place >> OFFSET_BITS)).load() + (place & (2**OFFSET_BITS - 1))

    def allocate(self, size: Any) -> Value:
        """The next bytes of this thread's workspace."""
        address, self._free = self._free, self._free + size
        return address

    def input(self) -> Operand:
        """With its address in place of its place, as in `operands`."""
        return Operand(self.address(self.step.input), self.step.input_stride)

    def operands(self, count: int) -> list[Operand]:
        records = map(self._operand, range(count))
        return [Operand(self.address(place), stride) for place, stride in records]

    def reading(self, operand: int) -> Step:
        """This step, with an operand for its input."""
        place, stride = self._operand(operand)
        return self.step._replace(input=place, input_stride=stride)

    def chunks(self) -> Iterator["Task"]:
        """Smaller tasks, which each use the rest of the workspace in turn."""
        chunk = copy.copy(self)
        for first in loop(self.end, self.first, self.step.chunk):
            chunk.first, chunk.count = first, minimum(self.end - first, self.step.chunk)
            yield chunk

    def _operand(self, number: int) -> Operand:
        return read_record(Operand, self.address(self.step.operands) + number * size_of(Operand))

    def output(self) -> Output:
        """The first."""
        return read_record(Output, self.address(self.step.outputs))

    @property
    def panel_count(self) -> Value:
        return ceil_div(self.stop - self.start, self.step.panel)

    def panels(self) -> Iterator[tuple[Value, Value]]:
        """The first vector of each panel of the weights, and how many it has."""
        for start in loop(self.stop, self.start, self.step.panel):
            yield start, minimum(self.stop - start, self.step.panel)

    def outputs(self) -> Iterator[Output]:
        records = self.address(self.step.outputs)
        for number in loop(self.step.output_count):
            yield read_record(Output, records + number * size_of(Output))


class Addresses:
    """A table in place of im2col. For each `ROWS` tiles it has a row for each tap of the window,
    with the tiles' input addresses, and a row for each pixel of a tile, with its output index.

    Past the last tile and the last pixel, it repeats them. Such work is done twice, but no kernel
    needs a special case, and none writes outside its tensor.
    """

    def __init__(
        self, task: Task, tile: tuple[int, int] = (1, 1), step: Step | None = None
    ) -> None:
        step = step or task.step
        self.taps = step.window_height * step.window_width
        self._size = (self.taps + tile[0] * tile[1]) * TABLE_ROW
        self._table = task.allocate(ceil_div(step.chunk, ROWS) * self._size)
        source, padding = task.address(step.input), task.address(step.padding)
        down, across = ceil_div(step.output_height, tile[0]), ceil_div(step.output_width, tile[1])
        height, width, stride = (each.to(I32) for each in (step.height, step.width, step.stride))

        for first in loop(task.count, 0, ROWS):
            numbers = vector(range(8), I32) + (task.first + first).to(I32)
            strip, column = _divide(minimum(numbers, (task.first + task.count - 1).to(I32)), across)
            image, row = _divide(strip, down)
            row, column, table = row * tile[0], column * tile[1], self.inputs(first)
            y, x = row * stride - step.top.to(I32), column * stride - step.left.to(I32)
            pixel = (image * height + y) * width + x
            corner = (pixel + SHIFT).to(I64) * step.input_stride.to(I32).to(I64)
            corner += source - SHIFT * step.input_stride
            entry = Variable(table)
            for i in loop(step.window_height):
                for j in loop(step.window_width):
                    inside = (y + i.to(I32)).within(height) & (x + j.to(I32)).within(width)
                    address = corner + (i * step.width + j) * step.input_stride
                    entry.get().store(where(inside, address, padding))
                    entry.set(entry.get() + TABLE_ROW)
            # Backwards, so that a pixel's true value is written after those that overhang it.
            rows, columns = step.output_height.to(I32), step.output_width.to(I32)
            for number, (dy, dx) in enumerate(reversed(list(np.ndindex(tile)))):
                y, x = minimum(row + dy, rows - 1), minimum(column + dx, columns - 1)
                index = image * step.next_image.to(I32) + y * step.next_row.to(I32)
                index += x * step.next_column.to(I32) + step.first_pixel.to(I32)
                (table + self.taps * TABLE_ROW + number * TABLE_ROW).store(index.to(I64))

    def inputs(self, tile: Value) -> Value:
        """The address of this tile's entry for the first tap."""
        return self._table + tile // ROWS * self._size + tile % ROWS * 8

    def outputs(self, tile: Value) -> Value:
        return self.inputs(tile) + self.taps * TABLE_ROW


def _divide(numbers: Value, divisor: Value) -> tuple[Value, Value]:
    """Through float64, which is exact here: vectors have no integer division."""
    quotient = ((numbers.to(F64) + 0.5) * (constant(1, F64) / divisor.to(F64))).to(I32)
    return quotient, numbers - quotient * divisor.to(I32)
