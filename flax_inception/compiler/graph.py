"""A network as the few kinds of layer that the compiler understands, between opaque equations."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from ..ops.window import Window

FLOAT32, BFLOAT16, UINT8 = map(np.dtype, (np.float32, jnp.bfloat16, np.uint8))

# What depends on no activation: a NumPy array if it is known while compiling, else a tracer.
Weights = Any


@dataclass(eq=False)
class Tensor:
    """An activation. Layers read and write [N, H, W, C], and a pass may change how it is stored."""

    shape: tuple[int, ...]
    dtype: np.dtype
    scale: np.ndarray | None = None  # in uint8, what one step of each channel is worth


class Grid(NamedTuple):
    """How a convolution reads uint8: as `(value - zero) * scale`, with a scale for each channel."""

    scale: np.ndarray
    zero: int
    mean: np.ndarray  # of the input, by which the rounding of the kernel is corrected


@dataclass(frozen=True, eq=False, kw_only=True)
class Layer:
    """`out = relu(f(x) * gain + bias + residual)`. Here `f` does nothing; subclasses have one."""

    x: Tensor
    out: Tensor
    gain: Weights | None = None
    bias: Weights | None = None
    residual: Tensor | None = None
    relu: bool = False
    relu_number: int = 0  # in the function's own order, which no pass changes
    sources: frozenset[int] = frozenset()  # the ids of the arrays that `gain` was computed from

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.x, self.residual) if self.residual else (self.x,)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.out,)

    @property
    def is_bare(self) -> bool:
        """Whether nothing follows `f`."""
        return self.gain is None and self.bias is None and not (self.residual or self.relu)


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv(Layer):
    """A dense layer is one too, whose window covers its input."""

    kernel: Weights  # [H, W, C, K]
    window: Window
    dtype: np.dtype  # of the factors; `x` is converted if it has another
    grid: Grid | None = None  # if that is uint8
    precision: Any = None
    number: int = 0  # as for a ReLU


@dataclass(frozen=True, eq=False, kw_only=True)
class Pool(Layer):
    """Local response normalisation is one too: it pools over neighbouring channels."""

    kind: Literal["max", "sum", "response_norm"]
    window: Window
    pixel_gain: Weights | None = None  # [H, W], for an average that does not count its padding


@dataclass(frozen=True, eq=False)
class Concat:
    """Along the channels."""

    inputs: tuple[Tensor, ...]
    out: Tensor

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.out,)


@dataclass(frozen=True, eq=False)
class Opaque:
    """Anything else, as a JAX function from the arrays of its inputs to those of its outputs."""

    function: Callable[..., Sequence[Any]]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


Node = Layer | Concat | Opaque


@dataclass(frozen=True)
class Graph:
    """Its nodes are in an order in which they can run."""

    nodes: list[Node]
    outputs: list[Tensor]
    given: dict[Tensor, Any] = field(default_factory=dict)  # the arrays that it starts from

    def users(self) -> dict[Tensor, list[Node | None]]:
        """The nodes that read each tensor, once for each time. None is the caller."""
        users: dict[Tensor, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for tensor in node.inputs:
                users[tensor].append(node)
        for tensor in self.outputs:
            users[tensor].append(None)
        return users

    def pruned(self) -> "Graph":
        """Without the nodes that no output needs."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        return replace(self, nodes=kept[::-1])


def is_known(*values: Any) -> bool:
    return all(value is None or isinstance(value, np.ndarray | np.generic) for value in values)


def namespace(*values: Any) -> Any:
    """NumPy for what is known, which is then done once and needs no compiling; else JAX."""
    return np if is_known(*values) else jnp


def nonnegative(graph: Graph) -> set[Tensor]:
    """The tensors that a ReLU has left without a negative value, or a negative zero."""
    found: set[Tensor] = set()
    for node in graph.nodes:
        passes_on = isinstance(node, Concat) or (
            isinstance(node, Pool) and node.is_bare and node.pixel_gain is None
        )
        if (isinstance(node, Layer) and node.relu) or (passes_on and found >= set(node.inputs)):
            found.update(node.outputs)
    return found


def is_bare_max_pool(node: Node) -> bool:
    return isinstance(node, Pool) and node.kind == "max" and node.is_bare
