"""Packing float32 weights that are not known until the call. XLA would take longer over it than the
network does."""

import math

from ..builder import loop, strided
from ..program import Kernel
from ..vectors import first_lanes
from .task import Task
from .winograd import both_ways, matrices


def pack(task: Task, kernel: Kernel) -> None:
    """From [taps, rows, K] at `input` to `packing`'s layout at `weights`. A tile is a row."""
    step, lanes, size = task.step, task.target.lanes, task.target.vector_bytes
    transforms = [each.kernel for each in matrices(kernel)]
    at_a_point = step.tiles * step.panel * size
    for row in loop(task.first + task.count, task.first):
        for start, count in task.panels():
            for v in loop(count):
                source = task.address(step.input) + row * step.input_stride + (start + v) * size
                for used in first_lanes(task.target, step.depth - (start + v) * lanes):
                    taps = strided(source, step.tiles * step.input_stride, math.prod(kernel.window))
                    values = both_ways(transforms, [used.read(tap, kernel.input) for tap in taps])
                    panel = task.address(step.weights) + start * len(values) * step.tiles * size
                    places = strided(panel + (row * step.panel + v) * size, at_a_point, len(values))
                    for place, value in zip(places, values, strict=True):
                        place.store(value)
