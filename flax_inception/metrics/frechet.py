"""A set's mean and covariance in float64, and the Fréchet distance between two such Gaussians."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack


class Moments(NamedTuple):
    mean: np.ndarray
    covariance: np.ndarray  # divided by size - 1
    size: int | None = None  # other tools' files do not say

    @classmethod
    def of(cls, rows: np.ndarray) -> "Moments":
        mean = rows.mean(0, np.float64)
        centred = rows - mean
        return cls(mean, centred.T @ centred / max(len(rows) - 1, 1), len(rows))

    def merged(self, other: "Moments") -> "Moments":
        """Of both sets together, by Chan's update, which subtracts no large sums."""
        assert self.size and other.size
        size, shift = self.size + other.size, other.mean - self.mean
        scatter = np.outer(shift, shift * (self.size * other.size / size))
        scatter += (self.size - 1) * self.covariance
        scatter += (other.size - 1) * other.covariance
        return Moments(self.mean + shift * (other.size / size), scatter / (size - 1), size)


def frechet_distance(a: Moments, b: Moments) -> float:
    """|μ₁ - μ₂|² + tr Σ₁ + tr Σ₂ - 2 tr √(Σ₁Σ₂), which is real and not negative at any rank.

    With Σ = HHᵀ, the last trace is the sum of the singular values of H₁ᵀH₂. They come from a
    symmetric matrix, many times sooner than the root of Σ₁Σ₂ does.
    """
    narrow, wide = sorted((_factor(a.covariance), _factor(b.covariance)), key=np.size)
    cross = narrow.T @ wide
    root_trace = np.sqrt(np.linalg.eigvalsh(cross @ cross.T).clip(0)).sum()
    shift = a.mean - b.mean
    return max(
        float(shift @ shift + a.covariance.trace() + b.covariance.trace() - 2 * root_trace), 0.0
    )


def _factor(covariance: np.ndarray) -> np.ndarray:
    """H, with as many columns as the covariance has rank, by Cholesky's method with pivoting."""
    triangle, pivots, rank, _ = lapack.dpstrf(covariance, lower=True)
    return np.tril(triangle[:, :rank])[np.argsort(pivots)]
