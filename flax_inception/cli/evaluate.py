"""`flax-inception evaluate`."""

import json
import sys
from typing import Annotated

from typer import Argument, Option

from . import bulk

FIFTH = "The model was trained on this data, so only its held-out fifth was scored (see --all)."
ALL = "This data has no held-out split, so all was scored. Any training images in it count too."


def evaluate(
    model: bulk.ModelName,
    data: Annotated[
        str, Argument(metavar="DATA", help="digits, synthetic, tfds:NAME or a folder.")
    ],
    precision: bulk.Precision = "float32",
    calibration: bulk.Calibration = None,
    crops: bulk.Crops = 1,
    others: bulk.Others = None,
    held_out: Annotated[
        bool | None,
        Option(
            "--held-out/--all",
            help="Of data without a split, score the fifth that training leaves out, or all. "
            "[default: that fifth if the model was trained on this data]",
            show_default=False,
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Score a model on the data's held-out split, or on all of it if it has none."""
    from .. import runtime

    runtime.setup()

    from ..data.datasets import open_dataset
    from ..reports.text import printable

    dataset = open_dataset(data)
    classifier = bulk.load_together(model, others)
    with bulk.watching("Evaluating") as watch:
        score = classifier.evaluate(
            dataset,
            held_out=held_out,
            precision=precision,
            calibration=calibration,
            crops=crops,
            watch=watch,
        )
        if as_json:
            per_class = [row._asdict() for row in score.per_class]
            print(json.dumps({**vars(score), "per_class": per_class}))
        else:
            print("  Top-1   Images  Class")
            for row in score.per_class:
                print(f"{row.top1:7.1%} {row.count:8,}  {printable(row.label)}")
            print(
                f"\nTop-1 {score.top1:.2%}, top-5 {score.top5:.2%} and loss {score.loss:.4f} "
                f"on {score.count:,} images."
            )
        if held_out is None and dataset.whole is not None and classifier.trained_on:
            scored = dataset.to_score(classifier.trained_on)
            print(ALL if scored is dataset.whole else FIFTH, file=sys.stderr)
