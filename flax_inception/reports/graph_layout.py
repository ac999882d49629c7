"""Places for the boxes and arrows of a network's graph: a row for each step, a lane a branch."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean
from typing import NamedTuple

from ..cost.dataflow import Node

Point = tuple[float, int]  # lanes from the middle, and row


class Layout(NamedTuple):
    places: dict[Node, Point]
    arrows: list[list[Point]]


def lay_out(nodes: Sequence[Node]) -> Layout:
    """`nodes` come after their inputs. An arrow that passes a row takes a lane in it, as a box."""
    rows: dict[Hashable, int] = {}
    above: dict[Hashable, list[Hashable]] = defaultdict(list)
    routes: list[list[Hashable]] = []
    for node in nodes:
        rows[node] = max((rows[each] + 1 for each in node.inputs), default=0)
        for source in node.inputs:
            passed = [(source, row) for row in range(rows[source] + 1, rows[node])]
            for before, bend in zip([source, *passed], passed, strict=False):
                rows[bend], above[bend] = bend[1], [before]
            routes.append([source, *passed, node])
            above[node].append(routes[-1][-2])

    # Depth first from the end, so that branches stand in the order in which they are joined.
    seen: dict[Hashable, None] = {}
    waiting: list[Hashable] = [*nodes]
    while waiting:
        if (item := waiting.pop()) not in seen:
            seen[item] = None
            waiting += reversed(above[item])
    lanes: dict[Hashable, float] = {}
    for row in range(max(rows.values()) + 1):
        items = [item for item in seen if rows[item] == row]
        wanted = [fmean([lanes[each] for each in above[item]] or [0]) for item in items]
        lanes.update(zip(items, _spread(wanted) if len(items) > 1 else [0.0], strict=True))
    places = {item: (lanes[item], rows[item]) for item in rows}
    arrows = [[places[item] for item in route] for route in routes]
    return Layout({node: places[node] for node in nodes}, arrows)


def _spread(wanted: Sequence[float]) -> list[float]:
    """The nearest places that keep this order a lane apart, by isotonic regression."""
    pools: list[list[float]] = []
    for index, place in enumerate(wanted):
        pools.append([place - index])
        while len(pools) > 1 and fmean(pools[-2]) > fmean(pools[-1]):
            pools[-2:] = [pools[-2] + pools[-1]]
    means = (fmean(pool) for pool in pools for _ in pool)
    return [mean + index for index, mean in enumerate(means)]
