"""A convolution's gradient with respect to its kernel, directly or by Winograd's algorithm.

It is the same matrix product as the forward pass, with the roles turned: the microkernel's rows are
input channels, and it sums over tiles. A task leaves its sums at `weights`, and `unpack` adds up
the tasks' and transforms them back.
"""

import math
from typing import Any, NamedTuple

from ..builder import F32, I32, I64, Value, Variable, Vector, constant, loop, minimum, strided, when
from ..program import TABLE_ROW, Kernel, Step, Type, ceil_div, round_up
from ..target import ROWS, Target
from ..vectors import LINE, STORAGE, fill, first_lanes, narrow, store_in_word
from .microkernel import Panel, multiply
from .prefetching import NextChunk
from .task import Addresses, Task
from .winograd import both_ways, matrices, point_count


class Layout:
    """The bytes of a chunk's transformed inputs and gradients, and of a task's sums.

    A word holds a channel's value at one tile, or at two in bfloat16.
    """

    def __init__(self, target: Target, kernel: Kernel, chunk: Any, depth: Any, taps: Any) -> None:
        self.is_direct, self.points = kernel.tile == (1, 1), point_count(kernel)
        self.tiles_a_word = 4 // kernel.types[1].size
        self.words, self.row = (
            ceil_div(chunk, self.tiles_a_word),
            target.panel * target.vector_bytes,
        )
        taps = taps if self.is_direct else 1
        self.rows = taps * depth
        self.plane = self.words * target.vector_bytes + LINE  # one vector of channels
        self.inputs_at_a_tap = ceil_div(depth, target.lanes) * self.plane
        self.inputs_at_a_point = taps * self.inputs_at_a_tap
        self.gradients_at_a_point = self.words * self.row + LINE
        self.sums_at_a_point = round_up(self.rows, ROWS) * self.row
        self.sums_of_a_panel = self.points * self.sums_at_a_point
        self.parts = (
            self.points * self.inputs_at_a_point,
            self.points * self.gradients_at_a_point,
            TABLE_ROW,
            round_up(8 * (self.rows + 8), LINE),
        )

    @classmethod
    def of(cls, task: Task, kernel: Kernel) -> "Layout":
        step = task.step
        return cls(
            task.target, kernel, step.chunk, step.depth, step.window_height * step.window_width
        )


class Tiles(NamedTuple):
    """Channels `start` to `stop` at one tap: of the input, or of the result's gradient."""

    table: Addresses
    tap: Value
    start: Value
    stop: Value
    is_input: bool


class Factors(NamedTuple):
    """Where they go, and the bytes from one point, word and vector of channels to the next."""

    address: Value
    point: Any
    word: Any
    vector: Any


