"""Keeping the images that a model has learned from out of its scores."""

from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from . import format_1
from .dataset import Dataset
from .digests import UNKNOWN
from .provenance import Provenance
from .sources import Source, Subset


class Unseen(NamedTuple):
    """The images to score. `left_out` more were learned from."""

    source: Source
    left_out: int = 0
    # For a model of format 1: the images that it would have learned from, if this is its data
    # with some file added, removed or renamed.
    suspects: np.ndarray | None = None


def split_for(dataset: Dataset, provenance: Provenance) -> Dataset:
    """`dataset`, with any split that it has to make fitted to what a model has learned from."""
    if provenance.format_1 and dataset.fractions:
        return format_1.split_by_path(dataset, provenance.format_1)[0]
    return replace(dataset, learned=provenance.digests)


def recognised(dataset: Dataset, provenance: Provenance) -> Provenance:
    """`provenance`, with digests in place of each format-1 fingerprint that fits these files."""
    for data in chain([dataset], format_1.relatives(dataset)) if provenance.format_1 else ():
        for fingerprint in provenance.format_1:
            if (train := format_1.training_split(data, fingerprint)) is not None:
                others = tuple(name for name in provenance.format_1 if name != fingerprint)
                found = Provenance(train.digests, (replace(data, tuning=()).fingerprint,))
                provenance = replace(provenance, format_1=others) | found
        if not provenance.format_1:
            break
    return provenance


def without(source: Source, learned: np.ndarray) -> Unseen:
    rows = np.flatnonzero(~np.isin(source.digests, learned) | (source.digests == UNKNOWN))
    return Unseen(Subset(source, rows), len(source) - len(rows))


def to_score(dataset: Dataset, provenance: Provenance, held_out: bool | None) -> Unseen:
    """The images that `evaluate` scores, for its argument `held_out`."""
    whole = dataset.whole
    if held_out is False or not provenance:
        return Unseen(dataset.held_out if held_out or whole is None else whole)
    known, splits = recognised(dataset, provenance), split_for(dataset, provenance)
    if whole is None or held_out:
        return without(splits.held_out, known.digests)
    if dataset.fingerprint in known.fingerprints:  # a run may have tuned on part of the rest
        fifth = without(splits.held_out, known.digests).source
        return Unseen(fifth, len(whole) - len(fifth))
    unseen = without(whole, known.digests)
    if not known.format_1:
        return unseen
    return unseen._replace(suspects=np.isin(unseen.source.digests, splits.train.digests))
