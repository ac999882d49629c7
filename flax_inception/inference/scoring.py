"""Which of a model's classes a data set means, and how often the model finds them."""

import difflib
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..data.dataset import Dataset
from ..errors import UserError
from .bulk import Outputs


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


def score(batches: Iterable[Outputs], classes: np.ndarray, labels: Sequence[str]) -> Score:
    """Sum up log-probabilities. `classes` turns the data's labels into the model's."""
    counts, hits = np.zeros((2, len(labels)), int)
    top5, loss, unreadable = 0, 0.0, list[str]()
    for batch in batches:
        truth = classes[batch.labels]
        found = np.argsort(-batch.values, kind="stable")[:, :5] == truth[:, None]
        np.add.at(counts, truth, 1)
        np.add.at(hits, truth, found[:, 0])
        top5 += int(found.sum())
        loss -= float(batch.values[np.arange(len(truth)), truth].sum())
        unreadable += batch.unreadable
    if not (count := int(counts.sum())):
        raise UserError("There is no readable image to score.")
    per_class = tuple(
        ClassScore(index, labels[index], int(counts[index]), float(hits[index] / counts[index]))
        for index in np.flatnonzero(counts).tolist()
    )
    top1 = int(hits.sum()) / count
    return Score(count, top1, top5 / count, loss / count, per_class, tuple(unreadable))


def match_classes(
    dataset: Dataset, labels: Sequence[str], wordnet_ids: Sequence[str] | None
) -> np.ndarray:
    """The model's index of each class of the data, by name or WordNet id.

    Case and underscores count only where they tell two classes apart. Numbers are used only if the
    data itself states its labels as numbers, and one side has no names.
    """
    numbers = tuple(map(str, range(len(labels))))
    unnamed = numbers in (dataset.classes, tuple(labels))
    same_names = set(dataset.classes) == set(labels)
    if dataset.numbered and unnamed and len(dataset.classes) == len(labels) and not same_names:
        return np.arange(len(labels))

    exact, loose = defaultdict(set), defaultdict(set)
    for index, name in [*enumerate(labels), *enumerate(wordnet_ids or ())]:
        exact[name].add(index)
        loose[_loosely(name)].add(index)
    matches = {name: exact.get(name) or loose.get(_loosely(name), ()) for name in dataset.classes}
    if unknown := [name for name, found in matches.items() if len(found) != 1]:
        nearest = difflib.get_close_matches(unknown[0], labels, n=3, cutoff=0)
        more = f" (nor {len(unknown) - 1} more of the data's)" if unknown[1:] else ""
        raise UserError(
            f"The model has no single class called {unknown[0]!r}{more}. Name each class as the "
            f"model does{', or by its WordNet id' if wordnet_ids else ''}. "
            f"Its nearest labels are {', '.join(map(repr, nearest))}."
        )
    return np.array([index for found in matches.values() for index in found])


def _loosely(name: str) -> str:
    """A folder's name cannot hold a slash, and often has underscores for spaces."""
    words = unicodedata.normalize("NFC", name).casefold().translate(str.maketrans("_-/", "   "))
    return " ".join(words.split())
