"""Scores on the held-out split, in which every example counts exactly once."""

from collections.abc import Iterable

import numpy as np

from ..data.batches import Batch
from ..errors import UserError
from ..inference.scoring import ExampleScores, concatenate
from .data_parallel import DataParallel, fetch
from .state import TrainState

PADDING = -1  # the index of a row that holds no example


def evaluate(parallel: DataParallel, state: TrainState, batches: Iterable[Batch]) -> ExampleScores:
    """Score this host's padded microbatches. Every host gets the scores of all."""
    scores: list[ExampleScores] = []
    for batch in batches:
        indices = np.where(batch.mask, batch.indices, PADDING).astype(np.int32)
        scores.append(parallel.score(state, parallel.shard((batch.images, batch.labels, indices))))
        scores[-2:-1] = fetch(scores[-2:-1])  # one batch late, so that the devices have work
    joined = concatenate(fetch(scores))
    real = joined.indices != PADDING
    if not real.any():
        raise UserError("None of the held-out images can be read, so there is nothing to score.")
    return ExampleScores(*(column[real] for column in joined))
