"""Predicting and scoring, which one model and an ensemble do in the same way."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from numbers import Integral
from typing import NamedTuple

import numpy as np

from ..data.crops import check_count
from ..data.datasets import Data, open_dataset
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
    """The methods that `Model` and `Ensemble` share."""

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
        """Classify images. An unreadable one raises `UnreadableImage`.

        Args:
            images: a path, a folder, a file or its bytes, a PIL image or a uint8 array; or any
                iterable of those; or one uint8 [N, H, W, C] array.
            top: how many classes to give for each image.
            precision, calibration: as in `Model.compile`.
            crops: 1, 10 or 144 views of each image, whose probabilities are averaged.

        Returns:
            For each image, a list of `Prediction(index, label, probability)`, the likeliest first.

        Example:
            print(model.predict("cat.jpg")[0][0].label)
        """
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
        """Classify any number of images as a stream. An unreadable one is left out.

        Args:
            images, top, precision, calibration, crops: as in `predict`.
            watch: called with the number done, the total and the unreadable images' messages. By
                default it warns of those.

        Returns:
            An iterator of each image's name and predictions.

        Example:
            for path, (best,) in model.predict_each("holiday/", top=1):
                print(path, best.label)
        """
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
        data: Data,
        *,
        held_out: bool | None = None,
        precision: Precision = "float32",
        calibration: Images | None = None,
        crops: int = 1,
        watch: bulk.Watcher = bulk.warn,
    ) -> Score:
        """Score the data's own held-out split, or all of it if it has none.

        Args:
            data: labelled images, as `open_dataset` takes them.
            held_out: by default, images that the model has learned from are left out. False counts
                them. True scores only the fifth that training holds out of data without a split.
            precision, calibration, crops, watch: as in `predict_each`.

        Returns:
            A `Score`, with `count`, `top1`, `top5`, `loss`, `balanced_accuracy`, `precision`,
            `recall`, `f1`, `per_class`, `confusion_matrix`, `unreadable` and `left_out`.

        Example:
            print(model.evaluate("pets").top1)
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
