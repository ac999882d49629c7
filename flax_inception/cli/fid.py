"""`flax-inception fid`."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from . import bulk

if TYPE_CHECKING:
    from ..metrics.scores import Report
    from ..metrics.summary import Summary

TITLES = {"fid": "FID", "sfid": "sFID", "kid": "KID", "is": "Inception Score"}


def fid(
    samples: Annotated[
        str,
        Argument(
            metavar="SAMPLES", help="A folder, a zip file, or an .npz of images or statistics."
        ),
    ],
    reference: Annotated[
        str | None, Argument(metavar="REFERENCE", help="The real images, in any such form.")
    ] = None,
    metrics: Annotated[
        str,
        Option(
            metavar="LIST",
            help="With commas, from: fid, sfid, kid, is, precision, recall, density, coverage.",
        ),
    ] = "fid",
    resize: Annotated[
        Literal["tensorflow", "pytorch", "clean"],
        Option(help="As in ADM and torch-fidelity, in pytorch-fid, or in clean-fid."),
    ] = "tensorflow",
    value_range: Annotated[
        str | None,
        Option(metavar="BLACK,WHITE", help="Of arrays that are not uint8, such as -1,1."),
    ] = None,
    weights: Annotated[
        Path | None,
        Option(metavar="FILE", help="The 2015 Inception network. [default: downloaded once]"),
    ] = None,
    save_stats: Annotated[
        Path | None,
        Option(metavar="FILE.npz", help="Write the statistics of SAMPLES, to use in their place."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the scores as one JSON line.")] = False,
) -> None:
    """Score generated images: FID and its relatives.

    \b
    Example:
      flax-inception fid samples/ photos/ --metrics fid,kid,is
    """
    from ..compiler import platforms

    platforms.setup()

    from ..metrics.scores import report
    from ..metrics.statistics import metric_names
    from ..reports.text import printable

    with ExitStack() as stack:
        bars: dict[str, Any] = {}

        def watch(role: str, done: int, total: int | None) -> None:
            if role not in bars:
                stack.close()
                bars[role] = stack.enter_context(bulk.watching(role.capitalize()))
            bars[role](done, total, ())

        names = metric_names(metrics)
        levels: Any = None if value_range is None else value_range.split(",")
        result = report(
            samples, reference, names, weights, resize, levels, save_stats=save_stats, watch=watch
        )
    notes = sys.stderr if as_json else sys.stdout
    print(json.dumps(result.scores) + "\n" if as_json else _table(result.scores), end="")
    print(_basis(result), file=notes)
    if save_stats:
        print(f"Wrote the statistics to {printable(str(save_stats))}.", file=notes)


def _table(scores: dict[str, float]) -> str:
    rows = {
        TITLES.get(name, name.capitalize()): f"{value:.6g}"
        + (f" ± {scores[f'{name}_std']:.3g}" if f"{name}_std" in scores else "")
        for name, value in scores.items()
        if not name.endswith("_std")
    }
    width = max(map(len, rows), default=0)
    return "".join(f"{title:{width}}  {text}\n" for title, text in rows.items())


def _basis(result: "Report") -> str:
    """What a paper must state beside the scores."""
    sets = (f"{role.capitalize()}: {_size(summary)}." for role, summary in result.sets.items())
    resize = result.settings.resize or "not recorded"
    unknown = [role for role, summary in result.sets.items() if not summary.settings.resize]
    if unknown and result.settings.resize:
        resize += f", but not recorded for the {unknown[0]}"
    return " ".join([*sets, f"Resize: {resize}."])


def _size(summary: "Summary") -> str:
    if summary.images is not None:
        return f"{summary.images:,} images"
    beside = {len(rows) for rows in summary.rows.values()}
    return "stored statistics" + (f" and {max(beside):,} images" if beside else "")
