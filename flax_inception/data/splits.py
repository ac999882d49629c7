"""Holding out a share of each class."""

import numpy as np

from .sources import Source, Subset


def split(
    source: Source,
    fraction: float,
    ranks: np.ndarray,
    strata: np.ndarray,
    barred: np.ndarray | None = None,
) -> tuple[Subset, Subset]:
    """The rest, and the `fraction` of each stratum that ranks lowest: at least one, never all.

    Examples of one rank count once and stay together. Those that are `barred` are never held out.
    """
    barred = np.zeros(len(source), bool) if barred is None else barred
    order, chosen = np.argsort(strata, kind="stable"), []
    for members in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
        distinct = len(np.unique(ranks[members]))
        count = min(max(round(fraction * distinct), 1), distinct - 1)
        chosen.append(np.unique(ranks[members[~barred[members]]])[:count])
    held = np.isin(ranks, np.concatenate(chosen))
    return Subset(source, np.flatnonzero(~held)), Subset(source, np.flatnonzero(held))


def shuffled_ranks(count: int) -> np.ndarray:
    """Always the same: NumPy never changes this stream."""
    return np.argsort(np.random.RandomState(0).permutation(count))
