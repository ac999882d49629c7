"""Predicting and scoring, which one model and an ensemble do in the same way."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from numbers import Integral
from typing import NamedTuple

import numpy as np

from ..data.crops import check_count
from ..data.dataset import Dataset
from ..data.datasets import open_dataset
from ..data.leakage import to_score
from ..data.provenance import Provenance
from ..data.sources import Source
from ..errors import UserError
from . import bulk
from .classes import match_classes
from .compile import Precision
from .inputs import Images, as_calibration, as_source
from .scoring import Score, score


class Prediction(NamedTuple):
    index: int  # type: ignore[assignment]
    label: str
    probability: float


class Request(NamedTuple):
    """What to run and how, in the order of `Model.stream`'s arguments."""

    source: Source
    precision: Precision
    calibration: Images | None
    crops: int
    watch: bulk.Watcher | None


class Classifier(ABC):
    """`precision` and `calibration` are as in `Model.compile`. `crops` is 1, 10 or 144, whose
    probabilities are averaged.
    """

    labels: tuple[str, ...]
    wordnet_ids: tuple[str, ...] | None
    trained_on: Provenance

    @property
    @abstractmethod
    def channels(self) -> int:
        """Those of the network's input."""

    @abstractmethod
    def _all_logits(self, request: Request) -> Iterator[bulk.Outputs]:
        """Logits as [pictures, opinions, classes], with an opinion for each crop and model."""

    def predict(
        self,
        images: Images,
        top: int = 5,
        *,
        precision: Precision = "float32",
        calibration: Images | None = None,
        crops: int = 1,
    ) -> list[list[Prediction]]:
        """Each picture's `top` classes, the likeliest first. An unreadable one is an error."""
        results = self.predict_each(
            images,
            top,
            precision=precision,
            calibration=calibration,
            crops=crops,
            watch=bulk.refuse,
        )
        return [predictions for _, predictions in results]

    def predict_each(
        self,
        images: Images,
        top: int = 5,
        *,
        precision: Precision = "float32",
        calibration: Images | None = None,
        crops: int = 1,
        watch: bulk.Watcher = bulk.warn,
    ) -> Iterator[tuple[str, list[Prediction]]]:
        """Each picture's name and predictions as they come. An unreadable one is left out."""
        if isinstance(top, bool) or not isinstance(top, Integral) or top < 1:
            raise UserError(f"top must be a whole number of at least 1, not {top!r}.")
        # Now, and not at the first result: the caller may refill them.
        source = as_source(images, self.channels)
        calibration = as_calibration(calibration, self.channels)
        request = Request(source, precision, calibration, crops, watch)
        batches = self._log_probabilities(request)
        return (
            (source.name(index), self._best(row, top))
            for outputs in batches
            for index, row in zip(outputs.indices.tolist(), outputs.values, strict=True)
        )

    def evaluate(
        self,
        data: str | os.PathLike | Dataset,
        *,
        held_out: bool | None = None,
        precision: Precision = "float32",
        calibration: Images | None = None,
        crops: int = 1,
        watch: bulk.Watcher = bulk.warn,
    ) -> Score:
        """Score the data's own held-out split, or all of it if it has none.

        Images that the model has learned from are left out, unless `held_out` is False. With
        True, data without a split is scored on the fifth that training holds out.
        """
        if held_out not in (None, True, False):
            raise UserError(f"held_out must be True, False or None, not {held_out!r}.")
        dataset = open_dataset(data)
        classes = match_classes(dataset, self.labels, self.wordnet_ids)
        images = to_score(dataset, self.trained_on, None if held_out is None else bool(held_out))
        if images.left_out and not len(images.source):
            raise UserError(
                f"The model has learned from all {images.left_out:,} of these images. "
                "Give it others, or score them regardless with --all (held_out=False)."
            )
        calibration = as_calibration(calibration, self.channels)
        request = Request(images.source, precision, calibration, crops, watch)
        return score(self._log_probabilities(request), images, classes, self.labels)

    def _best(self, log_probabilities: np.ndarray, top: int) -> list[Prediction]:
        best = np.argsort(-log_probabilities, kind="stable")[:top].tolist()
        return [Prediction(i, self.labels[i], float(np.exp(log_probabilities[i]))) for i in best]

    def _log_probabilities(self, request: Request) -> Iterator[bulk.Outputs]:
        check_count(request.crops)
        return (out._replace(values=_mean_softmax(out.values)) for out in self._all_logits(request))


def class_logits(logits: np.ndarray) -> np.ndarray:
    """One logit for each class. A lone logit is that of "yes", beside 0 for "no": a sigmoid."""
    return np.concatenate([0 * logits, logits], -1) if logits.shape[-1] == 1 else logits


def _mean_softmax(logits: np.ndarray) -> np.ndarray:
    """The logarithm of the mean probabilities, from [pictures, opinions, classes]."""
    logits = class_logits(logits.astype(np.float64))
    logits -= logits.max(-1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(-1, keepdims=True))
    return np.logaddexp.reduce(logits, 1) - np.log(logits.shape[1])
