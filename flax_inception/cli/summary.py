"""`flax-inception summary`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .bulk import check_output


def summary(
    names: Annotated[
        list[str], Argument(metavar="NAME...", help="Architectures, such as googlenet or vgg16.")
    ],
    image_size: Annotated[
        int | None, Option(min=1, help="The input's side in pixels. [default: each paper's]")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object a network.")] = False,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Also draw the costs, as .png, .svg or .pdf.")
    ] = None,
) -> None:
    """Count each stage's parameters and multiply-adds (MACs), and compare networks."""
    check_output(plot, ".png", ".svg", ".pdf")

    from rich.columns import Columns
    from rich.console import Console

    from .. import models
    from ..cost import count
    from ..reports import summary as report

    if plot:
        report.FIGURE.check(plot)
    summaries = []
    for name, network in [(name, models.create(name)) for name in names]:
        side = image_size or network.image_size
        shape = (side, side, network.channels)
        summaries.append(report.Summary(name, shape, count(network, shape)))

    if plot:  # first, so that `| head` cannot cut it off
        report.plot(summaries, plot)
    if as_json:
        for each in summaries:
            print(json.dumps(each.to_json()))
    else:
        console = Console()
        console.print(Columns(map(report.stage_table, summaries), padding=(1, 2)))
        if len(summaries) > 1:
            console.print(report.comparison_table(summaries))
