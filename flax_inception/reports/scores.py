"""A `Score` for a terminal and for programs, at a readable size for any number of classes."""

from collections.abc import Sequence
from typing import Any

from ..inference.scoring import Score
from .text import printable

MAX_CLASSES = 20  # of a matrix that people read
MAX_JSON_CLASSES = 100  # beyond that, a whole matrix is nearly all zeros
MAX_MISTAKES = 10


def as_json(score: Score) -> dict[str, Any]:
    small = score.num_classes <= MAX_JSON_CLASSES
    return vars(score) | {
        "per_class": [row._asdict() for row in score.per_class],
        "confusion_matrix": score.confusion_matrix.tolist() if small else None,
    }


def as_text(score: Score, labels: Sequence[str]) -> str:
    lines = ["Precision  Recall      F1   Images  Class"]
    lines += [
        f"{row.precision:9.1%} {row.recall:7.1%} {row.f1:7.1%} {row.count:8,}  "
        f"{printable(row.label)}"
        for row in score.per_class
    ]
    lines += (_matrix if score.num_classes <= MAX_CLASSES else _commonest_mistakes)(score, labels)
    lines += [
        f"\nBalanced accuracy {score.balanced_accuracy:.2%}. Macro precision "
        f"{score.precision:.2%}, recall {score.recall:.2%} and F1 {score.f1:.2%}.",
        f"Top-1 {score.top1:.2%}, top-5 {score.top5:.2%} and loss {score.loss:.4f} "
        f"on {score.count:,} images.",
    ]
    return "\n".join(lines)


def most_confused(score: Score) -> list[int]:
    """The classes for a matrix to show: all, or those of the commonest mistakes."""
    confused = [index for *pair, _ in _mistakes(score) for index in pair]
    return sorted(list(dict.fromkeys([*confused, *range(score.num_classes)]))[:MAX_CLASSES])


def _mistakes(score: Score) -> list[tuple[int, int, int]]:
    wrong = (cell for cell in score.confusion if cell[0] != cell[1])
    return sorted(wrong, key=lambda cell: -cell[2])


def _matrix(score: Score, labels: Sequence[str]) -> list[str]:
    matrix = score.confusion_matrix
    width = len(str(max(matrix.max(), len(labels)))) + 2

    def line(head: object, cells: Any) -> str:
        return f"{head:>2}" + "".join(f"{cell:>{width}}" for cell in cells)

    return [
        "\nConfusion matrix: rows are true classes, and columns are predictions.",
        line("", range(len(labels))),
        *(f"{line(i, row)}  {printable(labels[i])}" for i, row in enumerate(matrix.tolist())),
    ]


def _commonest_mistakes(score: Score, labels: Sequence[str]) -> list[str]:
    lines = [
        f"{count:9,}  {printable(labels[true])}, taken for {printable(labels[predicted])}"
        for true, predicted, count in _mistakes(score)[:MAX_MISTAKES]
    ]
    return ["\nThe commonest mistakes:", *lines] if lines else []
