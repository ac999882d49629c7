"""`flax-inception evaluate`."""

import json
import sys
from typing import Annotated

from typer import Argument, Option

from . import bulk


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
        bool,
        Option("--held-out", help="Of data without a split, score the fifth that training skips."),
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Score a model on the data's held-out split, or on all of it if it has none."""
    from .. import runtime

    runtime.setup()

    from ..data.datasets import open_dataset
    from ..reports.text import printable
    from ..weights.pretrained import TAGS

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
        if dataset.whole is not None and not held_out and model not in TAGS:
            print(
                "The data has no held-out split, so all of it was scored. If the model was trained "
                "on it, add --held-out to score only the images that it never saw.",
                file=sys.stderr,
            )
