"""int8: uint8 activations, int8 kernels with a scale for each output channel, and int32 sums."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .graph import UINT8, Concat, Conv, Graph, Grid, Layer, Node, Tensor, is_bare_max_pool, is_known
from .sharing import Packed

MIN_CHANNELS = 12  # times the stride squared; with fewer, int8 is no quicker
TINY = 1e-12  # the least range, for a layer that is all zeros


class Range(NamedTuple):
    low: float
    high: np.ndarray | float
    mean: np.ndarray | float = 0.0  # of each channel


Name = tuple[str, int]


class Ranges(dict[Name, Range]):
    """It is never changed, so it can be a static argument."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


def named_tensors(graph: Graph) -> dict[Name, Tensor]:
    """The tensors that need a range, by names that hold for any size and precision."""
    convs = [node for node in graph.nodes if isinstance(node, Conv)]
    relus = [node for node in graph.nodes if isinstance(node, Layer) and node.relu]
    inputs = {("input", conv.number): conv.x for conv in convs}
    return inputs | {("relu", layer.relu_number): layer.out for layer in relus}


def quantise(graph: Graph, ranges: Ranges) -> Graph:
    """Run in int8 each convolution whose input has a range, but never the classifier."""
    found = {
        tensor: ranges[name] for name, tensor in named_tensors(graph).items() if name in ranges
    }
    _store_as_uint8(graph, found)

    def rewritten(node: Node) -> Node:
        if not (isinstance(node, Conv) and _suits_int8(node, graph)):
            return node
        if node.x.scale is None and node.x not in found:
            return node
        low, high, mean = found.get(node.x, Range(0, 0))
        each = np.ones(node.x.shape[3], np.float32)
        if node.x.scale is not None:
            return replace(node, dtype=UINT8, grid=Grid(node.x.scale, 0, mean * each))
        step = max(np.max(high, initial=0) - min(low, 0), TINY) / 255
        zero = round(-min(low, 0) / step)
        return replace(node, dtype=UINT8, grid=Grid(step * each, zero, mean * each))

    return replace(graph, nodes=list(map(rewritten, graph.nodes)))


def round_kernel(kernel: np.ndarray, grid: Grid) -> Packed:
    """The shift takes out the input's zero, and the mean error of the rounded weights."""
    columns = (kernel * grid.scale[:, None]).reshape(-1, kernel.shape[3])
    values, scale = round_columns(columns, 127, 255)
    steps = np.tile(grid.mean / grid.scale, kernel.shape[0] * kernel.shape[1])
    shift = steps @ columns - (steps + grid.zero) @ values * scale
    return Packed(values.astype(np.int8).reshape(kernel.shape), scale, shift)


def round_columns(
    matrix: np.ndarray, largest: int, factor: np.ndarray | int
) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers up to `largest`, and each column's scale. No sum of products with numbers up
    to `factor` can overflow int32."""
    sizes = np.abs(matrix)
    budget = 0.999 * 2**31 / factor - matrix.shape[-2] / 2  # rounding adds up to half to each
    scale = np.maximum(np.maximum(sizes.max(-2) / largest, sizes.sum(-2) / budget), 1e-30)
    scale = scale.astype(np.float32)
    return np.rint(matrix / scale[..., None, :]), scale


def _suits_int8(conv: Conv, graph: Graph) -> bool:
    """The classifier is cheap and decides close calls. A weight that is not finite must show."""
    classifies = conv.out.shape[1:3] == (1, 1) and not conv.relu and conv.out in graph.outputs
    wide = conv.x.shape[3] * conv.window.stride**2 >= MIN_CHANNELS
    return wide and not classifies and is_known(conv.kernel)


def _store_as_uint8(graph: Graph, ranges: dict[Tensor, Range]) -> None:
    """Each ReLU's output gets its own scale, which max-pools and concatenations pass on."""
    users = graph.users()

    def can_read(user: Node | None, tensor: Tensor) -> bool:
        if isinstance(user, Conv):
            return user.residual is not tensor and _suits_int8(user, graph)
        return isinstance(user, Concat) or (user is not None and is_bare_max_pool(user))

    barred = {t for t, nodes in users.items() if not all(can_read(node, t) for node in nodes)}
    while True:
        scales: dict[Tensor, np.ndarray] = {}
        for node in graph.nodes:
            if not isinstance(node, Layer | Concat) or node.out in barred:
                continue
            if isinstance(node, Concat) or is_bare_max_pool(node):
                if all(part in scales for part in node.inputs):
                    scales[node.out] = np.concatenate([scales[part] for part in node.inputs])
            elif node.relu and not node.residual and node.out in ranges:
                step = np.maximum(ranges[node.out].high, TINY) / 255
                scales[node.out] = np.full(node.out.shape[3], step, np.float32)
        mixed = [n for n in graph.nodes if isinstance(n, Concat) and n.out not in scales]
        if not (stranded := {part for node in mixed for part in node.inputs if part in scales}):
            break
        barred |= stranded
    for tensor, scale in scales.items():
        tensor.dtype, tensor.scale = UINT8, scale
