"""`flax-inception evaluate`."""

import json
import sys
from typing import Annotated

from typer import Argument, Option

from . import bulk

UNRECORDED = (
    "This model's format does not record its training images. "
    "It knows them only in the very folder that it was trained on."
)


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
            help="Of data without a split, score only the fifth that training holds out; or score "
            "all, also what the model has learned from. [default: all that it has not]",
            show_default=False,
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    image_size: bulk.ImageSize = None,
    mean: bulk.Mean = None,
    std: bulk.Std = None,
    labels: bulk.Labels = None,
    white: bulk.White = None,
) -> None:
    """Score a model on the data's held-out split, or on all of it if it has none."""
    from ..compiler import platforms

    platforms.setup()

    from ..data.datasets import open_dataset
    from ..reports.text import printable

    dataset = open_dataset(data)
    classifier = bulk.load_together(model, others, image_size, mean, std, labels, white)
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
        if score.left_out:
            print(
                f"Left out {score.left_out:,} images that the model was trained on (see --all).",
                file=sys.stderr,
            )
        elif held_out is None and dataset.whole is not None and classifier.trained_on.format_1:
            print(UNRECORDED, file=sys.stderr)
