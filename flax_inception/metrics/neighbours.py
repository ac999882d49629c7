"""Precision and recall, and density and coverage, from a ball around each image's features.

A ball reaches the k-th nearest neighbour in its own set. Squared distances are in float64, one tile
at a time.
"""

from collections.abc import Iterator

import numpy as np

PRECISION_K, DENSITY_K = 3, 5  # as in each pair's paper
TILE = 2048
# Repeated images put points exactly on a ball's edge, where rounding must not decide. Squared
# distances within this share of the largest squared norm are equal.
TIE = 1e-12


def neighbour_metrics(
    samples: np.ndarray, reference: np.ndarray, recall: bool = True
) -> dict[str, float]:
    """The edge of a ball is inside it for precision and recall, and outside for the others."""
    tie = TIE * max(np.einsum("ij,ij->i", rows, rows).max() for rows in (samples, reference))
    nearest = _nearest(reference)
    closed, opened = nearest[:, PRECISION_K] + tie, nearest[:, DENSITY_K] - tie
    around_samples = _nearest(samples)[:, PRECISION_K] + tie if recall else np.zeros(len(samples))
    precise, held = np.zeros(len(samples), bool), np.zeros(len(reference), np.int64)
    recalled = np.zeros(len(reference), bool)
    for rows, columns, distances in _tiles(samples, reference):
        precise[rows] |= (distances <= closed[columns]).any(1)
        recalled[columns] |= (distances <= around_samples[rows, None]).any(0)
        held[columns] += (distances < opened[columns]).sum(0)
    return {
        "precision": float(precise.mean()),
        **({"recall": float(recalled.mean())} if recall else {}),
        "density": float(held.sum() / (DENSITY_K * len(samples))),
        "coverage": float((held > 0).mean()),
    }


def _nearest(points: np.ndarray) -> np.ndarray:
    """Column k is the squared distance to the k-th neighbour, since column 0 is to itself."""
    nearest = np.full((len(points), DENSITY_K + 1), np.inf)

    def keep(rows: slice, distances: np.ndarray) -> None:
        candidates = np.concatenate([nearest[rows], distances], 1)
        candidates.partition(DENSITY_K)
        nearest[rows] = candidates[:, : DENSITY_K + 1]

    for rows, columns, distances in _tiles(points, points, upper=True):
        keep(rows, distances)
        if rows != columns:
            keep(columns, distances.T)
    return np.sort(nearest)


def _tiles(
    a: np.ndarray, b: np.ndarray, upper: bool = False
) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """Squared distances from `a`'s rows to `b`'s. `upper` omits the tiles below the diagonal."""
    for top in range(0, len(a), TILE):
        x = a[rows := slice(top, top + TILE)].astype(np.float64)
        norms, x = np.einsum("ij,ij->i", x, x)[:, None], -2 * x
        for left in range(top if upper else 0, len(b), TILE):
            y = b[columns := slice(left, left + TILE)].astype(np.float64)
            distances = x @ y.T
            distances += norms
            distances += np.einsum("ij,ij->i", y, y)
            yield rows, columns, distances
