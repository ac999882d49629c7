"""A program is a table of int64, which the schedule writes and the kernels read.

Sizes are data, not code, so a few kernels serve every network, image and batch. Each record's
fields are Python's integers while it is written, and run-time values while a kernel reads it.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from ..graph import BFLOAT16, FLOAT32, UINT8

# A place is a buffer's number above this bit, and an offset into that buffer below it.
OFFSET_BITS = 44
# A thread's view of its activations; all threads' memory; the call's operands, then its results.
SCRATCH, SHARED, TABLE, CONSTANTS = range(4)
TABLE_ROW = 64  # the bytes of a row of eight int64


class Type(IntEnum):
    NONE = 0
    FLOAT32 = 1
    BFLOAT16 = 2
    UINT8 = 3
    INT16 = 4

    @classmethod
    def of(cls, dtype: np.dtype) -> "Type":
        return {FLOAT32: cls.FLOAT32, BFLOAT16: cls.BFLOAT16, UINT8: cls.UINT8}[dtype]

    @property
    def size(self) -> int:
        return (0, 4, 2, 1, 2)[self]


class Kernel(NamedTuple):
    """What a kernel's machine code is specialised for."""

    kind: str
    input: Type
    window: tuple[int, int] = (1, 1)  # only where its taps are written out one by one
    tile: tuple[int, int] = (1, 1)  # Winograd's
    # Winograd's output and residual; a gradient, and then the factors or the output that it makes.
    types: tuple[Type, Type] = (Type.NONE, Type.NONE)


class Header(NamedTuple):
    """All threads share the tasks of the `shared_steps`: any packing, and the odd images. Then each
    takes whole groups of the others through the `group_steps`, and waits for no other thread."""

    threads: Any
    groups: Any
    group_steps: Any  # offsets into the table
    shared_steps: Any
    end: Any
    shared_tasks: Any
    packing_tasks: Any
    group_strides: Any  # for each buffer, the bytes from one group's images to the next one's
    result_bytes: Any  # the size of each result
    workspace: Any  # the bytes that a thread needs for one task
    group_scratch: Any  # and for a group's activations
    shared_scratch: Any


class Step(NamedTuple):
    """One kernel on some images. A task is a `block` of tiles, and `span` vectors of channels.

    A tile is one output pixel, except in Winograd's kernel.
    """

    kernel: Any = 0  # its slot in the library
    microkernel: Any = 0  # that one's, if it multiplies
    tasks: Any = 0
    after: Any = 0  # in shared steps, how many earlier tasks must have finished
    block: Any = 0
    chunk: Any = 0  # the tiles of a block that the workspace holds at a time
    span: Any = 0
    tiles: Any = 0
    input: Any = 0  # a place
    input_stride: Any = 0  # bytes from pixel to pixel
    height: Any = 0
    width: Any = 0
    depth: Any = 0  # the input values at each tap of the window
    window_height: Any = 0
    window_width: Any = 0
    stride: Any = 0
    top: Any = 0
    left: Any = 0
    output_height: Any = 0
    output_width: Any = 0
    first_pixel: Any = 0  # the index of the first output pixel, and the distances to the next ones
    next_column: Any = 0
    next_row: Any = 0
    next_image: Any = 0
    padding: Any = 0  # the place of a pixel that stands in for those outside the image
    weights: Any = 0  # a place
    scales: Any = 0  # the place of a kernel's other constants
    vectors: Any = 0  # of output channels
    panel: Any = 0  # the vectors in each panel of the weights
    outputs: Any = 0  # the place of the first `Output`
    output_count: Any = 0
    operands: Any = 0  # the place of the first `Operand`


class Operand(NamedTuple):
    """A tensor that a step reads or writes, beside its input and its outputs."""

    place: Any
    stride: Any


class Output(NamedTuple):
    """Where some of a step's channels go, as `relu(sum * gain + bias + residual)`."""

    first: Any = 0  # the vector that they start at
    channels: Any = 0
    place: Any = 0
    stride: Any = 0
    type: Any = 0
    gain: Any = 0  # a place, as is `bias`
    bias: Any = 0
    relu: Any = 0
    residual: Any = 0
    residual_stride: Any = 0
    residual_type: Any = 0


def size_of(record: Any) -> int:
    return 8 * len(record._fields)


def place(buffer: int, offset: int = 0) -> int:
    return (buffer << OFFSET_BITS) + offset


def ceil_div(a: Any, b: Any) -> Any:
    return (a + b - 1) // b


def round_up(a: Any, b: Any) -> Any:
    return ceil_div(a, b) * b
