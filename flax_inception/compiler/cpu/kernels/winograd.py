"""Winograd's convolution: transform a block of tiles, multiply at each point, and transform back.

Narrow types multiply in int16, at bfloat16's rate with far more digits. A small tile's transform
of uint8 is exact there. Any other is scaled to one norm at each tile and point: no sum overflows.
"""

from typing import Any

import numpy as np

from ..builder import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Value,
    Variable,
    Vector,
    constant,
    loop,
    minimum,
    stack,
    strided,
    vector,
)
from ..program import TABLE_ROW, Kernel, Type, ceil_div, round_up
from ..target import ROWS, Target
from ..transforms import Transforms, apply, transforms
from ..vectors import LINE, first_lanes, lane_sums, narrow, sqrt
from .epilogue import writers
from .microkernel import Panel, multiply
from .prefetching import NextChunk
from .task import Addresses, Task

INPUT_NORM, KERNEL_NORM = 32_700, 65_000  # their product, with rounding, is below 2**31


def factors(kernel: Kernel) -> Type:
    is_narrow = kernel.kind == "winograd" and kernel.input != Type.FLOAT32
    return Type.INT16 if is_narrow else kernel.input


def is_exact(kernel: Kernel) -> bool:
    """Whether the input's transform fits int16 as it is."""
    points = (m + r - 1 for m, r in zip(kernel.tile, kernel.window, strict=True))
    return kernel.input == Type.UINT8 and set(points) <= {1, 4, 6}


def is_scaled(kernel: Kernel) -> bool:
    return kernel.input != Type.FLOAT32 and not is_exact(kernel)


def matrices(kernel: Kernel) -> tuple[Transforms, Transforms]:
    whole = is_exact(kernel)
    sides = zip(kernel.tile, kernel.window, strict=True)
    rows, columns = (transforms(m, r, whole and r > 1) for m, r in sides)
    return rows, columns


def point_count(kernel: Kernel) -> int:
    return int(np.prod(np.add(kernel.tile, kernel.window) - 1))


def point_norms(kernel: Kernel) -> np.ndarray:
    """How large the transform of a kernel of noise is at each point."""
    rows, columns = matrices(kernel)
    return np.linalg.norm(np.kron(rows.kernel, columns.kernel), axis=1).astype(np.float32)


class Layout:
    """The bytes of each part of the workspace. A spare line at each point spreads them in cache."""

    def __init__(self, target: Target, kernel: Kernel, block: Any, depth: Any) -> None:
        points, tiles = point_count(kernel), round_up(block, ROWS)
        row = target.panel * target.vector_bytes
        self.tile = round_up(depth * factors(kernel).size, LINE)
        self.inputs_at_a_point = tiles * self.tile + LINE
        self.sums_at_a_point = tiles * row + LINE
        self.norms_of_a_tile = round_up(4 * points, LINE)
        self.parts = (
            points * self.inputs_at_a_point,
            points * self.sums_at_a_point,
            tiles * self.norms_of_a_tile,
            points * 2 * self.tile,  # one tile in float32, until its norms are known
            TABLE_ROW,
        )


def winograd(task: Task, kernel: Kernel) -> None:
    for chunk in task.chunks():
        _chunk(chunk, kernel)


def _chunk(task: Task, kernel: Kernel) -> None:
    step, target, points = task.step, task.target, point_count(kernel)
    size, layout = target.vector_bytes, Layout(target, kernel, step.chunk, step.depth)
    inputs, sums, norms, wide, rows = map(task.allocate, layout.parts)
    table = Addresses(task, kernel.tile)

    for tile in loop(task.count):
        pixels = table.inputs(tile)
        out = inputs + tile * layout.tile
        if is_scaled(kernel):
            _transform_input(task, kernel, pixels, wide, size, points * size)
            _normalise(task, points, wide, out, norms + tile * layout.norms_of_a_tile, layout)
        else:
            _transform_input(task, kernel, pixels, out, layout.inputs_at_a_point, size)

    depth, row = round_up(step.depth * factors(kernel).size, 4), target.panel * size
    weights = task.address(step.weights)
    ahead = NextChunk(task, kernel, task.panel_count * points * ceil_div(task.count, ROWS))
    ahead.add_output(task.output())
    for start, count in task.panels():
        for point in loop(points):
            offset = (start * points + point * step.panel) * size * (depth >> 2)
            panel = Panel(weights + offset, count, step.panel * size)
            for first in loop(task.count, 0, ROWS):
                tiles = minimum(vector(range(8), I64) + first, task.count - 1)
                rows.store(tiles * layout.tile + (inputs + point * layout.inputs_at_a_point))
                out = sums + point * layout.sums_at_a_point + first * row
                ahead.advance()
                multiply(task, rows, 1, depth, panel, first, task.count, out)

        for writer in writers(task, start, count, [kernel.types]):
            for tile in loop(task.count):
                own, units = sums + tile * row, norms + tile * layout.norms_of_a_tile
                for v in writer.vectors():
                    values = _real_sums(task, kernel, own + v * size, layout, units, start + v)
                    outputs = both_ways([each.output for each in matrices(kernel)], values)
                    writer.write(v, outputs[::-1], table.outputs(tile), TABLE_ROW)


