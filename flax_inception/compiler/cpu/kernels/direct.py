"""Any convolution or dense layer, as one matrix product over a table of pixels."""

from ..builder import loop
from ..program import Kernel, Type
from ..target import ROWS
from .epilogue import finish
from .microkernel import Panel, multiply
from .task import Addresses, Task


def direct(task: Task, kernel: Kernel) -> None:
    step, size = task.step, task.target.vector_bytes
    sums, table = task.allocate(ROWS * task.target.panel * size), Addresses(task)
    depth, weights = step.depth * kernel.input.size, task.address(step.weights)
    for start, count in task.panels():
        panel = Panel(weights + start * size * table.taps * (depth >> 2), count, step.panel * size)
        for first in loop(task.count, 0, ROWS):
            multiply(table.inputs(first), table.taps, depth, panel, first, task.count, sums)
            finish(task, sums, start, count, table.outputs(first), kernel.input == Type.UINT8)
