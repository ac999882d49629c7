"""`flax-inception predict`."""

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..errors import UserError
from . import bulk


def predict(
    model: bulk.ModelName,
    images: bulk.ImagePaths,
    top: Annotated[int, Option(min=1, metavar="K", help="Classes to give an image.")] = 5,
    precision: bulk.Precision = "float32",
    calibration: bulk.Calibration = None,
    crops: bulk.Crops = 1,
    others: bulk.Others = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object an image.")] = False,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Also write a .csv table.")] = None,
    explain: Annotated[
        Path | None,
        Option(metavar="FILE", help="Also draw each image's Grad-CAM, as .png, .svg or .pdf."),
    ] = None,
    target: Annotated[
        str | None,
        Option(
            "--class", metavar="NAME_OR_INDEX", help="What to explain. [default: the likeliest]"
        ),
    ] = None,
    layer: Annotated[
        str | None,
        Option(
            metavar="NAME", help="Where to explain. [default: the last with weights and a grid]"
        ),
    ] = None,
    image_size: bulk.ImageSize = None,
    mean: bulk.Mean = None,
    std: bulk.Std = None,
    labels: bulk.Labels = None,
    white: bulk.White = None,
) -> None:
    """Classify images, and draw their Grad-CAM.

    \b
    Example:
      flax-inception predict inception_v3.tv_in1k cat.jpg holiday/ --top 3
    """
    bulk.check_output(csv, ".csv")
    bulk.check_output(explain, ".png", ".svg", ".pdf")
    if not explain and (target, layer) != (None, None):
        raise UserError("--class and --layer choose what --explain draws. Add --explain FILE.png.")
    if explain and others:
        raise UserError("--explain takes a single network. Leave --ensemble out.")

    from ..compiler import platforms

    platforms.setup()

    from ..inference.inputs import as_source
    from ..reports.text import csv_rows, printable

    source = as_source(images)
    classifier: Any = bulk.load_together(model, others, image_size, mean, std, labels, white)
    if explain:
        from ..reports.explanation import FIGURE, check_drawable, draw_explanation

        classes = check_drawable(classifier, len(source), target, layer, explain)

    with bulk.watching("Predicting") as watch:
        kept = []
        with ExitStack() as files:
            write = files.enter_context(csv_rows(csv)) if csv else lambda row: None
            write(["path", "rank", "index", "label", "probability"])
            for path, predictions in classifier.predict_each(
                source, top, precision=precision, calibration=calibration, crops=crops, watch=watch
            ):
                if as_json:
                    fields = [prediction._asdict() for prediction in predictions]
                    text = json.dumps({"path": path, "predictions": fields})
                else:
                    lines = (f"{p.probability:8.1%}  {printable(p.label)}" for p in predictions)
                    text = "\n".join([printable(path), *lines])
                _show(text, files_wanted=bool(csv or explain))
                for rank, prediction in enumerate(predictions, start=1):
                    write([path, rank, *prediction])
                if explain:
                    kept.append((path, predictions))
        if explain and kept:
            paths, results = zip(*kept, strict=True)
            figure = draw_explanation(classifier, as_source(paths), results, classes[:1], layer)
            FIGURE.save(figure, explain)


def _show(text: str, files_wanted: bool) -> None:
    """When the reader leaves, as `head` does, the work goes on only for the sake of its files."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        if not files_wanted:
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