def _real_sums(
    task: Task, kernel: Kernel, sums: Value, layout: Layout, norms: Value, vector: Value
) -> list[Value]:
    """One tile's sums at each point, for one vector of output channels, in float32."""
    points, size, lanes = point_count(kernel), task.target.vector_bytes, task.target.lanes
    addresses = strided(sums, layout.sums_at_a_point, points)
    if kernel.input == Type.FLOAT32:
        return [address.load(Vector(F32, lanes)) for address in addresses]
    if is_exact(kernel):
        scales = task.address(task.step.scales) + vector * (points * size)
        units = (address.load(Vector(F32, lanes)) for address in strided(scales, size, points))
    else:
        units = (address.load(F32) for address in strided(norms, 4, points))
    integers = (address.load(Vector(I32, lanes)) for address in addresses)
    return [each.to(F32) * unit for each, unit in zip(integers, units, strict=True)]


def _transform_input(task: Task, kernel: Kernel, pixels: Value, out: Value, *strides: Any) -> None:
    """Write one tile, as int16 if it is exact. The strides are a point's and a vector's."""
    target, depth, exact = task.target, task.step.depth, is_exact(kernel)
    lanes = target.lanes * (2 if exact else 1)
    for channel in loop(depth, 0, lanes):
        for used in first_lanes(target, depth - channel, lanes):
            entries = strided(pixels, TABLE_ROW, point_count(kernel))
            taps = (entry.load() + channel * kernel.input.size for entry in entries)
            values = [
                used.load(t, I8).to(I16) if exact else used.read(t, kernel.input) for t in taps
            ]
            if is_scaled(kernel):
                gains = task.address(task.step.scales) + 4 * (point_count(kernel) + channel)
                gain = used.read(gains, Type.FLOAT32)
                values = [value * gain for value in values]
            values = both_ways([each.image for each in matrices(kernel)], values)
            addresses = strided(out + channel // lanes * strides[1], strides[0], len(values))
            for address, value in zip(addresses, values, strict=True):
                address.store(value)


def _normalise(
    task: Task, points: int, wide: Value, out: Value, norms: Value, layout: Layout
) -> None:
    """From float32 to int16, with each point's unit in `norms`. A NaN there spoils the tile."""
    target, depth = task.target, task.step.depth
    lanes, size, floats = target.lanes, target.vector_bytes, Vector(F32, target.lanes)
    vectors, gains = ceil_div(depth, lanes), stack(4 * round_up(points, lanes))
    for first in range(0, points, lanes):
        count, rows = min(lanes, points - first), wide + first * size
        squares = [Variable(constant(1e-36, floats)) for _ in range(count)]
        for v in loop(vectors):
            addresses = strided(rows + v * points * size, size, count)
            for address, total in zip(addresses, squares, strict=True):
                value = address.load(floats)
                total.set(total.get() + value * value)
        units = sqrt(lane_sums([total.get() for total in squares])) * (1 / INPUT_NORM)
        (norms + 4 * first).store(units * (task.address(task.step.scales) + 4 * first).load(floats))
        (gains + 4 * first).store(constant(1, floats) / units)
    for v in loop(vectors):
        targets = strided(out + v * (2 * lanes), layout.inputs_at_a_point, points)
        values = strided(wide + v * points * size, size, points)
        for value, gain, address in zip(values, strided(gains, 4, points), targets, strict=True):
            address.store(narrow(target, value.load(floats) * gain.load(F32), Type.INT16))


def both_ways(both: list[np.ndarray], grid: list[Value]) -> list[Value]:
    """Transform a flattened grid down its columns, and then along its rows."""
    down, along = both
    width = along.shape[1]
    columns = [apply(down, grid[j::width]) for j in range(width)]
    return [value for row in zip(*columns, strict=True) for value in apply(along, list(row))]