def kernel_gradient(task: Task, kernel: Kernel) -> None:
    step, target, layout = task.step, task.target, Layout.of(task, kernel)
    size = target.vector_bytes
    inputs, gradients, rows, row_places = map(task.allocate, layout.parts)
    for row in loop(layout.rows):
        tap, channel = row // step.depth, row % step.depth
        plane = inputs + tap * layout.inputs_at_a_tap + channel // target.lanes * layout.plane
        (row_places + 8 * row).store(plane + channel % target.lanes * 4)
    for extra in range(8):  # the last call may take a few more
        (row_places + 8 * (layout.rows + extra)).store(inputs)

    own, features = task.first // step.block, task.output().channels
    put = _copy if layout.is_direct else _transform
    for chunk in task.chunks():
        pixels = Addresses(chunk, kernel.tile)
        results = Addresses(chunk, kernel.tile, _results(task, kernel))
        for tap in loop(layout.rows // step.depth):
            out = Factors(
                inputs + tap * layout.inputs_at_a_tap, layout.inputs_at_a_point, size, layout.plane
            )
            put(chunk, kernel, Tiles(pixels, tap, constant(0), step.depth, is_input=True), out)

        depth = 4 * ceil_div(chunk.count, layout.tiles_a_word)
        turns = task.panel_count * layout.points * ceil_div(layout.rows, ROWS)
        ahead = NextChunk(chunk, kernel, turns)
        ahead.add_result(task.operands(1)[0], features * kernel.types[0].size)
        for start, count in task.panels():
            channels = start * target.lanes, minimum((start + count) * target.lanes, features)
            out = Factors(gradients, layout.gradients_at_a_point, layout.row, size)
            put(chunk, kernel, Tiles(results, constant(0), *channels, is_input=False), out)
            for point in loop(layout.points):
                panel = Panel(
                    gradients + point * layout.gradients_at_a_point, count, constant(layout.row)
                )
                sums = _sums(task, layout, own, start) + point * layout.sums_at_a_point
                for first in loop(layout.rows, 0, ROWS):
                    places = (row_places + 8 * first).load(Vector(I64, 8))
                    rows.store(places + point * layout.inputs_at_a_point)
                    own_sums = sums + first * layout.row
                    ahead.advance()
                    with when(chunk.first.equals(task.first)):
                        fill(own_sums, constant(0), constant(ROWS * layout.row))
                    multiply(task, rows, 1, depth, panel, first, layout.rows, own_sums)


def unpack(task: Task, kernel: Kernel) -> None:
    """To [taps, C, K]. A tile is a row of the sums, and `height` tasks have left theirs."""
    step, target, layout = task.step, task.target, Layout.of(task, kernel)
    floats, size = Vector(F32, target.lanes), target.vector_bytes
    output = task.output()
    for start, count in task.panels():
        for row in loop(task.first + task.count, task.first):
            for v in loop(count):
                totals = [Variable(constant(0, floats)) for _ in range(layout.points)]
                for part in loop(step.height):
                    first = _sums(task, layout, part, start) + row * layout.row + v * size
                    addresses = strided(first, layout.sums_at_a_point, layout.points)
                    for total, address in zip(totals, addresses, strict=True):
                        total.set(total.get() + address.load(floats))
                values = both_ways(
                    [m.kernel.T for m in matrices(kernel)], [t.get() for t in totals]
                )
                out = task.address(output.place) + row * output.stride + (start + v) * size
                for used in first_lanes(target, output.channels - (start + v) * target.lanes):
                    taps = strided(out, layout.rows * output.stride, len(values))
                    for address, value in zip(taps, values, strict=True):
                        used.store(address, narrow(target, value, Type.FLOAT32))


def _sums(task: Task, layout: Layout, part: Value, start: Value) -> Value:
    """Of one part of the tiles, for the panel that has the vector `start`."""
    panels = ceil_div(task.step.vectors, task.step.panel)
    number = part * panels + start // task.step.panel
    return task.address(task.step.weights) + number * layout.sums_of_a_panel


def _results(task: Task, kernel: Kernel) -> Step:
    """A step that reads the gradient of each tile of the result, and zeros where that overhangs."""
    step, (rows, columns), zero = task.step, map(constant, kernel.tile), constant(0)
    return task.reading(0)._replace(
        height=step.output_height,
        width=step.output_width,
        window_height=rows,
        window_width=columns,
        stride=constant(1),
        top=zero,
        left=zero,
    )


def _copy(task: Task, kernel: Kernel, tiles: Tiles, out: Factors) -> None:
    target, factors = task.target, kernel.types[1]
    stored, group = kernel.input if tiles.is_input else kernel.types[0], 4 // factors.size
    for channel in loop(tiles.stop, tiles.start, target.lanes):
        words = out.address + (channel - tiles.start) // target.lanes * out.vector
        for used in first_lanes(target, tiles.stop - channel):
            for first in loop(task.count, 0, ROWS):
                entries = tiles.table.inputs(first) + tiles.tap * TABLE_ROW
                pixels = [(entries + 8 * i).load() + channel * stored.size for i in range(ROWS)]
                values = [
                    used.load(pixel, STORAGE[stored])
                    if stored == factors
                    else narrow(target, used.read(pixel, stored), factors)
                    for pixel in pixels
                ]
                for i in range(0, ROWS, group):
                    word = (
                        values[i]
                        if group == 1
                        else values[i].to(I32) | (values[i + 1].to(I32) << 16)
                    )
                    (words + (first + i) // group * out.word).store(word)
        with when((task.count % group) > 0):  # the table repeats the last tile, which counts once
            last = words + task.count // group * out.word
            last.store(last.load(Vector(I32, target.lanes)) & 0xFFFF)


def _transform(task: Task, kernel: Kernel, tiles: Tiles, out: Factors) -> None:
    target, factors = task.target, kernel.types[1]
    stored = kernel.input if tiles.is_input else kernel.types[0]
    both = [each.image if tiles.is_input else each.output.T for each in matrices(kernel)]
    for tile in loop(task.count):
        word = out.address + tile // (4 // factors.size) * out.word
        for channel in loop(tiles.stop, tiles.start, target.lanes):
            for used in first_lanes(target, tiles.stop - channel):
                entries = strided(
                    tiles.table.inputs(tile), TABLE_ROW, math.prod(m.shape[1] for m in both)
                )
                pixels = (entry.load() + channel * stored.size for entry in entries)
                values = both_ways(both, [used.read(pixel, stored) for pixel in pixels])
                first = word + (channel - tiles.start) // target.lanes * out.vector
                for value, address in zip(
                    values, strided(first, out.point, len(values)), strict=True
                ):
                    store_in_word(address, narrow(target, value, factors), tile)
