"""Predicting and scoring, which one model and an ensemble do in the same way."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..data.crops import check_count
from ..data.dataset import Dataset
from ..data.datasets import open_dataset
from ..data.sources import Source
from ..errors import UserError
from . import bulk
from .functions import Precision
from .inputs import Images, as_source
from .scoring import Score, match_classes, score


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
    """`precision` and `calibration` are as in `Model.compile`, but int8 calibrates on a sample of
    the pictures if given none. `crops` is 1, 10 or 144, whose probabilities are averaged.
    """

    labels: tuple[str, ...]
    wordnet_ids: tuple[str, ...] | None
    trained_on: str | None  # the fingerprint of a run's data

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
        if top < 1:
            raise UserError(f"top must be at least 1, not {top}.")
        source = as_source(images)
        request = Request(source, precision, calibration, crops, watch)
        for outputs in self._log_probabilities(request):
            for index, row in zip(outputs.indices.tolist(), outputs.values, strict=True):
                best = np.argsort(-row, kind="stable")[:top].tolist()
                predictions = [Prediction(i, self.labels[i], float(np.exp(row[i]))) for i in best]
                yield source.name(index), predictions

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

        A model that was trained on such data is scored on the fifth that training left out.
        `held_out` asks for that fifth (True) or for all (False), whatever the model.
        """
        dataset = open_dataset(data)
        classes = match_classes(dataset, self.labels, self.wordnet_ids)
        source = dataset.to_score(self.trained_on, held_out)
        outputs = self._log_probabilities(Request(source, precision, calibration, crops, watch))
        return score(outputs, classes, self.labels)

    def _log_probabilities(self, request: Request) -> Iterator[bulk.Outputs]:
        check_count(request.crops)
        for outputs in self._all_logits(request):
            logits = outputs.values.astype(np.float64)
            if not np.isfinite(logits).all():
                raise UserError("The model's logits are not finite: its weights are damaged.")
            logits -= logits.max(-1, keepdims=True)
            logits -= np.log(np.exp(logits).sum(-1, keepdims=True))
            yield outputs._replace(values=np.logaddexp.reduce(logits, 1) - np.log(logits.shape[1]))
