"""Several models that answer as one."""

from collections.abc import Iterable, Iterator

import numpy as np

from ..errors import UserError
from . import bulk
from .classifier import Classifier, Request
from .model import Model


class Ensemble(Classifier):
    """Averages its models' probabilities. Each sees the pictures with its own preprocessing."""

    def __init__(self, models: Iterable[Model]) -> None:
        self.models = tuple(models)
        if not all(isinstance(model, Model) for model in self.models):
            raise UserError("An ensemble is made of loaded models: Ensemble(map(fi.load, names)).")
        if len({tuple(model.labels) for model in self.models}) != 1:
            raise UserError("An ensemble needs models with the same classes, in the same order.")
        self.labels = self.models[0].labels
        self.wordnet_ids = next((m.wordnet_ids for m in self.models if m.wordnet_ids), None)
        self.trained_on = next((m.trained_on for m in self.models if m.trained_on), None)

    def _all_logits(self, request: Request) -> Iterator[bulk.Outputs]:
        size = min(bulk.batch_size(m.preprocessing.size, request.crops) for m in self.models)
        unwatched = request._replace(watch=None)  # a bad file is named once
        streams = [
            model.stream("logits", *(unwatched if number else request), size)
            for number, model in enumerate(self.models)
        ]
        for opinions in zip(*streams, strict=True):
            yield opinions[0]._replace(values=np.concatenate([o.values for o in opinions], 1))
