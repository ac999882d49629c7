"""A network as the few kinds of layer that the compiler understands, between opaque equations."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple, TypeGuard

import jax.numpy as jnp
import numpy as np

from ..layers.batch_axis import BatchAxis
from ..layers.window import POINT, Window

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
    transposed: bool = False  # if so, it takes a gradient from the window's output to its input


@dataclass(frozen=True, eq=False, kw_only=True)
class Pool(Layer):
    """Local response normalisation is one too: it pools over neighbouring channels."""

    kind: Literal["max", "sum", "response_norm"]
    window: Window
    pixel_gain: Weights | None = None  # [H, W], for an average that does not count its padding
    transposed: bool = False
    argmax: Tensor | None = None  # each maximum's tap: a max-pool writes it, its transpose reads it

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (*super().inputs, self.argmax) if self.argmax and self.transposed else super().inputs

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.out, self.argmax) if self.argmax and not self.transposed else (self.out,)


@dataclass(frozen=True, eq=False)
class Concat:
    """Along the channels."""

    inputs: tuple[Tensor, ...]
    out: Tensor

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.out,)


@dataclass(frozen=True, eq=False)
class Split:
    """Along the channels."""

    x: Tensor
    outputs: tuple[Tensor, ...]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.x,)


@dataclass(frozen=True, eq=False)
class ByChannel:
    """One pass over `images`, with a value for each channel in each of `vectors`.

    With `norm` for the mean, variance, scale and offset, and `g` for a gradient:

        moments        x                    ->  mean, variance
        normalise      x; norm              ->  y
        norm_sums      x, g; norm           ->  the gradients of offset and scale; drift
        norm_gradient  x, g; norm, those    ->  the gradient of x, also through its moments
        relu_gradient  y, g                 ->  g where y is positive
        channel_sums   g                    ->  the gradient of a bias
        response_norm_gradient  x, g        ->  the gradient of x

    The drift is the sum of the standardised input, which only the mean's rounding keeps from zero.
    Left in the gradient, it would be multiplied by the mean of the convolution's input.
    """

    kind: str
    images: tuple[Tensor, ...]
    vectors: tuple[Tensor, ...]  # [1, 1, 1, C]
    outputs: tuple[Tensor, ...]
    epsilon: float = 0.0
    relu: bool = False
    axis: BatchAxis | None = None  # where the batch lies on several devices

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (*self.images, *self.vectors)


@dataclass(frozen=True, eq=False)
class KernelGradient:
    """Of a convolution of `x`, whose result has this `gradient`."""

    x: Tensor
    gradient: Tensor
    out: Tensor  # [H, W, C, K]
    window: Window
    dtype: np.dtype
    precision: Any = None

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.x, self.gradient

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.out,)


@dataclass(frozen=True, eq=False)
class Opaque:
    """Anything else, as a JAX function from the arrays of its inputs to those of its outputs."""

    function: Callable[..., Sequence[Any]]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    weights: tuple[Weights, ...] = ()  # its other operands, which `function` closes over


class AllReduce(Opaque):
    """Batch norm's exchange between devices."""


Node = Layer | Concat | Split | ByChannel | KernelGradient | Opaque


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

    def regions(self, kind: Callable[[Node], Any]) -> Iterator[tuple[Any, "Graph"]]:
        """The graph in parts whose nodes are of one kind, or of the kind None. Those wait for as
        long as they can, which leaves the other parts few and large."""
        levels: dict[Any, int] = {}  # even for the nodes that have a kind
        for node in self.nodes:
            level = max((levels.get(tensor, 0) for tensor in node.inputs), default=0)
            level += (level + (kind(node) is None)) % 2
            levels.update(dict.fromkeys((node, *node.outputs), level))
        users = self.users()
        for key, group in groupby(sorted(self.nodes, key=levels.__getitem__), kind):
            inside = dict.fromkeys(group)
            made = (tensor for node in inside for tensor in node.outputs)
            outputs = [t for t in made if any(user not in inside for user in users[t])]
            yield key, Graph(list(inside), outputs)

    @property
    def inputs(self) -> list[Tensor]:
        """The tensors that it needs and does not make."""
        made = {tensor for node in self.nodes for tensor in node.outputs}
        needed = [*(tensor for node in self.nodes for tensor in node.inputs), *self.outputs]
        return [tensor for tensor in dict.fromkeys(needed) if tensor not in made]


def weights_of(node: Node) -> dict[str, Weights]:
    """By the names of their fields."""
    found = {name: getattr(node, name, None) for name in ("kernel", "gain", "bias", "pixel_gain")}
    return {name: each for name, each in found.items() if each is not None}


def channel_vector(like: Tensor) -> Tensor:
    return Tensor((1, 1, 1, like.shape[3]), FLOAT32)


def is_known(*values: Any) -> bool:
    return all(value is None or isinstance(value, np.ndarray | np.generic) for value in values)


def namespace(*values: Any) -> Any:
    """NumPy for what is known, which is then done once and needs no compiling; else JAX."""
    return np if is_known(*values) else jnp


def nonnegative(graph: Graph) -> set[Tensor]:
    """The tensors that a ReLU has left without a negative value, or a negative zero."""
    found: set[Tensor] = set()
    for node in graph.nodes:
        passes_on = isinstance(node, Concat | Split) or (
            isinstance(node, Pool) and node.is_bare and node.pixel_gain is None
        )
        rectifies = node.relu if isinstance(node, Layer) else normalises(node) and node.relu
        if rectifies or (passes_on and found >= set(node.inputs)):
            found.update(node.outputs)
    return found


def normalises(node: Node) -> TypeGuard[ByChannel]:
    return isinstance(node, ByChannel) and node.kind == "normalise"


def is_dense(node: Node) -> TypeGuard[Conv | KernelGradient]:
    """Whether it is a product of matrices with a row for each image, or a gradient of one."""
    is_product = isinstance(node, Conv | KernelGradient) and node.window == POINT
    return is_product and node.inputs[0].shape[1:3] == (1, 1)


def is_bare_max_pool(node: Node) -> bool:
    return isinstance(node, Pool) and node.kind == "max" and node.is_bare
