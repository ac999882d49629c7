"""What follows a layer's sums before they leave the core: gain, bias, residual, ReLU, rounding."""

from collections.abc import Iterator, Sequence

from ..builder import (
    F32,
    I32,
    Value,
    Vector,
    constant,
    loop,
    maximum,
    minimum,
    strided,
    when,
    where,
)
from ..program import Output, Type, ceil_div
from ..target import ROWS
from ..vectors import first_lanes, narrow
from .task import Task

# Each pair of types that an output and its residual can have.
ALL_TYPES = [
    (Type.UINT8, Type.NONE),
    *(
        (stored, added)
        for stored in (Type.FLOAT32, Type.BFLOAT16)
        for added in (Type.NONE, Type.FLOAT32, Type.BFLOAT16)
    ),
]


class Writer:
    """Writes one output's share of a panel."""

    def __init__(
        self, task: Task, output: Output, start: Value, count: Value, types: tuple[Type, Type]
    ) -> None:
        self._target, self._output, self._types = task.target, output, types
        self._start, self._count = start, count
        places = output.place, output.gain, output.bias, output.residual
        self._out, self._gains, self._biases, self._residual = map(task.address, places)
        self._floor = where(output.relu > 0, constant(0, F32), float("-inf"))

    def vectors(self) -> Iterator[Value]:
        """Those of the panel that are this output's."""
        first = self._output.first - self._start
        end = first + ceil_div(self._output.channels, self._target.lanes)
        return loop(minimum(end, self._count), maximum(first, 0))

    def write(self, vector: Value, sums: Sequence[Value], pixels: Value, spacing: int) -> None:
        """One vector of float32 sums for each pixel. Their indices lie `spacing` bytes apart."""
        target, output, (stored, added) = self._target, self._output, self._types
        channel = (self._start + vector - output.first) * target.lanes
        floats = Vector(F32, target.lanes)
        gain, bias = ((each + 4 * channel).load(floats) for each in (self._gains, self._biases))
        for used in first_lanes(target, output.channels - channel):
            for total, index in zip(sums, strided(pixels, spacing, len(sums)), strict=True):
                y, pixel = total * gain + bias, index.load()
                if added:
                    source = self._residual + channel * added.size + pixel * output.residual_stride
                    y += used.read(source, added)
                if stored != Type.UINT8:  # NaN stays and -0 goes, as the max-pool's integers need
                    y = where(y <= self._floor, self._floor, y)
                address = self._out + channel * stored.size + pixel * output.stride
                used.store(address, narrow(target, y, stored))


def writers(
    task: Task, start: Value, count: Value, types: Sequence[tuple[Type, Type]] = ALL_TYPES
) -> Iterator[Writer]:
    """For the panel of `count` vectors from `start`. The body is repeated for each of `types`."""
    for output in task.outputs():
        end = output.first + ceil_div(output.channels, task.target.lanes)
        with when((output.first < start + count) & (start < end)):
            for stored, added in types:
                with when(output.type.equals(stored) & output.residual_type.equals(added)):
                    yield Writer(task, output, start, count, (stored, added))


def finish(
    task: Task, sums: Value, start: Value, count: Value, pixels: Value, integers: bool = False
) -> None:
    """Write [ROWS, panel] vectors of sums from memory."""
    size, lanes = task.target.vector_bytes, task.target.lanes
    for writer in writers(task, start, count):
        for v in writer.vectors():
            rows = strided(sums + v * size, task.target.panel * size, ROWS)
            values = [row.load(Vector(I32 if integers else F32, lanes)).to(F32) for row in rows]
            writer.write(v, values, pixels, 8)
