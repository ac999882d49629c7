"""Rewrites from graph to graph that pay on any platform."""

from dataclasses import replace
from typing import Any

from ..ops.window import POINT
from .graph import Conv, Graph, Layer, Node, Pool, Tensor


def simplify(graph: Graph) -> Graph:
    return move_pools(fuse(graph))


def fuse(graph: Graph) -> Graph:
    """Fold each bias, batch norm, residual sum, ReLU and conversion into the layer before it."""
    users, nodes = graph.users(), dict[Node, None]()  # a dict, to remove from it and keep the order
    producers: dict[Tensor, Layer] = {}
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
    return replace(graph, nodes=list(nodes))


def move_pools(graph: Graph) -> Graph:
    """An average pool commutes with a 1x1 convolution, and has fewer channels to move after it."""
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


def _either_way(layer: Layer) -> list[Layer]:
    """A sum can be folded into either of its terms."""
    if not layer.residual:
        return [layer]
    return [layer, replace(layer, x=layer.residual, residual=layer.x)]


def _compose(first: Layer, then: Layer) -> Layer | None:
    if then.gain is None and then.bias is None and not then.residual:
        last = first if first.relu else then
        return replace(first, out=then.out, relu=last.relu, relu_number=last.relu_number)
    if first.relu or first.residual:
        return None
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
