"""Winograd's minimal filtering (Lavin and Gray, arXiv:1509.09308), in the fewest instructions.

Along one axis, m outputs of an r-tap filter need only m + r - 1 multiplications: take tile and
filter to that many points of a polynomial, multiply there, and come back.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

# Up to six of these points keep the image's transform in small whole numbers.
WHOLE_POINTS = ((0, 1), (1, 0), (1, 1), (-1, 1), (2, 1), (-2, 1))


class Transforms(NamedTuple):
    image: np.ndarray  # [points, points]
    kernel: np.ndarray  # [points, taps]
    output: np.ndarray  # [outputs, points]


@cache
def transforms(outputs: int, taps: int, whole: bool = False) -> Transforms:
    """F(outputs, taps). Each point's factors go to the kernel, so that the others keep ones."""
    points = outputs + taps - 1
    # Each point is a ratio u / v, so that infinity is no special case. Tangents of even angles,
    # drawn a little towards 1, round far less than the customary 0, ±1, ±2, ...
    angles = np.arange(points)[:, None] * np.pi / points
    u, v = (np.sign(f) * abs(f.round(12)) ** 0.85 for f in (np.sin(angles), np.cos(angles)))
    if whole:
        u, v = np.array(WHOLE_POINTS[:points], float).T[..., None]

    def evaluation(terms: int) -> np.ndarray:
        return u ** np.arange(terms) * v ** np.arange(terms)[::-1]

    image, a = _with_ones(np.linalg.inv(evaluation(points)).T)
    output, b = _with_ones(evaluation(outputs))
    return Transforms(image, (evaluation(taps) * a * b).round(12), output.T)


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
