"""A data set: its classes, and its examples for training and for scoring."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..errors import UserError
from .images import UnreadableImage
from .sources import Source

HELD_OUT = 0.2
SMALL = 64  # the largest side of "small images"


@dataclass(frozen=True, eq=False)
class Dataset:
    """`whole` is all of the data if it came without a held-out split, and one was made for it."""

    classes: tuple[str, ...]
    train: Source
    held_out: Source
    fingerprint: str  # of the examples, wherever they lie: a run resumes only on the same ones
    whole: Source | None = None
    numbered: bool = True  # the data states its labels as numbers; a folder has only names

    @classmethod
    def of(
        cls, classes: Sequence[str], train: Source, held_out: Source | None, identity: bytes
    ) -> "Dataset":
        """A data set from its sources. `identity` is whatever tells its examples from others."""
        fingerprint = hashlib.sha256(identity + ascii(tuple(classes)).encode()).hexdigest()[:16]
        if held_out is None:
            return cls(tuple(classes), *train.split(HELD_OUT), fingerprint, whole=train)
        return cls(tuple(classes), train, held_out, fingerprint)

    def for_tuning(self, fraction: float = 0.1) -> "Dataset":
        """Hold out part of the training split, so that settings are not chosen on the test."""
        if not 0 < fraction < 1:
            raise UserError(f"The share to hold out must lie between 0 and 1, not {fraction}.")
        train, held_out = self.train.split(fraction)
        fingerprint = f"{self.fingerprint}-{fraction:g}"
        return replace(self, train=train, held_out=held_out, fingerprint=fingerprint, whole=None)

    def to_score(self, trained_on: str | None, held_out: bool | None = None) -> Source:
        """The held-out split. If that was only made here, and for another model, all the data."""
        if held_out is None:
            held_out = (trained_on or "").startswith(self.fingerprint)
        return self.held_out if held_out or self.whole is None else self.whole

    @property
    def image_size(self) -> int | None:
        """The side of the images if they are small squares of one size, and None for photos."""
        return self._small_shape[0]

    @property
    def channels(self) -> int:
        """1 for small grey images, else 3."""
        return self._small_shape[1]

    @cached_property
    def _small_shape(self) -> tuple[int | None, int]:
        """Judged on a sample, as a folder may hold a million files."""
        sides, channels = set[int](), 1
        for index in np.linspace(0, len(self.train) - 1, min(len(self.train), 64), dtype=int):
            with suppress(UnreadableImage):
                image = self.train.picture(int(index))
                sides.update(image.size)
                channels = max(channels, len(image.getbands()))
                if len(sides) > 1 or max(sides) > SMALL:
                    return None, 3
        return (sides.pop(), channels) if sides else (None, 3)
