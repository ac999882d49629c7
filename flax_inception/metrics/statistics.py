"""What the metrics need to know of one set of images, gathered a batch at a time."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..errors import UserError
from . import hosts
from .features import WIDTHS, Features, FIDFeatures, Settings
from .frechet import Moments
from .summary import Summary, check_match, write_summary

Metrics = str | Iterable[str]

BLOCK = 2048  # rows for each update of a covariance, which passes over 32 MB however few they are


class Need(NamedTuple):
    """What a metric reads of each set: a feature's moments, or else its row for every image."""

    feature: str
    moments: bool
    min_images: int


METRICS = {
    "fid": Need("pool", True, 2),
    "sfid": Need("spatial", True, 2),
    "kid": Need("pool", False, 2),
    "is": Need("logits", False, 10),
    "precision": Need("pool", False, 4),
    "recall": Need("pool", False, 4),
    "density": Need("pool", False, 6),
    "coverage": Need("pool", False, 6),
}


def metric_names(metrics: Metrics) -> list[str]:
    """From a list, or from one string with commas."""
    given = metrics.split(",") if isinstance(metrics, str) else metrics
    names = [str(name).strip().lower() for name in given] if isinstance(given, Iterable) else []
    if not names or set(names) - METRICS.keys():
        raise UserError(f"The metrics are any of {', '.join(METRICS)}, not {metrics!r}.")
    return list(dict.fromkeys(names))


class FIDStatistics:
    """Accumulates features in float64. `fid` and `generative_metrics` take it for a set of images.

    For `fid` and `sfid` its memory is constant. The other metrics keep a row for each image.

    Args:
        features: the `FIDFeatures` whose results it will be given.
        metrics: those that it must serve, as in `generative_metrics`.

    Example:
        statistics = fi.FIDStatistics(features)
        for key in keys:
            statistics.update(sample(params, key))
        fi.fid(statistics.across_hosts(), "reference.npz")
    """

    def __init__(self, features: FIDFeatures | Settings, metrics: Metrics = "fid") -> None:
        if not isinstance(features, FIDFeatures | Settings):
            raise UserError(f"FIDStatistics takes a FIDFeatures, not a {type(features).__name__}.")
        self.settings = features.settings if isinstance(features, FIDFeatures) else features
        self.metrics, self.count = metric_names(metrics), 0
        needs = [METRICS[name] for name in self.metrics]
        self._moments: dict[str, Moments] = {}
        self._pending: dict[str, list[np.ndarray]] = {n.feature: [] for n in needs if n.moments}
        self._rows: dict[str, list[np.ndarray]] = {n.feature: [] for n in needs if not n.moments}

    def update(self, features: Features, mask: Any = None) -> None:
        """Add a batch. Of an array that spans hosts, each host takes its own images, each once.

        Args:
            features: what `FIDFeatures` returned, with any leading axes and any sharding.
            mask: has those axes, and is false for padding.

        Example:
            statistics.update(features(images), mask=np.arange(len(images)) < 1)
        """
        batch = {
            name: hosts.own_rows(_checked(features, name), mask)
            for name in self._pending.keys() | self._rows.keys()
        }
        if not all(np.isfinite(rows).all() for rows in batch.values()):
            raise UserError("Some features are not finite: the images or the weights hold NaN.")
        for name, parts in (*self._pending.items(), *self._rows.items()):
            parts.append(batch[name])
        before, self.count = self.count, self.count + len(next(iter(batch.values())))
        if self.count // BLOCK > before // BLOCK:
            self._flush()

    def merge(self, other: FIDStatistics) -> None:
        """Add the images of another accumulator.

        Args:
            other: `FIDStatistics` with the same settings and metrics.

        Example:
            fi.FIDStatistics(features).merge(statistics)
        """
        if not isinstance(other, FIDStatistics) or set(other.metrics) != set(self.metrics):
            raise UserError(f"Only a FIDStatistics for {', '.join(self.metrics)} merges into this.")
        self._add(other.summary())

    def across_hosts(self) -> FIDStatistics:
        """New statistics of every host's images. All hosts call it, and all get the same.

        Example:
            total = statistics.across_hosts()
        """
        total = FIDStatistics(self.settings, self.metrics)
        for summary in hosts.each_summary(self.summary()):
            total._add(summary)
        return total

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write statistics that stand for these images, here and in pytorch-fid.

        Args:
            path: an .npz file. Only earlier statistics of this package are replaced.

        Example:
            statistics.save("reference.npz")
        """
        if self.count < 2:
            raise UserError(f"Statistics need at least 2 images, and these have {self.count}.")
        write_summary(path, self.summary())

    def summary(self) -> Summary:
        """The moments and rows so far."""
        self._flush()
        for parts in self._rows.values():
            parts[:] = [np.concatenate(parts)] if len(parts) > 1 else parts
        rows = {name: parts[0] for name, parts in self._rows.items() if parts}
        return Summary(self.settings, self.count, dict(self._moments), rows)

    def _add(self, other: Summary) -> None:
        check_match({"these statistics": self.settings, "the others": other.settings})
        self.count += other.images or 0
        for name, moments in other.moments.items():
            self._add_moments(name, moments)
        for name, rows in other.rows.items():
            self._rows[name].append(rows)

    def _flush(self) -> None:
        for name, parts in self._pending.items():
            if sum(map(len, parts)):
                self._add_moments(name, Moments.of(np.concatenate(parts)))
            parts.clear()

    def _add_moments(self, name: str, moments: Moments) -> None:
        self._moments[name] = (
            self._moments[name].merged(moments) if name in self._moments else moments
        )


def _checked(features: Features, name: str) -> Any:
    if not isinstance(features, Mapping) or np.shape(features.get(name, ()))[-1:] != (
        WIDTHS[name],
    ):
        raise UserError(
            f"update takes the dict that FIDFeatures gives, with {name!r} as [..., {WIDTHS[name]}]."
        )
    return features[name]
