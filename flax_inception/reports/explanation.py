"""The picture that `predict --explain` draws: photo, activation map and top classes, a row each."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError
from ..inference.classifier import Prediction
from ..inference.explain import activation_maps
from ..inference.model import Model
from .figures import ACCENT, FigureKind
from .text import printable

MOST_PHOTOS = 48
MOST_BARS = 10
FIGURE = FigureKind(inches=9, dpi=90)


def check_drawable(path: Path, photos: int) -> None:
    """Refuse before any work."""
    if photos > MOST_PHOTOS:
        raise UserError(f"One picture holds at most {MOST_PHOTOS} photos, not {photos:,}.")
    FIGURE.check(path)


def draw_explanation(
    model: Model, results: Sequence[tuple[str, list[Prediction]]], path: str | os.PathLike[str]
) -> None:
    """Draw `model.predict_each`'s results for image files, with the map of each one's top class."""
    from matplotlib.figure import Figure

    files = [file for file, _ in results]
    maps = activation_maps(model, files, [predictions[0].index for _, predictions in results])
    figure = Figure(figsize=(FIGURE.inches, 2.8 * len(results)), layout="constrained")
    rows = figure.subplots(len(results), 3, squeeze=False, width_ratios=(1, 1, 1.3))
    for (photo, heat, bars), (file, predictions), cells in zip(rows, results, maps, strict=True):
        crop = model.preprocessing.crop(file)
        crop = crop[..., : 3 if crop.shape[2] >= 3 else 1]  # a model may take other bands too
        for axes, title in ((photo, Path(file).name), (heat, predictions[0].label)):
            axes.imshow(np.broadcast_to(crop, (*crop.shape[:2], 3)))
            axes.set_title(_short(title, 30), fontsize="medium", parse_math=False)
            axes.set_axis_off()
        extent = photo.images[0].get_extent()
        heat.imshow(cells, cmap="inferno", alpha=0.6, interpolation="bicubic", extent=extent)
        _draw_bars(bars, predictions[:MOST_BARS])
    FIGURE.save(figure, path)


def _draw_bars(axes: Any, predictions: list[Prediction]) -> None:
    for row, (_, label, probability) in enumerate(predictions):
        axes.barh(row, probability, height=0.8, color=ACCENT if row == 0 else "#a9c8e6")
        axes.text(0.02, row, _short(label, 28), va="center", parse_math=False)
        axes.text(0.98, row, f"{probability:.1%}", va="center", ha="right")
    axes.set(xlim=(0, 1), ylim=(max(len(predictions), 5) - 0.5, -0.5))
    axes.set_axis_off()


def _short(text: str, length: int) -> str:
    text = printable(text)
    return text if len(text) <= length else f"{text[: length - 1]}…"
