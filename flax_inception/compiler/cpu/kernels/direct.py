"""Any convolution or dense layer, as one matrix product over a table of pixels."""

from ..builder import loop
from ..program import Kernel, Type, ceil_div
from ..target import ROWS
from .epilogue import finish
from .microkernel import Panel, multiply
from .prefetching import NextChunk, fetch_output
from .task import Addresses, Task


def direct(whole: Task, kernel: Kernel) -> None:
    step, size = whole.step, whole.target.vector_bytes
    sums = whole.allocate(ROWS * whole.target.panel * size)
    depth, weights = step.depth * kernel.input.size, whole.address(step.weights)
    for task in whole.chunks():
        table, ahead = (
            Addresses(task),
            NextChunk(task, kernel, task.panel_count * ceil_div(task.count, ROWS)),
        )
        for start, count in task.panels():
            panel = Panel(
                weights + start * size * table.taps * (depth >> 2), count, step.panel * size
            )
            for first in loop(task.count, 0, ROWS):
                ahead.advance()
                fetch_output(task, table.outputs(first), start, count)
                multiply(
                    task, table.inputs(first), table.taps, depth, panel, first, task.count, sums
                )
                finish(task, sums, start, count, table.outputs(first), kernel.input == Type.UINT8)
