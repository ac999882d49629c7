"""A region: the operations of one call into generated code, with their weights and constants."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...layers.window import POINT, Pair, Window
from ..graph import FLOAT32, Layer, Tensor, Weights, namespace
from .program import CONSTANTS, Kernel, place, round_up
from .target import Target


class Result(NamedTuple):
    """A tensor that an operation writes. `gain` and `bias` are places among the constants."""

    tensor: Tensor
    first: int = 0  # the vector of the operation's channels that it starts at
    gain: int = 0
    bias: int = 0
    relu: bool = False
    residual: Tensor | None = None


class Lattice(NamedTuple):
    """Every `step`-th row and column of an image, from these."""

    step: int = 1
    row: int = 0
    column: int = 0

    def size(self, tensor: Tensor) -> Pair:
        _, height, width, _ = tensor.shape
        return len(range(self.row, height, self.step)), len(range(self.column, width, self.step))


EVERY_PIXEL = Lattice()


@dataclass(eq=False)
class Operation:
    kernel: Kernel
    x: Tensor
    results: list[Result]
    depth: int
    vectors: int
    panel: int
    window: Window = POINT
    weights: Weights | None = None
    is_packed: bool = True  # if not, `weights` is [taps, rows, K], and each call packs it
    transposed_taps: np.ndarray | None = None  # or it is [taps, K, rows], and these are taken
    scales: int = 0
    padding: int = 0  # eight bytes of it
    operands: tuple[Tensor, ...] = ()  # whatever else it reads or writes
    lattice: Lattice = EVERY_PIXEL  # the pixels of its results that it writes
    over: Tensor | None = None  # what it has a tile for each pixel of, if not its first result

    @property
    def inputs(self) -> list[Tensor]:
        return [self.x, *(result.residual for result in self.results if result.residual)]

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.inputs, *self.operands, *(result.tensor for result in self.results)]

    @property
    def size(self) -> Pair:
        """Of its output."""
        return self.lattice.size(self.over or self.results[0].tensor)


@dataclass
class Region:
    """A concatenation or a split is no work: its parts are slices of the whole."""

    target: Target
    nonnegative: set[Tensor]
    inputs: list[Tensor]
    outputs: list[Tensor]
    whole_batch: bool = False  # whether each operation takes all the images before the next starts
    operations: list[Operation] = field(default_factory=list)
    slices: dict[Tensor, tuple[Tensor, int]] = field(default_factory=dict)  # whole, first channel
    constants: list[Weights] = field(default_factory=lambda: [np.zeros(16, np.float32)])
    _length: int = 16

    @property
    def images(self) -> int:
        return self.operations[0].x.shape[0]

    @property
    def weights(self) -> list[Weights]:
        return [op.weights for op in self.operations if op.weights is not None]

    def all_constants(self) -> Weights:
        return namespace(*self.constants).concatenate(self.constants)

    def constant(self, values: Weights) -> int:
        """Padded to a line of the cache, so a kernel may load any vector that starts in it."""
        values = values.astype(FLOAT32).reshape(-1)
        start, self._length = self._length, self._length + round_up(values.size, 16)
        self.constants += [values, np.zeros(-values.size % 16, np.float32)]
        return place(CONSTANTS, 4 * start)

    def result(self, layer: Layer, first: int = 0, scale: Any = 1, shift: Any = 0) -> Result:
        """The layer's true sums are the kernel's `* scale + shift`."""
        each = np.ones(layer.out.shape[3], np.float32)
        each = each if layer.out.scale is None else each / layer.out.scale
        gain = each if layer.gain is None else each * layer.gain
        bias = shift * gain if layer.bias is None else shift * gain + each * layer.bias
        places = self.constant(scale * gain), self.constant(bias)
        return Result(layer.out, first, *places, layer.relu, layer.residual)
