"""How often a model finds the right class."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..data.leakage import Unseen
from ..errors import UserError
from .bulk import Outputs

MAX_STANDARD_ERRORS = 4  # chance gives a larger gap once in 30,000 times


class ClassScore(NamedTuple):
    index: int  # type: ignore[assignment]
    label: str
    count: int  # type: ignore[assignment]
    top1: float


@dataclass(frozen=True)
class Score:
    """Accuracies as fractions, and the mean cross-entropy, over `count` readable images."""

    count: int
    top1: float
    top5: float
    loss: float
    per_class: tuple[ClassScore, ...] = field(repr=False)  # of the classes that had images
    unreadable: tuple[str, ...] = ()
    left_out: int = 0  # images that were not scored, because training had them


def score(
    batches: Iterable[Outputs], images: Unseen, classes: np.ndarray, labels: Sequence[str]
) -> Score:
    """Sum up log-probabilities. `classes` turns the data's labels into the model's."""
    counts, hits = np.zeros((2, len(labels)), int)
    top5, unreadable = 0, list[str]()
    read, right = np.zeros((2, len(images.source)), bool)
    losses = np.zeros(len(images.source))
    for batch in batches:
        truth = classes[batch.labels]
        found = np.argsort(-batch.values, kind="stable")[:, :5] == truth[:, None]
        np.add.at(counts, truth, 1)
        np.add.at(hits, truth, found[:, 0])
        read[batch.indices], right[batch.indices] = True, found[:, 0]
        top5 += int(found.sum())
        losses[batch.indices] = -batch.values[np.arange(len(truth)), truth]
        unreadable += batch.unreadable
    if not (count := int(counts.sum())):
        raise UserError("There is no readable image to score.")
    if images.suspects is not None:
        ranks = np.searchsorted(np.sort(-losses[read]), -losses[read])
        for merits in right[read], ranks:  # a good model is right on both, but surer on its own
            _check_unfamiliar(merits, images.suspects[read])
    per_class = tuple(
        ClassScore(index, labels[index], int(counts[index]), float(hits[index] / counts[index]))
        for index in np.flatnonzero(counts).tolist()
    )
    top1, loss = int(hits.sum()) / count, float(losses.sum()) / count
    return Score(count, top1, top5 / count, loss, per_class, tuple(unreadable), images.left_out)


def _check_unfamiliar(merits: np.ndarray, suspect: np.ndarray) -> None:
    """On new data, a model does as well on either side of any split, to within chance."""
    if suspect.all() or not suspect.any():
        return
    gap = merits[suspect].mean() - merits[~suspect].mean()
    if gap > MAX_STANDARD_ERRORS * merits.std() * np.sqrt(1 / suspect.sum() + 1 / (~suspect).sum()):
        raise UserError(
            "This model seems to have learned from these images: it does clearly better on the "
            "four fifths that it would have trained on. Its format does not record them, and the "
            "folder has changed since. Undo the change, or choose --held-out or --all."
        )
