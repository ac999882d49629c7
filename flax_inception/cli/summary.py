"""`flax-inception summary`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..errors import UserError
from .bulk import check_output


def summary(
    names: Annotated[
        list[str],
        Argument(
            metavar="MODEL...",
            help="Architectures such as googlenet, pretrained tags, run folders or weights files.",
        ),
    ],
    image_size: Annotated[
        int | None, Option(min=1, help="The input's side in pixels. [default: each model's own]")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object a network.")] = False,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Also draw the costs, as .png, .svg or .pdf.")
    ] = None,
    diagram: Annotated[
        Path | None, Option(metavar="FILE", help="Also draw the blocks and branches, likewise.")
    ] = None,
    block: Annotated[
        str | None, Option(metavar="NAME", help="Draw only this block in the diagram.")
    ] = None,
) -> None:
    """Count parameters and multiply-adds, and draw networks.

    \b
    Example:
      flax-inception summary googlenet vgg16
    """
    for picture in (plot, diagram):
        check_output(picture, ".png", ".svg", ".pdf")
    if block is not None and not diagram:
        raise UserError("--block chooses what --diagram draws. Add --diagram FILE.png.")
    if diagram and len(names) > 1:
        raise UserError(f"A diagram shows one network, not {len(names)}.")

    from rich.columns import Columns
    from rich.console import Console

    from ..cost import count
    from ..reports import summary as report

    if plot:
        report.FIGURE.check(plot)
    summaries = []
    for name, (network, shape) in [(name, _open(name)) for name in names]:
        shape = (image_size, image_size, shape[2]) if image_size else shape
        summaries.append(report.Summary(name, shape, count(network, shape)))

    # The pictures come first, so that `| head` cannot cut them off.
    if diagram:
        from ..reports.diagram import diagram as draw

        draw(network, shape, block=block, path=diagram)
    if plot:
        report.plot(summaries, plot)
    if as_json:
        for each in summaries:
            print(json.dumps(each.to_json()))
    else:
        console = Console()
        console.print(Columns(map(report.stage_table, summaries), padding=(1, 2)))
        if len(summaries) > 1:
            console.print(report.comparison_table(summaries))


def _open(name: str) -> tuple[Any, tuple[int, ...]]:
    """The module, and the shape of its input. Write `./lenet` for a run of such a name."""
    from .. import models

    if name in models.ARCHITECTURES or (name.isidentifier() and not Path(name).exists()):
        network = models.create(name)
        return network, (network.image_size, network.image_size, network.channels)

    from ..inference.load import load

    model = load(name)
    return model.module, model.preprocessing.shape
