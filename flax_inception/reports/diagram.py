"""A picture of a network's blocks and branches, with their shapes."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import flax.linen as nn
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from ..cost.counting import traced
from ..cost.dataflow import Node, dataflow
from ..inference.features import check_layer
from ..inference.model import Model
from ..layers import Network
from ..layers.foreign import adapt
from .drawing import NotebookFigure, write
from .figures import ACCENT, FigureKind
from .graph_layout import Layout, lay_out

FIGURE = FigureKind(inches=10, dpi=90)
ROW_INCHES = 0.68
MIN_LANES, BOX_WIDTH, BOX_HEIGHT = 6.5, 0.92, 0.68  # in lanes and rows
FONT_SIZE = 8
COLOURS = {"input": ACCENT, "conv": "#cfe2f5", "pool": "#d5ecd0", "dense": "#e3d7f0"}


def diagram(
    network: Model | nn.Module,
    input_shape: Sequence[int] | None = None,
    *,
    block: str | None = None,
    path: str | os.PathLike[str] | None = None,
) -> Figure:
    """Draw a network's blocks and branches, with each layer's output shape, from its trace.

    Args:
        network: a `Model`, or any Flax Linen module.
        input_shape: one example's shape. A `Model` and an architecture have their own.
        block: draw only the layers under this name.
        path: a .png, .svg or .pdf file to write. Only an earlier such picture is replaced.

    Returns:
        A Matplotlib figure, which a notebook shows. Equal blocks in a row are drawn once.

    Example:
        fi.diagram(fi.create("inception_v3"), block="Mixed_7b", path="block.png")
    """
    if path:
        FIGURE.check(path)
    if isinstance(network, Model):
        network, input_shape = network.module, input_shape or network.preprocessing.shape
    elif isinstance(network, Network):
        input_shape = input_shape or (network.image_size, network.image_size, network.channels)
    module = adapt(network) if isinstance(network, nn.Module) else network
    nodes = dataflow(traced(module, input_shape)[1])
    nodes, depth = (nodes, 0) if block is None else _inside(nodes, block)
    nodes, titles = _without_repeats(nodes, depth)
    figure = _draw(lay_out(nodes), titles, depth)
    if path:
        FIGURE.save(figure, path)
    return figure


def _inside(nodes: list[Node], block: str) -> tuple[list[Node], int]:
    """The block's nodes behind their inputs, and how deep it lies."""
    paths = {".".join(n.path[:i]): n.path[:i] for n in nodes for i in range(1, len(n.path) + 1)}
    check_layer(block, paths)
    depth = len(paths[block])
    inner = [node for node in nodes if node.path[:depth] == paths[block]]
    outer = (each for node in inner for each in node.inputs if each not in inner)
    inputs = {node: Node((), "input", node.shape) for node in outer}
    return [*inputs.values(), *_rewired(inner, inputs)], depth - 1


def _rewired(nodes: list[Node], stand_ins: dict[Node, Node]) -> Iterator[Node]:
    stand_ins = dict(stand_ins)
    for node in nodes:
        stand_ins[node] = replace(node, inputs=[stand_ins.get(each, each) for each in node.inputs])
        yield stand_ins[node]


def _without_repeats(nodes: list[Node], depth: int) -> tuple[list[Node], dict[str, list[Node]]]:
    """The nodes without blocks that repeat the one before, and each block's under its title."""
    kept: list[tuple[list[str], list[Node]]] = []
    stand_ins: dict[Node, Node] = {}
    readers = {node: [each for each in nodes if node in each.inputs] for node in nodes}
    for path, group in groupby(nodes, lambda node: node.path[: depth + 1]):
        block = [*group]
        for node in block:
            node.inputs = [stand_ins.get(each, each) for each in node.inputs]
        names, last = kept[-1] if kept else ([], [])
        if path and len(block) > 1 and _repeats(block, last, readers):
            stand_ins[block[-1]], readers[last[-1]] = last[-1], readers[block[-1]]
            names.append(".".join(path))
        else:
            kept.append(([".".join(path)], block))
    titles = {
        names[0] + (f" to {names[-1]}: {len(names)} times" if names[1:] else ""): block
        for names, block in kept
        if names[0] and len(block) > 1
    }
    return [node for _, block in kept for node in block], titles


def _repeats(block: list[Node], last: list[Node], readers: dict[Node, list[Node]]) -> bool:
    """Whether `block` does to the end of `last` what that did, and nothing else reads between."""

    def wiring(nodes: list[Node]) -> list[Any]:
        return [
            (n.operation, n.shape, [nodes.index(i) if i in nodes else i.shape for i in n.inputs])
            for n in nodes
        ]

    return (
        wiring(block) == wiring(last)
        and {each for node in block for each in node.inputs} <= {*block, last[-1]}
        and {each for node in (last[-1], *block[:-1]) for each in readers[node]} <= {*block}
    )


def _draw(layout: Layout, titles: dict[str, list[Node]], depth: int) -> Figure:
    points = [*layout.places.values(), *(point for arrow in layout.arrows for point in arrow)]
    lanes = max(2 * max(abs(lane) for lane, _ in points) + 1.5, MIN_LANES)
    rows, scale = max(row for _, row in points) + 1, MIN_LANES / lanes
    figure = NotebookFigure((FIGURE.inches, rows * ROW_INCHES * scale), FIGURE.dpi)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-lanes / 2, lanes / 2), ylim=(rows - 0.5, -0.5))
    axes.set_axis_off()
    half, size = BOX_HEIGHT / 2, FONT_SIZE * scale
    framed: set[Node] = set()
    for title, block in titles.items():
        top, *_, bottom = sorted(layout.places[node][1] for node in block)
        heading = {"size": 1.25 * size, "weight": "bold"}
        if {node for node, (_, row) in layout.places.items() if top <= row <= bottom} == {*block}:
            corner, sides = (0.1 - lanes / 2, top - 0.45), (lanes - 0.2, bottom - top + 0.9)
            axes.add_patch(Rectangle(corner, *sides, fc="#f7f7f7", ec="#cccccc", zorder=0))
            write(axes, 0.17 - lanes / 2, bottom + 0.3, title, **heading)
            framed.update(block)
        else:  # it stands beside other layers, which a frame would take in
            lane = layout.places[block[-1]][0]
            write(axes, lane + 0.05, bottom + 0.5, title, va="center", **heading)
    lines = [
        [(lane, row + side) for lane, row in arrow for side in (-half, half)][1:-1]
        for arrow in layout.arrows
    ]
    axes.add_collection(LineCollection(lines, colors="#666666", linewidths=0.9, zorder=1))
    for node, (lane, row) in layout.places.items():
        colour = next((COLOURS[kind] for kind in COLOURS if kind in node.operation), "#ffffff")
        corner = lane - BOX_WIDTH / 2, row - half
        axes.add_patch(Rectangle(corner, BOX_WIDTH, BOX_HEIGHT, fc=colour, ec="#666666", zorder=2))
        name = ".".join(node.path[depth + (node in framed) :]) if node.is_layer else ""
        texts = [*filter(None, (name, node.operation, "x".join(map(str, node.shape))))]
        for place, text in enumerate(texts):
            y, fitted = row + 0.2 * (place - (len(texts) - 1) / 2), size * min(1, 22 / len(text))
            write(axes, lane, y, text, size=fitted, ha="center", va="center")
    return figure
