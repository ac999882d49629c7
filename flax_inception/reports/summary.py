"""Where networks spend their parameters and multiply-adds, as tables and as a picture."""

import math
import os
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from ..cost import Cost, LayerCost
from .figures import ACCENT, FigureKind
from .text import printable

FIGURE = FigureKind(inches=12, dpi=110)


@dataclass(frozen=True)
class Summary:
    """A named network's cost on inputs of one shape."""

    name: str
    input_shape: tuple[int, ...]
    cost: Cost

    @property
    def stages(self) -> list[LayerCost]:
        """The stages that cost something or change the shape, which dropout does not."""
        stages = self.cost.stages
        shapes_before = (self.input_shape, *(stage.shape for stage in stages))
        return [
            stage
            for stage, before in zip(stages, shapes_before, strict=False)
            if stage.params or stage.macs or stage.shape != before
        ]

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "params": self.cost.params,
            "macs": self.cost.macs,
            "flops": self.cost.flops,
            "input_shape": self.input_shape,
            "stages": [asdict(stage) for stage in self.stages],
        }


def stage_table(summary: Summary) -> Table:
    """One network, stage by stage."""
    cost = summary.cost
    table = _table("Stage", "Output", "Parameters", "MACs", title=_text(summary.name))
    table.add_row("input", _size(summary.input_shape))
    for stage in summary.stages:
        counts = (f"{value:,}" if value else "" for value in (stage.params, stage.macs))
        table.add_row(_text(stage.name), _size(stage.shape), *counts)
    table.add_section()
    table.add_row("total", "", f"{cost.params:,}", f"{cost.macs:,}", style="bold")
    table.caption = f"{cost.flops:,} FLOPs an image (2 x MACs)"
    return table


def comparison_table(summaries: list[Summary]) -> Table:
    """The networks' totals beside each other."""
    table = _table("Network", "Input", "Parameters", "MACs", "FLOPs")
    for summary in summaries:
        totals = summary.cost.params, summary.cost.macs, summary.cost.flops
        name, shape = _text(summary.name), _size(summary.input_shape)
        table.add_row(name, shape, *(f"{n:,}" for n in totals))
    return table


def plot(summaries: list[Summary], path: str | os.PathLike[str]) -> None:
    """Draw each network's parameters and MACs as bars, split by the grid that they are spent on."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    from .drawing import write

    figure = Figure(figsize=(FIGURE.inches, 1.4 + 0.6 * len(summaries)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    measures = (("params", "Parameters"), ("macs", "Multiply-adds (MACs) an image"))
    for axes, (measure, title) in zip(panels, measures, strict=True):
        for row, summary in enumerate(summaries):
            _draw_bar(axes, row, summary, measure)
        axes.set_title(title)
        axes.set_xlim(0, 1)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(left=False)
    panels[0].set_yticks([])
    for row, summary in enumerate(summaries):
        name = summary.name if len(summary.name) <= 40 else f"…{summary.name[-39:]}"
        write(panels[0], -0.02, row, name, ha="right", va="center")
    panels[0].invert_yaxis()
    figure.supxlabel("Share of each total, by the grid that a stage puts out", fontsize="medium")
    FIGURE.save(figure, path)


def _draw_bar(axes: Any, row: int, summary: Summary, measure: str) -> None:
    from matplotlib import colormaps
    from matplotlib.ticker import EngFormatter

    total, start = getattr(summary.cost, measure), 0.0
    for grid, stages in groupby(summary.stages, lambda stage: (stage.shape or ())[:-1]):
        share = sum(getattr(stage, measure) for stage in stages) / total
        # The colour follows the reduction from the input, so that it means the same in every bar.
        halvings = math.log2(summary.input_shape[0] / grid[0]) if grid else None
        colour = ACCENT if halvings is None else colormaps["Blues"](0.15 + halvings / 10)
        axes.barh(row, share, left=start, height=0.7, color=colour, edgecolor="white")
        label = _size(grid) or "dense"
        if share > 0.016 * len(label):
            axes.text(start + share / 2, row, label, ha="center", va="center", fontsize="small")
        start += share
    axes.text(1.01, row, EngFormatter(places=1, sep="")(total), va="center")


def _table(first: str, *others: str, title: Text | None = None) -> Table:
    # On a narrow terminal a number folds onto the next line, and never loses digits.
    numbers = (Column(header, justify="right", overflow="fold") for header in others)
    return Table(
        Column(first, overflow="fold"), *numbers, title=title, box=box.SIMPLE, padding=(0, 0, 0, 1)
    )


def _text(name: str) -> Text:
    """Rich would read a file's `[red]` as a colour."""
    return Text(printable(name))


def _size(shape: tuple[int, ...] | None) -> str:
    return "x".join(map(str, shape or ()))
