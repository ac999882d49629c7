"""Several models that answer as one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from operator import or_

import numpy as np

from ..errors import UserError
from . import bulk
from .classifier import Classifier, Request, class_logits
from .model import Model


class Ensemble(Classifier):
    """Several models that predict and evaluate as one, by averaging their probabilities.

    Args:
        models: `Model`s with the same classes. Each uses its own preprocessing.

    Example:
        tags = ["inception_v3.tv_in1k", "inception_v4.tf_in1k"]
        fi.Ensemble(map(fi.load, tags)).predict(["cat.jpg"], crops=10)
    """

    def __init__(self, models: Iterable[Model]) -> None:
        self.models = tuple(models)
        if not all(isinstance(model, Model) for model in self.models):
            raise UserError("An ensemble is made of loaded models: Ensemble(map(fi.load, names)).")
        if len({tuple(model.labels) for model in self.models}) != 1:
            raise UserError("An ensemble needs models with the same classes, in the same order.")
        self.labels = self.models[0].labels
        self.wordnet_ids = next((m.wordnet_ids for m in self.models if m.wordnet_ids), None)
        self.trained_on = reduce(or_, (model.trained_on for model in self.models))

    @property
    def channels(self) -> int:
        """The most input channels that a member takes."""
        return max(model.channels for model in self.models)

    def _all_logits(self, request: Request) -> Iterator[bulk.Outputs]:
        size = min(bulk.batch_size(m.preprocessing.size, request.crops) for m in self.models)
        total, watch = len(request.source), request.watch or (lambda *_: None)

        def calibration_only(done: int, total: int, unreadable: Sequence[str]) -> None:
            if not done:
                watch(done, total, unreadable)

        streams = [  # a bad file is named once
            model.stream("logits", *request._replace(watch=None if i else calibration_only), size)
            for i, model in enumerate(self.models)
        ]
        for number, outputs in enumerate(map(_together, zip(*streams, strict=True)), start=1):
            watch(min(number * size, total), total, outputs.unreadable)
            yield outputs


def _together(opinions: tuple[bulk.Outputs, ...]) -> bulk.Outputs:
    """The pictures that all could read: models may differ in their channels or white level."""
    indices = reduce(np.intersect1d, (each.indices for each in opinions))
    rows = [np.isin(each.indices, indices) for each in opinions]
    values = [class_logits(each.values[kept]) for each, kept in zip(opinions, rows, strict=True)]
    unreadable = tuple(dict.fromkeys(name for each in opinions for name in each.unreadable))
    return bulk.Outputs(indices, opinions[0].labels[rows[0]], np.concatenate(values, 1), unreadable)
