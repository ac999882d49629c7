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
        str, Argument(metavar="DATA", help="A folder, a CSV file, digits, synthetic or tfds:NAME.")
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
    """Score a model on labelled images.

    It takes the data's held-out split, or all of it if it has none.

    \b
    Example:
      flax-inception evaluate runs/pets pets/
    """
    from ..compiler import platforms

    platforms.setup()

    from ..data.datasets import open_dataset
    from ..reports import scores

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
            print(json.dumps(scores.as_json(score)))
        else:
            print(scores.as_text(score, classifier.labels))
        if score.left_out:
            print(
                f"Left out {score.left_out:,} images that the model was trained on (see --all).",
                file=sys.stderr,
            )
        elif held_out is None and dataset.whole is not None and classifier.trained_on.format_1:
            print(UNRECORDED, file=sys.stderr)
