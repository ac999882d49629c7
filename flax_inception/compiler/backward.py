"""The backward pass of a graph, as another graph."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..layers.window import POINT
from .graph import (
    FLOAT32,
    UINT8,
    AllReduce,
    ByChannel,
    Concat,
    Conv,
    Graph,
    KernelGradient,
    Layer,
    Node,
    Opaque,
    Pool,
    Split,
    Tensor,
    channel_vector,
    weights_of,
)
from .passes import fuse
from .rewrites import is_on

MAX_TAPS = 200  # of a pool, whose argmax is a byte


def has_backward(node: Node, learns: Callable[[Any], bool]) -> bool:
    """Whether this file differentiates the node, given which of its weights learn."""
    if isinstance(node, ByChannel | AllReduce):
        return is_on("norm_backward")
    if not isinstance(node, Layer):
        return True
    if isinstance(node, Pool) and node.kind == "max" and not is_on("pool_argmax"):
        return False
    if learns(node.gain) or learns(getattr(node, "pixel_gain", None)):
        return False
    if not isinstance(node, Conv | Pool):
        return True
    # The transpose of a global pool or a dense layer would spend its time on padding.
    is_global = node.out.shape[1:3] == (1, 1) and np.prod(node.window.size) > 9
    return not (is_global or (isinstance(node, Pool) and np.prod(node.window.size) > MAX_TAPS))


class Differentiated:
    """A graph, differentiated by the `wanted` inputs and weights, which are tensors here.

    `forward` also puts out what a backward pass may read. `seeds` has a tensor for the gradient of
    each output that learns.
    """

    def __init__(self, graph: Graph, wanted: Sequence[Tensor]) -> None:
        self._wanted, self._learning, nodes = wanted, set(wanted), []
        for node in graph.nodes:
            weights = (each for each in weights_of(node).values() if isinstance(each, Tensor))
            if not _is_statistic(node) and self._learning.intersection([*node.inputs, *weights]):
                self._learning.update(node.outputs)
                if isinstance(node, Pool) and node.kind == "max":
                    node = replace(node, argmax=Tensor(node.out.shape, UINT8))
            nodes.append(node)
        self._graph = replace(graph, nodes=nodes)
        self.seeds = {out: _like(out) for out in graph.outputs if out in self._learning}
        made = {tensor for node in nodes for tensor in node.outputs}
        self.saved = [tensor for tensor in self.backward(self.seeds).inputs if tensor in made]
        self.forward = Graph(nodes, list(dict.fromkeys([*graph.outputs, *self.saved])))

    def backward(self, seeds: dict[Tensor, Tensor]) -> Graph:
        """From some of the `seeds`, with the others zero, to the wanted gradients."""
        tape = Backward(self._graph, self._learning, seeds)
        return fuse(Graph(tape.nodes, list(map(tape.gradient_of, self._wanted))).pruned())


class Backward:
    """Walks a graph from its end, and writes the `nodes` that give each tensor's gradient."""

    def __init__(self, graph: Graph, learning: set[Tensor], seeds: dict[Tensor, Tensor]) -> None:
        self._learning, self._gradients, users = learning, dict(seeds), graph.users()
        # The results of ReLUs that have one use. If that is a concatenation, it holds them.
        relus = (node.out for node in graph.nodes if isinstance(node, Layer) and node.relu)
        self._rectified = {tensor for tensor in relus if len(users[tensor]) == 1}
        # Only whole tensors are saved. Their parts are taken from them again, which is no work.
        self.nodes: list[Node] = [node for node in graph.nodes if isinstance(node, Split)]
        for node in reversed(graph.nodes):
            if not any(tensor in self._gradients for tensor in node.outputs):
                continue
            if isinstance(node, Layer):
                self._layer(node)
            elif isinstance(node, ByChannel):
                self._batch_norm(node)
            elif isinstance(node, Concat):
                self._concat(node)
            elif isinstance(node, Split):
                self._emit(Concat(tuple(map(self.gradient_of, node.outputs)), out := _like(node.x)))
                self._add(node.x, out)

    def gradient_of(self, tensor: Tensor) -> Tensor:
        if tensor in self._gradients:
            return self._gradients[tensor]
        zeros = _like(tensor)  # as for what feeds only the batch statistics
        return self._emit(Opaque(lambda: [jnp.zeros(zeros.shape, zeros.dtype)], (), (zeros,)))

    def _emit(self, node: Node) -> Tensor:
        self.nodes.append(node)
        return node.outputs[0]

    def _add(self, tensor: Any, gradient: Tensor) -> None:
        """Nodes whose gradients nothing learns from are pruned afterwards."""
        if not isinstance(tensor, Tensor) or tensor not in self._learning:
            return
        if earlier := self._gradients.get(tensor):
            gradient = self._emit(Layer(x=gradient, out=_like(tensor), residual=earlier))
        self._gradients[tensor] = gradient

    def _layer(self, layer: Layer) -> None:
        x, g = layer.x, self._gradients[layer.out]
        if layer.relu:
            g = self._emit(ByChannel("relu_gradient", (layer.out, g), (), (_like(g),)))
        self._add(layer.residual, g)
        self._add(layer.bias, self._emit(ByChannel("channel_sums", (g,), (), (channel_vector(g),))))
        if isinstance(layer, Conv):
            out, settings = Tensor(layer.kernel.shape, FLOAT32), (layer.dtype, layer.precision)
            self._add(layer.kernel, self._emit(KernelGradient(x, g, out, layer.window, *settings)))
        if isinstance(layer, Pool) and layer.pixel_gain is not None:
            gain = layer.pixel_gain
            g = self._emit(Pool(x=g, out=_like(g), kind="sum", window=POINT, pixel_gain=gain))
            layer = replace(layer, pixel_gain=None)
        linear = replace(layer, x=g, out=_like(x), bias=None, residual=None, relu=False)
        if isinstance(linear, Pool) and linear.kind == "response_norm":
            g = g if linear.is_bare else self._emit(Layer(x=g, out=_like(g), gain=layer.gain))
            self._add(x, self._emit(ByChannel("response_norm_gradient", (x, g), (), (_like(x),))))
        elif isinstance(linear, Conv | Pool):
            self._add(x, self._emit(replace(linear, transposed=True)))
        else:
            self._add(x, g if linear.is_bare else self._emit(linear))

    def _batch_norm(self, norm: ByChannel) -> None:
        (x,), (*_, scale, offset) = norm.images, norm.vectors
        images = x, self._gradients[norm.outputs[0]]
        sums = tuple(channel_vector(x) for _ in range(3))
        self._emit(replace(norm, kind="norm_sums", images=images, outputs=sums))
        self._add(offset, sums[0])
        self._add(scale, sums[1])
        if axis := norm.axis:
            local, sums = sums, tuple(map(_like, sums))
            self._emit(AllReduce(lambda *each: list(axis.mean(jnp.stack(each))), local, sums))
        vectors, out = (*norm.vectors, *sums), (_like(x),)
        self._add(
            x, self._emit(ByChannel("norm_gradient", images, vectors, out, norm.epsilon, norm.relu))
        )

    def _concat(self, concat: Concat) -> None:
        parts, whole, g = concat.inputs, concat.out, self._gradients[concat.out]
        again = (
            part
            if part in self._rectified and part.dtype == whole.dtype
            else Tensor(part.shape, whole.dtype)
            for part in parts
        )
        self._emit(Split(whole, tuple(again)))
        self._emit(split := Split(g, tuple(Tensor(part.shape, g.dtype) for part in parts)))
        for part, gradient in zip(parts, split.outputs, strict=True):
            self._add(part, gradient)


def _is_statistic(node: Node) -> bool:
    """`norm_gradient` accounts for these, and the running averages have no gradient."""
    return isinstance(node, AllReduce) or (isinstance(node, ByChannel) and node.kind == "moments")


def _like(tensor: Tensor) -> Tensor:
    return Tensor(tensor.shape, tensor.dtype)
