"""The picture that `predict --explain` draws: photo, Grad-CAM and top classes, a row each."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..data.sources import Source
from ..errors import UserError
from ..inference.classifier import Prediction
from ..inference.explain import LIKELIEST, Classes, class_indices, grad_cam, grid_layer
from ..inference.inputs import Images, as_source
from ..inference.model import Model, check_model
from .drawing import NotebookFigure, write
from .figures import ACCENT, FigureKind

MAX_PHOTOS = 48
MAX_BARS = 10
FIGURE = FigureKind(inches=9, dpi=90)


def explain(
    model: Model,
    images: Images,
    classes: Classes = None,
    layer: str | None = None,
    *,
    path: str | os.PathLike[str] | None = None,
    top: int = 5,
) -> Figure:
    """Draw each picture beside its Grad-CAM and its likeliest classes.

    Args:
        model, images, classes, layer: as in `grad_cam`, for up to 48 pictures.
        path: a .png, .svg or .pdf file to write. Only an earlier such picture is replaced.
        top: how many classes to show, up to 10.

    Returns:
        A Matplotlib figure, which a notebook shows.

    Example:
        fi.explain(model, ["cat.jpg"], "tabby", path="why.png")
    """
    check_model(model, "explain")
    source = as_source(images, model.channels)
    classes = check_drawable(model, len(source), classes, layer, path)
    figure = draw_explanation(model, source, model.predict(source, top), classes, layer)
    if path:
        FIGURE.save(figure, path)
    return figure


def check_drawable(
    model: Model, photos: int, classes: Classes, layer: str | None, path: Any
) -> np.ndarray:
    """Refuse before any work. Gives each photo's class."""
    if not 0 < photos <= MAX_PHOTOS:
        raise UserError(f"One picture holds 1 to at most {MAX_PHOTOS} photos, not {photos:,}.")
    if path:
        FIGURE.check(path)
    grid_layer(model, layer)
    return class_indices(model, classes, photos)


def draw_explanation(
    model: Model,
    source: Source,
    predictions: Sequence[list[Prediction]],
    classes: np.ndarray,
    layer: str | None,
) -> Figure:
    classes = np.where(classes == LIKELIEST, [best.index for best, *_ in predictions], classes)
    layer = grid_layer(model, layer)
    maps = grad_cam(model, source, classes, layer)
    figure = NotebookFigure((FIGURE.inches, 2.8 * len(source)), FIGURE.dpi, layout="constrained")
    rows = figure.subplots(len(source), 3, squeeze=False, width_ratios=(1, 1, 1.3))
    for row, (photo, heat, bars) in enumerate(rows):
        crop = model.preprocessing.crop(source[row][0])
        crop = crop[..., : 3 if crop.shape[2] >= 3 else 1]  # a model may take other bands too
        for axes, title in (
            (photo, Path(source.name(row)).name),
            (heat, model.labels[classes[row]]),
        ):
            axes.imshow(np.broadcast_to(crop, (*crop.shape[:2], 3)))
            write(axes, 0.5, 1.03, _short(title, 30), ha="center", transform=axes.transAxes)
            axes.set_axis_off()
        cells, extent = maps[row], photo.images[0].get_extent()
        scale = {"cmap": "inferno", "vmin": 0, "vmax": cells.max() or 1}
        heat.imshow(cells, alpha=0.6, interpolation="bicubic", extent=extent, **scale)
        caption = _short(layer, 22) + ("" if cells.any() else ": no evidence")
        below = {"ha": "center", "va": "top", "size": "small", "color": "dimgrey"}
        write(heat, 0.5, -0.02, caption, transform=heat.transAxes, **below)
        _draw_bars(bars, predictions[row][:MAX_BARS])
    return figure


def _draw_bars(axes: Any, predictions: list[Prediction]) -> None:
    for row, (_, label, probability) in enumerate(predictions):
        axes.barh(row, probability, height=0.8, color=ACCENT if row == 0 else "#a9c8e6")
        write(axes, 0.02, row, _short(label, 28), va="center")
        axes.text(0.98, row, f"{probability:.1%}", va="center", ha="right")
    axes.set(xlim=(0, 1), ylim=(max(len(predictions), 5) - 0.5, -0.5))
    axes.set_axis_off()


def _short(text: str, columns: int) -> str:
    """At most so many columns, of which a Chinese character takes two."""
    widths = np.cumsum([1 + (unicodedata.east_asian_width(each) in "WF") for each in text])
    return text if (widths <= columns).all() else f"{text[: (widths < columns).sum()]}…"
