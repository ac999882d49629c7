"""The one matrix product: `ROWS` pixels by a panel of weights, with all sums in registers."""

from typing import NamedTuple

from llvmlite import ir

from ..builder import (
    F32,
    I32,
    Value,
    Variable,
    Vector,
    constant,
    function,
    loop,
    minimum,
    switch,
)
from ..program import TABLE_ROW, Kernel, Type, round_up
from ..target import ROWS, Target
from ..vectors import LINE, dot, prefetch
from .task import Task

FEWER_ROWS = 2  # the last call for a block takes a multiple of this


class Panel(NamedTuple):
    """Weights for so many `vectors` of output channels: `stride` bytes for each four of input."""

    address: Value
    vectors: Value
    stride: Value


def multiply(
    task: Task,
    table: Value,
    taps: Value | int,
    depth: Value,
    panel: Panel,
    first: Value,
    pixels: Value,
    out: Value,
) -> None:
    """Write [ROWS, panel] vectors of sums to `out`, over `depth` bytes at each tap in `table`.

    These rows start at the `first` of a block's `pixels`. While the block uses one panel, each call
    fetches its share of the next.
    """
    steps = (depth >> 2) * taps
    pace = minimum(panel.stride * ROWS // round_up(pixels, ROWS), 2 * LINE)
    ahead = panel.address + steps * (panel.stride + first // ROWS * pace)
    rows = minimum(round_up(pixels - first, FEWER_ROWS), ROWS)
    task.microkernel.call(table, taps, depth, *panel, rows, ahead, pace, out)


def define_multiply(module: ir.Module, target: Target, kernel: Kernel) -> None:
    """Every type takes four bytes of each pixel at a time: one float32, or two or four others.

    In a sum over tiles, a row's next four bytes are a vector away, and it adds to `out`.
    """
    factors, over_tiles = kernel.input, kernel.kind == "multiply_over_tiles"
    size, words = target.vector_bytes, Vector(I32, target.lanes)
    zero = constant(0, words if factors in (Type.UINT8, Type.INT16) else Vector(F32, target.lanes))
    with function(module, "kernel", 10) as arguments:
        table, taps, depth, address, vectors, stride, row_count, ahead, pace, out = arguments
        spacing = target.lanes if over_tiles else 1
        for line in range(0, ROWS * target.panel * size, LINE) if over_tiles else ():
            prefetch(out + line)
        for rows in switch(row_count, range(ROWS, 0, -FEWER_ROWS)):
            for columns in switch(vectors, range(target.panel, 0, -1)):
                sums = [[Variable(zero) for _ in range(columns)] for _ in range(rows)]
                weights, later = Variable(address), Variable(ahead)
                for tap in loop(taps):
                    pixels = [(table + tap * TABLE_ROW + 8 * i).load() for i in range(rows)]
                    for k in loop(depth * spacing, 0, 4 * spacing):
                        b = [(weights.get() + j * size).load(words) for j in range(columns)]
                        for pixel, row in zip(pixels, sums, strict=True):
                            a = (pixel + k).load(I32).splat(target.lanes)
                            for j, total in enumerate(row):
                                total.set(dot(target, factors, total.get(), a, b[j]))
                        prefetch(later.get())
                        prefetch(later.get() + LINE)
                        weights.set(weights.get() + stride)
                        later.set(later.get() + pace)
                for i in range(rows if over_tiles else ROWS):  # rows past the last pixel repeat it
                    for j, total in enumerate(sums[min(i, rows - 1)]):
                        place = out + (i * target.panel + j) * size
                        place.store(
                            total.get() + place.load(zero.type) if over_tiles else total.get()
                        )
