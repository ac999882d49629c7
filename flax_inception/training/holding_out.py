"""A run's two splits, of which the held-out one has no image that its weights learn from."""

import warnings
from dataclasses import replace
from typing import NamedTuple

from ..data import leakage
from ..data.dataset import Dataset
from ..data.format_1 import split_by_path
from ..data.provenance import Provenance
from ..errors import UserError


class Splits(NamedTuple):
    dataset: Dataset
    fingerprint: str  # a run resumes only on data that has the same
    provenance: Provenance  # of the model that the run will make
    left_out: int  # held-out images that are not scored


def choose_splits(dataset: Dataset, inherited: Provenance, format_1: str | None) -> Splits:
    """`inherited` is the starting weights'. `format_1` is the data of such a run to resume."""
    provenance = leakage.recognised(dataset, inherited)
    if format_1:
        chosen, fingerprint = split_by_path(dataset, [format_1])
        provenance |= Provenance(format_1=(fingerprint,))
    else:
        chosen = leakage.split_for(dataset, inherited)
        fingerprint = chosen.fingerprint
    provenance |= Provenance(chosen.train.digests, (replace(dataset, tuning=()).fingerprint,))
    held_out, left_out, _ = leakage.without(chosen.held_out, provenance.digests)
    if not len(held_out) and format_1:  # it had nothing else to score, and must still finish
        warnings.warn("This run's held-out images are all training images too.", stacklevel=1)
        held_out, left_out = chosen.held_out, 0
    if not len(held_out):
        remedy = ", or leave out --hold-out" if dataset.tuning else ""
        raise UserError(
            "No image is left to hold out. "
            + (
                "Each is also a training image, of this run or of the weights that it starts from. "
                f"Add some that neither has seen{remedy}."
                if left_out or inherited
                else "Give each class at least two different images."
            )
        )
    unseen = replace(chosen, examples=chosen.train, test=held_out, tuning=())
    return Splits(unseen, fingerprint, provenance, left_out)
