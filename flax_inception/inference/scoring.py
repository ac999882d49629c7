"""How often a model finds the right class: the one scorer of training and of `evaluate`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..data.leakage import Unseen
from ..errors import UserError
from .bulk import Outputs

MAX_STANDARD_ERRORS = 4  # chance gives a larger gap once in 30,000 times


class ClassScore(NamedTuple):
    """One class's scores. `top1` is its `recall`. A class never predicted has precision 0."""

    index: int  # type: ignore[assignment]
    label: str
    count: int  # type: ignore[assignment]
    top1: float
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True)
class Score:
    """What `evaluate` returns. Shares are fractions from 0 to 1.

    Attributes:
        count: the readable images that were scored.
        top1, top5: the share whose class came first, and among the first five.
        loss: the mean cross-entropy.
        balanced_accuracy: the mean recall of the classes that had images.
        precision, recall, f1: macro averages, as scikit-learn's: over the classes that had
            images or were predicted.
        per_class: the scores of each class that had images.
        confusion: the confusion matrix's cells that are not 0, as (true, predicted, count).
        num_classes: the model's.
        unreadable: the files that were left out, each with the cause.
        left_out: how many images were not scored, because training had them.

    Example:
        model.evaluate("pets").confusion_matrix
    """

    count: int
    top1: float
    top5: float
    loss: float
    balanced_accuracy: float
    precision: float
    recall: float
    f1: float
    per_class: tuple[ClassScore, ...] = field(repr=False)
    confusion: tuple[tuple[int, int, int], ...] = field(repr=False)
    num_classes: int = field(repr=False)
    unreadable: tuple[str, ...]
    left_out: int

    @property
    def confusion_matrix(self) -> np.ndarray:
        """Counts, with a row for each true class and a column for each predicted one."""
        matrix = np.zeros((self.num_classes, self.num_classes), int)
        true, predicted, counts = np.transpose(self.confusion)
        matrix[true, predicted] = counts
        return matrix


class ExampleScores(NamedTuple):
    """Arrays with one entry for each example. `indices` are places in the scored split."""

    indices: Any
    labels: Any
    predictions: Any
    confidences: Any
    losses: Any
    in_top5: Any

    def summary(self) -> dict[str, Any]:
        return {
            "count": len(self.labels),
            "top1": float(np.mean(self.predictions == self.labels)),
            "top5": float(np.mean(self.in_top5)),
            "loss": float(np.mean(self.losses, dtype=np.float64)),
        }


def score_examples(log_probabilities: Any, labels: Any, indices: Any) -> ExampleScores:
    """With NumPy on the host, or with JAX on a device. Of equal classes, the first ranks higher."""
    xp = log_probabilities.__array_namespace__()
    true = xp.take_along_axis(log_probabilities, labels[:, None], axis=1)
    earlier = xp.arange(log_probabilities.shape[1]) < labels[:, None]
    ahead = (log_probabilities > true) | ((log_probabilities == true) & earlier)
    predictions, confidences = log_probabilities.argmax(1), xp.exp(log_probabilities.max(1))
    return ExampleScores(indices, labels, predictions, confidences, -true[:, 0], ahead.sum(1) < 5)


def concatenate(batches: Sequence[ExampleScores]) -> ExampleScores:
    return ExampleScores(*map(np.concatenate, zip(*batches, strict=True)))


def score(
    batches: Iterable[Outputs], images: Unseen, classes: np.ndarray, labels: Sequence[str]
) -> Score:
    """Sum up log-probabilities. `classes` turns the data's labels into the model's."""
    scored, unreadable = [], list[str]()
    for batch in batches:
        scored.append(score_examples(batch.values, classes[batch.labels], batch.indices))
        unreadable += batch.unreadable
    if not any(len(batch.labels) for batch in scored):
        raise UserError("There is no readable image to score.")
    examples = concatenate(scored)
    right = examples.predictions == examples.labels
    if images.suspects is not None:
        ranks = np.searchsorted(np.sort(-examples.losses), -examples.losses)
        for merits in right, ranks:  # a good model is right on both, but surer on its own
            _check_unfamiliar(merits, images.suspects[examples.indices])
    return summarise(examples, labels, unreadable, images.left_out)


def summarise(
    examples: ExampleScores,
    labels: Sequence[str],
    unreadable: Iterable[str] = (),
    left_out: int = 0,
) -> Score:
    true, predicted = examples.labels, examples.predictions
    counts, guesses, hits = (
        np.bincount(each, minlength=len(labels))
        for each in (true, predicted, true[true == predicted])
    )
    precision, recall = hits / np.maximum(guesses, 1), hits / np.maximum(counts, 1)
    f1, met = 2 * hits / np.maximum(counts + guesses, 1), counts + guesses > 0
    shares = np.column_stack([recall, precision, recall, f1]).tolist()
    cells = Counter(zip(true.tolist(), predicted.tolist(), strict=True))
    return Score(
        **examples.summary(),
        balanced_accuracy=float(recall[counts > 0].mean()),
        precision=float(precision[met].mean()),
        recall=float(recall[met].mean()),
        f1=float(f1[met].mean()),
        per_class=tuple(
            ClassScore(i, labels[i], int(counts[i]), *shares[i])
            for i in np.flatnonzero(counts).tolist()
        ),
        confusion=tuple((*cell, count) for cell, count in sorted(cells.items())),
        num_classes=len(labels),
        unreadable=tuple(unreadable),
        left_out=left_out,
    )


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
