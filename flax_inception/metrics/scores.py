"""Scoring a set of generated images, with one pass over each set for all the metrics."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError
from .features import FIDFeatures, Precision, Settings, Weights
from .frechet import frechet_distance
from .neighbours import neighbour_metrics
from .pixels import ValueRange, checked_range
from .resize import Resize, check_resize
from .sets import open_set
from .statistics import METRICS, Metrics, metric_names
from .subsets import inception_score, kernel_distance
from .summary import Summary, check_match, check_writable, write_summary

# Told which set is being read, how many of its images are done, and of how many.
Watcher = Callable[[str, int, int | None], None]


class Report(NamedTuple):
    scores: dict[str, float]
    settings: Settings
    sets: dict[str, Summary]  # the samples, and the reference if it was needed


def fid(
    samples: Any,
    reference: Any,
    weights: Weights = None,
    resize: Resize = "tensorflow",
    *,
    value_range: ValueRange | None = None,
    precision: Precision = "float32",
) -> float:
    """The Fréchet Inception Distance between two sets of images.

    Args:
        samples, reference: each a folder, a zip file, an .npz or .npy file of images or of
            statistics, an [N, H, W, 3] or [N, 3, H, W] array, an iterable of batches, or a
            `FIDStatistics`.
        weights: a file of the 2015 Inception network. By default it is downloaded, once.
        resize: "tensorflow" as in ADM and torch-fidelity, "pytorch" as in pytorch-fid, or "clean".
        value_range: black and white in arrays that are not uint8, such as `(-1, 1)`.
        precision: "float32", or "bfloat16" to follow a trend sooner.

    Example:
        fi.fid("samples/", "VIRTUAL_imagenet256_labeled.npz")
    """
    return generative_metrics(
        samples, reference, "fid", weights, resize, value_range=value_range, precision=precision
    )["fid"]


def generative_metrics(
    samples: Any,
    reference: Any = None,
    metrics: Metrics = "fid",
    weights: Weights = None,
    resize: Resize = "tensorflow",
    *,
    value_range: ValueRange | None = None,
    precision: Precision = "float32",
    save_stats: str | os.PathLike[str] | None = None,
) -> dict[str, float]:
    """Several metrics from one pass over the images.

    Args:
        samples, reference, weights, resize, value_range, precision: as in `fid`.
        metrics: any of "fid", "sfid", "kid", "is", "precision", "recall", "density" and
            "coverage", as a list or with commas. Only "is" needs no reference.
        save_stats: an .npz file to write, which then stands for `samples` in FID, sFID and
            these metrics. With it, `reference` may be left out.

    Returns:
        A number under each metric's name, and deviations under "is_std" and "kid_std".

    Example:
        fi.generative_metrics("samples.npz", "photos/", ["fid", "kid", "is"])
    """
    options = weights, resize, value_range, precision, save_stats
    return report(samples, reference, metric_names(metrics), *options).scores


def report(
    samples: Any,
    reference: Any,
    metrics: Sequence[str],
    weights: Weights,
    resize: Resize,
    value_range: ValueRange | None = None,
    precision: Precision = "float32",
    save_stats: str | os.PathLike[str] | None = None,
    watch: Watcher = lambda *_: None,
) -> Report:
    """The scores, and what they rest on. All that can be refused is, before an image is read."""
    check_resize(resize)
    value_range = checked_range(value_range)
    paired = [name for name in metrics if name != "is"]
    if paired and reference is None and not save_stats:
        raise UserError(
            f"{paired[0]} needs a reference set. Give one, or save the samples' statistics, "
            "or ask only for the metric `is`."
        )
    sets, needs = {"samples": open_set(samples, "the samples", value_range)}, {"samples": metrics}
    if reference is not None:
        opened = open_set(reference, "the reference", value_range)
        if paired:
            sets["reference"], needs["reference"] = opened, paired
    if save_stats:
        check_writable(save_stats)
        if isinstance(reference, str | os.PathLike) and _real(reference) == _real(save_stats):
            raise UserError(f"{save_stats} is the reference. Save the statistics to another file.")
        if not sets["samples"].stored.moments and sets["samples"].images:
            needs["samples"] = [*metrics, "fid", "sfid"]

    known = {each.name: each.stored.settings for each in sets.values()}
    features = None
    if [name for role, each in sets.items() for name in each.missing(needs[role])]:
        features = FIDFeatures(weights, resize, precision=precision)
        known["the images here"] = features.settings
    settings, summaries = check_match(known), {}
    for role, each in sets.items():
        summaries[role] = each.summarise(needs[role], features, partial(watch, role))
        if save_stats and role == "samples":
            write_summary(save_stats, summaries[role])
    return Report(_scores(metrics, **summaries), settings, summaries)


def _real(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser().resolve()


def _scores(
    metrics: Sequence[str], samples: Summary, reference: Summary | None = None
) -> dict[str, float]:
    scores: dict[str, float] = {}
    neighbours: dict[str, float] = {}
    for name in metrics:
        feature, from_moments, _ = METRICS[name]
        if name == "is":
            scores["is"], scores["is_std"] = inception_score(samples.rows[feature])
        elif reference is None:
            continue
        elif from_moments:
            scores[name] = frechet_distance(*(s.moments_of(feature) for s in (samples, reference)))
        elif name == "kid":
            scores["kid"], scores["kid_std"] = kernel_distance(
                samples.rows[feature], reference.rows[feature]
            )
        else:
            neighbours = neighbours or neighbour_metrics(
                samples.rows[feature], reference.rows[feature], recall="recall" in metrics
            )
            scores[name] = neighbours[name]
    return scores
