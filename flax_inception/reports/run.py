"""A run's report: one HTML page that holds its own pictures."""

import base64
import io
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from html import escape

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image

from ..data.images import UnreadableImage
from ..data.sources import Source
from ..inference.scoring import ClassScore, ExampleScores, Score, summarise
from ..weights.run import Description
from .scores import MAX_CLASSES, most_confused

MAX_MISTAKES, THUMBNAIL = 24, 128
STYLE = """
body { font: 15px system-ui, sans-serif; max-width: 1000px; margin: 2em auto; padding: 0 1em }
img { max-width: 100% }
table { border-collapse: collapse }
td, th { padding: .25em .5em; text-align: left; font-weight: normal; overflow-wrap: anywhere }
.matrix td, .matrix thead th { text-align: center; min-width: 1.8em; font-size: 13px }
.scores td { text-align: right; min-width: 4.5em }
figure { display: inline-block; vertical-align: top; margin: 0 1em 1em 0; width: 148px }
figcaption { font-size: 13px; overflow-wrap: break-word }
small { color: #666 }
"""


def run_report(
    name: str,
    description: Description,
    records: Sequence[Mapping[str, float]],
    scores: ExampleScores,
    held_out: Source,
) -> str:
    """The curves, the classes' scores, the confusion matrix, the worst mistakes and settings."""
    classes = [escape(label) for label in description.labels]
    score = summarise(scores, classes)
    origin = {f"{what} from": where for what, where in description.origin.items() if where}
    settings = "".join(
        f"<tr><th>{escape(key)}<td>{escape(json.dumps(value, ensure_ascii=False))}"
        for key, value in (origin | description.options | description.settings).items()
    )
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><title>{escape(name)}: training report</title>
<style>{STYLE}</style>
<h1>{escape(name)}: {score.top1:.2%} on {len(scores.labels):,} held-out images</h1>
<h2>Curves</h2>{_curves(records)}
<h2>Classes</h2>{_classes(score)}
<h2>Confusion matrix</h2>{_confusion(score, classes)}
<h2>Worst mistakes</h2>{_mistakes(scores, classes, held_out, description.preprocessing.white)}
<h2>Settings</h2><table>{settings}</table></html>
"""


def _curves(records: Sequence[Mapping[str, float]]) -> str:
    panels = {
        "Loss": {"training (as optimised)": "loss", "held out": "held_out_loss"},
        "Accuracy": {"training batch": "accuracy", "held out": "held_out_top1"},
        "Learning rate": {"": "learning_rate"},
    }
    if not any("learning_rate" in record for record in records):  # a user's optimiser has its own
        del panels["Learning rate"]
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    for axes, (title, lines) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for label, key in lines.items():
            points = [(record["step"], record[key]) for record in records if key in record]
            marker = "o" if label == "held out" or len(points) == 1 else ""
            axes.plot(*zip(*points, strict=True), label=label, marker=marker, ms=4, linewidth=1)
        axes.set(title=title, xlabel="step")
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        if title == "Accuracy":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        if len(lines) > 1:
            axes.legend(frameon=False)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=130)
    return _inline(picture, f"{', '.join(panels)}, by step")


def _classes(score: Score) -> str:
    rows, note = score.per_class, ""
    if len(rows) > MAX_CLASSES:
        note = f" These {MAX_CLASSES} of {len(rows):,} classes have the lowest F1."
        rows = tuple(sorted(rows, key=lambda row: row.f1)[:MAX_CLASSES])
    named: list[tuple[str, ClassScore | Score]] = [(row.label, row) for row in rows]
    named.append(("<b>Macro average</b>", score))
    lines = "".join(
        f"<tr><th>{name}<td>{row.precision:.1%}<td>{row.recall:.1%}<td>{row.f1:.1%}"
        f"<td>{row.count:,}"
        for name, row in named
    )
    return (
        f"<p>The balanced accuracy is {score.balanced_accuracy:.2%}.{note}</p>"
        f'<table class="scores"><tr><th><td>Precision<td>Recall<td>F1<td>Images{lines}</table>'
    )


def _confusion(score: Score, classes: Sequence[str]) -> str:
    """A table, so that names in any script stay text. It shows the most confused classes."""
    counts = Counter({(truth, guess): count for truth, guess, count in score.confusion})
    totals = Counter({row.index: row.count for row in score.per_class})
    shown, note = most_confused(score), ""
    if len(shown) < len(classes):
        note = f" These {len(shown)} of the {len(classes):,} classes are the most often confused."

    def cell(truth: int, guess: int) -> str:
        count = counts[truth, guess]
        if not count:
            return "<td>"
        colour = "31, 119, 180" if truth == guess else "214, 39, 40"
        depth = 0.1 + 0.5 * count / totals[truth]
        return f'<td style="background: rgba({colour}, {depth:.2f})">{count}'

    def title(truth: int) -> str:
        number = "" if classes[truth] == str(truth) else f"<small>{truth}</small> "
        return number + classes[truth]

    # Columns are headed by the classes' numbers, which the rows explain.
    header = "".join(f"<th>{guess}" for guess in shown)
    rows = "".join(
        f"<tr><th>{title(truth)}"
        + "".join(cell(truth, guess) for guess in shown)
        + f"<td>{counts[truth, truth]}/{totals[truth]}"
        for truth in shown
    )
    return (
        f"<p>Rows are true classes, and columns are predictions.{note}</p>"
        f'<table class="matrix"><thead><tr><th>{header}<th>right</thead>{rows}</table>'
    )


def _mistakes(
    scores: ExampleScores, classes: Sequence[str], held_out: Source, white: float | None
) -> str:
    wrong = np.flatnonzero(scores.predictions != scores.labels)
    figures = []
    for row in wrong[np.argsort(-scores.losses[wrong], kind="stable")][:MAX_MISTAKES]:
        index = int(scores.indices[row])
        figures.append(
            f"<figure>{_picture(held_out, index, white)}<figcaption>"
            f"is <b>{classes[scores.labels[row]]}</b><br>"
            f"taken for <b>{classes[scores.predictions[row]]}</b>, {scores.confidences[row]:.0%}"
            f"<br><small>{escape(held_out.name(index))}</small></figcaption></figure>"
        )
    return "".join(figures) or "None."


def _picture(source: Source, index: int, white: float | None) -> str:
    with suppress(UnreadableImage):  # its channels may be data that no picture can show
        return _thumbnail(source.picture(index, _shrink, white))
    return ""


def _shrink(width: int, height: int) -> float:
    """Decode a large photo at no more than its thumbnail needs: twice as many pixels each way."""
    return max(width, height) / (2 * THUMBNAIL)


def _thumbnail(image: Image.Image) -> str:
    enlarging = max(image.size) < THUMBNAIL  # then its pixels stay sharp, as the network saw them
    method = Image.Resampling.NEAREST if enlarging else Image.Resampling.LANCZOS
    width, height = (max(round(side * THUMBNAIL / max(image.size)), 1) for side in image.size)
    image.resize((width, height), method).save(picture := io.BytesIO(), "png")
    return _inline(picture, "A misclassified image")


def _inline(png: io.BytesIO, alt: str) -> str:
    return (
        f'<img alt="{alt}" src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">'
    )
