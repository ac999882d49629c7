"""Winograd's transforms, scaled and applied for the fewest instructions."""

from functools import cache
from typing import Any

import numpy as np

from ...ops.cpu import winograd
from ...ops.cpu.winograd import Transforms

# Up to six of these points keep the image's transform in small whole numbers.
WHOLE_POINTS = ((0, 1), (1, 0), (1, 1), (-1, 1), (2, 1), (-2, 1))


@cache
def transforms(outputs: int, taps: int, whole: bool = False) -> Transforms:
    """Each point's factors go to the kernel, which is transformed once. The rest keep ones."""
    usual = winograd.transforms(
        outputs, taps, WHOLE_POINTS[: outputs + taps - 1] if whole else None
    )
    (image, a), (output, b) = _with_ones(usual.image), _with_ones(usual.output.T)
    return Transforms(image, (usual.kernel * a * b).round(12), output.T)


def amplification(matrices: Transforms) -> float:
    """How many times a direct convolution's rounding error they have, on noise."""
    spread = np.linalg.norm(matrices.image, axis=1) * np.linalg.norm(matrices.kernel, axis=1)
    return float(np.sqrt(np.mean(matrices.output**2 @ spread**2) / matrices.kernel.shape[1]))


def _with_ones(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    smallest = np.where(abs(rows) > 1e-9, abs(rows), np.inf).min(1, keepdims=True)
    return (rows / smallest).round(9), smallest


def apply(matrix: np.ndarray, values: list[Any]) -> list[Any]:
    """`matrix @ values` in few operations. Opposite points give pairs of rows or of columns that
    differ only in signs, and share their sums."""
    matrix, values, results = matrix.copy(), list(values), dict[int, Any]()
    for i, j in _pairs(matrix.T):
        values[i], values[j] = values[i] + values[j], values[i] - values[j]
        matrix[:, i], matrix[:, j] = (
            (matrix[:, i] + matrix[:, j]) / 2,
            (matrix[:, i] - matrix[:, j]) / 2,
        )
    for i, j in _pairs(matrix):
        even, odd = (_combine((matrix[i] + sign * matrix[j]) / 2, values) for sign in (1, -1))
        results[i], results[j] = even + odd, even - odd
    return [results[i] if i in results else _combine(row, values) for i, row in enumerate(matrix)]


def _pairs(rows: np.ndarray) -> list[tuple[int, int]]:
    """Rows that are equal but for some of their signs."""
    unpaired, pairs = dict[tuple[float, ...], int](), []
    for j, row in enumerate(rows):
        if (i := unpaired.pop(tuple(abs(row)), None)) is None:
            unpaired[tuple(abs(row))] = j
        elif (rows[i] + row).any() and (rows[i] - row).any():
            pairs.append((i, j))
    return pairs


def _combine(factors: np.ndarray, values: list[Any]) -> Any:
    """A term with a factor of one comes first, so that each other is one multiply-add."""
    terms = [
        (factor, value) for factor, value in zip(factors.tolist(), values, strict=True) if factor
    ]
    (factor, value), *others = sorted(terms, key=lambda term: (abs(term[0]) != 1, term[0] < 0))
    total = value if factor == 1 else -value if factor == -1 else value * factor
    for factor, value in others:
        total = (
            total + value
            if factor == 1
            else total - value
            if factor == -1
            else total + value * factor
        )
    return total
