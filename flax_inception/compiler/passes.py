"""Rewrites from graph to graph that pay on any platform."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from ..layers.window import POINT
from .graph import (
    ByChannel,
    Conv,
    Graph,
    Layer,
    Node,
    Pool,
    Split,
    Tensor,
    is_dense,
    namespace,
    normalises,
)
from .rewrites import is_on


def simplify(graph: Graph) -> Graph:
    return move_pools(fuse(graph))


def fuse(graph: Graph) -> Graph:
    """Fold each bias, batch norm, residual sum, ReLU and conversion into the layer before it."""
    users, nodes = graph.users(), dict[Node, None]()  # a dict, to remove from it and keep the order
    producers: dict[Tensor, Layer | ByChannel] = {}
    for node in graph.nodes:
        if type(node) is Layer:
            for after in _either_way(node):
                before = producers.get(after.x)
                if before and len(users[after.x]) == 1 and (both := _compose(before, after)):
                    del nodes[before]
                    node = both
                    break
        nodes[node] = None
        if isinstance(node, Layer):
            producers[node.out] = node
        elif normalises(node):
            producers[node.outputs[0]] = node
    return replace(graph, nodes=list(nodes))


def move_pools(graph: Graph) -> Graph:
    """An average pool commutes with a 1x1 convolution, and has fewer channels to move after it."""
    if not is_on("move_pools"):
        return graph
    users, nodes = graph.users(), list[Node]()
    pools = {node.out: node for node in graph.nodes if _is_average(node) and isinstance(node, Pool)}
    for node in graph.nodes:
        if (
            isinstance(node, Conv)
            and node.window == POINT
            and node.out.shape[3] < node.x.shape[3]
            and node.x in pools
            and len(users[node.x]) == 1
        ):
            nodes += _swapped(pools[node.x], node)
        else:
            nodes.append(node)
    return replace(graph, nodes=nodes).pruned()


def fold_gains(graph: Graph, learning: Container[Tensor]) -> Graph:
    """Move each gain into its kernel, where its gradient needs no activation."""

    def folded(node: Node) -> Node:
        if isinstance(node, Conv) and node.gain is not None and node.out in learning:
            return replace(node, kernel=node.kernel * node.gain.reshape(1, 1, 1, -1), gain=None)
        return node

    return replace(graph, nodes=list(map(folded, graph.nodes)))


def merge_siblings(graph: Graph, learning: Container[Tensor]) -> Graph:
    """The 1x1s that open a block's branches become one, and so do their gradients: the input is
    read once, and its gradient written once."""
    if not is_on("merge_siblings"):
        return graph
    groups: dict[object, list[Any]] = {}
    for node in graph.nodes:
        key: object = node
        if isinstance(node, Conv) and node.window == POINT and node.out in learning:
            alike = node.x, node.dtype, node.out.dtype, node.precision, node.relu, node.bias is None
            key = node if node.residual or is_dense(node) else alike
        groups.setdefault(key, []).append(node)
    return replace(graph, nodes=[node for group in groups.values() for node in _merged(group)])


def _merged(convs: list[Any]) -> list[Node]:
    if len(convs) == 1:
        return convs
    first, parts = convs[0], tuple(conv.out for conv in convs)
    kernels, biases = [conv.kernel for conv in convs], [conv.bias for conv in convs]
    xp, bias = namespace(*kernels, *biases), None
    if first.bias is not None:
        bias = xp.concatenate([xp.broadcast_to(c.bias, c.out.shape[3:]) for c in convs])
    kernel = xp.concatenate(kernels, 3)
    whole = Tensor((*first.out.shape[:3], kernel.shape[3]), first.out.dtype)
    return [replace(first, out=whole, kernel=kernel, bias=bias), Split(whole, parts)]


def _either_way(layer: Layer) -> list[Layer]:
    """A sum can be folded into either of its terms."""
    if not layer.residual:
        return [layer]
    return [layer, replace(layer, x=layer.residual, residual=layer.x)]


def _compose(first: Layer | ByChannel, then: Layer) -> Layer | ByChannel | None:
    only_relu = then.gain is None and then.bias is None and not then.residual
    if isinstance(first, ByChannel):
        relu = first.relu or then.relu
        return replace(first, outputs=(then.out,), relu=relu) if only_relu else None
    if only_relu:
        last = first if first.relu else then
        return replace(first, out=then.out, relu=last.relu, relu_number=last.relu_number)
    if first.relu or first.residual:
        return None
    gains = [layer.gain for layer in (first, then) if layer.gain is not None]
    if len(gains) == 2 and any(isinstance(gain, Tensor) for gain in gains):
        return None  # in a backward pass, a traced gain has no array yet
    bias = None if first.bias is None else _times(first.bias, then.gain)
    return replace(
        first,
        out=then.out,
        gain=_times(first.gain, then.gain),
        bias=then.bias if bias is None else bias if then.bias is None else bias + then.bias,
        residual=then.residual,
        relu=then.relu,
        relu_number=then.relu_number,
        sources=first.sources | then.sources,
    )


def _times(a: Any, b: Any) -> Any:
    return b if a is None else a if b is None else a * b


def _is_average(node: Node) -> bool:
    if not (isinstance(node, Pool) and node.kind == "sum" and node.window.stride == 1):
        return False
    uniform = node.gain is None or node.gain.size == 1
    return uniform and replace(node, gain=None).is_bare and node.x.shape == node.out.shape


def _swapped(pool: Pool, conv: Conv) -> list[Node]:
    sums = Tensor(conv.out.shape, conv.dtype)
    moved = "gain", "bias", "residual", "relu", "relu_number", "sources"
    rest: dict[str, Any] = {name: getattr(conv, name) for name in moved}
    bare: dict[str, Any] = {name: getattr(Layer, name) for name in moved}
    rest["gain"] = _times(pool.gain, conv.gain)
    return [replace(conv, x=pool.x, out=sums, **bare), replace(pool, x=sums, out=conv.out, **rest)]
