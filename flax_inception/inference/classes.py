"""Which of a model's classes a data set means."""

import difflib
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ..data.dataset import Dataset
from ..errors import UserError
from ..weights.labels import ClassNumbers

BACKGROUND = "n00000000"  # the unused class that TensorFlow's ImageNet heads put first


def match_classes(
    dataset: Dataset, labels: Sequence[str], wordnet_ids: Sequence[str] | None
) -> np.ndarray:
    """The model's index of each class of the data: by name, by WordNet id, or else by number."""
    names, numbers = dataset.classes, tuple(map(str, range(len(labels))))
    if None not in (found := match_names(names, labels, wordnet_ids)):
        return np.array(found)
    if dataset.numbered and len(names) == len(labels) and numbers in (names, tuple(labels)):
        return np.arange(len(labels))
    if (indices := _as_indices(names, labels, wordnet_ids)) is not None:
        return indices
    if isinstance(labels, ClassNumbers):
        raise UserError(
            f"These weights do not name their {len(labels)} classes, and their order cannot be "
            "told from the data. Give --labels FOLDER, the folder that they were trained on, or "
            "--labels FILE, with a name on each line. In Python: fi.load(path, labels=[...])."
        )
    unknown = [name for name, index in zip(names, found, strict=True) if index is None]
    nearest = difflib.get_close_matches(unknown[0], labels, n=3, cutoff=0)
    more = f" (nor {len(unknown) - 1} more of the data's)" if unknown[1:] else ""
    raise UserError(
        f"The model has no single class called {unknown[0]!r}{more}. Name each class as the "
        f"model does{', or by its WordNet id' if wordnet_ids else ''}. "
        f"Its nearest labels are {', '.join(map(repr, nearest))}."
    )


def match_names(
    names: Sequence[str], labels: Sequence[str], wordnet_ids: Sequence[str] | None
) -> list[int | None]:
    """The one class with each name or WordNet id. Case and underscores only break ties."""
    if isinstance(labels, ClassNumbers):
        return [None] * len(names)
    if tuple(names) == tuple(labels):  # even if two of them are alike
        return list(range(len(names)))
    exact, loose = defaultdict(set), defaultdict(set)
    for index, name in [*enumerate(labels), *enumerate(wordnet_ids or ())]:
        exact[name].add(index)
        loose[_loosely(name)].add(index)
    matches = (exact.get(name) or loose[_loosely(name)] for name in names)
    return [min(found) if len(found) == 1 else None for found in matches]


def _as_indices(
    names: Sequence[str], labels: Sequence[str], wordnet_ids: Sequence[str] | None
) -> np.ndarray | None:
    """Folders that are named by class index, where that is the only way to read them."""
    if not all(name.isdecimal() for name in names):
        return None
    indices = np.array([int(name) for name in names])
    if isinstance(labels, ClassNumbers):  # PyTorch's loader would have counted 0, 1, 10, 11, 2...
        return indices if indices.tolist() == list(range(len(labels))) else None
    if wordnet_ids:
        indices += wordnet_ids[0] == BACKGROUND and indices.max() < len(labels) - 1
    elif indices.min() > 0:  # they may count from 1
        return None
    named = not any(label.isdecimal() for label in labels)
    return indices if named and indices.max() < len(labels) else None


def _loosely(name: str) -> str:
    """A folder's name cannot hold a slash, and often has underscores for spaces."""
    words = unicodedata.normalize("NFC", name).casefold().translate(str.maketrans("_-/", "   "))
    return " ".join(words.split())
