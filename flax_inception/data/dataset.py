"""A data set: its classes, and its examples for training and for scoring."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real

import numpy as np

from ..errors import UserError
from .digests import UNKNOWN
from .images import UnreadableImage
from .provenance import DIGEST
from .sources import Source
from .splits import split

HELD_OUT = 0.2
SMALL = 64  # the largest side of "small images"


@dataclass(frozen=True, eq=False)
class Dataset:
    """Labelled images, from `open_dataset`. None is read before a split needs its content.

    Attributes:
        classes: their names, in the order of the labels.
        train, held_out: the splits. Each has a length, and `picture(i)`.

    Example:
        data = fi.open_dataset("digits")
        print(data.classes, len(data.train), len(data.held_out))
    """

    classes: tuple[str, ...]
    examples: Source  # the data's own training split, or all of it
    test: Source | None = None  # its own held-out split; without one, a fifth is held out
    numbered: bool = True  # the data states its labels as numbers; a folder has only names
    stratified: bool = True  # a split takes its share of each class
    tuning: tuple[float, ...] = ()  # shares that `for_tuning` has taken from the training split
    learned: np.ndarray = field(default_factory=lambda: np.zeros(0, DIGEST))  # never to hold out

    @property
    def train(self) -> Source:
        return self._splits[0]

    @property
    def held_out(self) -> Source:
        return self._splits[1] if self.test is None or self.tuning else self.test

    @property
    def whole(self) -> Source | None:
        """All of the data, if it came without a held-out split."""
        return self.examples if self.test is None and not self.tuning else None

    @property
    def fractions(self) -> tuple[float, ...]:
        """The shares to hold out, each from the rest that the one before leaves."""
        return (HELD_OUT, *self.tuning) if self.test is None else self.tuning

    def for_tuning(self, fraction: float = 0.1) -> "Dataset":
        """Validate on a part of the training split, so that settings are not chosen on the test.

        Args:
            fraction: the share of `train` that becomes the new data set's `held_out`.

        Example:
            validation = fi.open_dataset("digits").for_tuning(0.1).held_out
        """
        if not (isinstance(fraction, Real) and 0 < fraction < 1):
            raise UserError(f"The share to hold out must lie between 0 and 1, not {fraction!r}.")
        return replace(self, tuning=(*self.tuning, float(fraction)))

    @cached_property
    def fingerprint(self) -> str:
        """Of the images and their classes, under any names: a run resumes only on the same ones."""
        hashed = hashlib.sha256(ascii((self.classes, len(self.train))).encode())
        for source in (self.train, self.held_out.in_fixed_order()):
            hashed.update(np.array([source.digests, source.strata().astype(DIGEST)], DIGEST).data)
        return hashed.hexdigest()[:32]

    @property
    def image_size(self) -> int | None:
        """The side of the images if they are small squares of one size, and None for photos."""
        return self._small_shape[0]

    @property
    def channels(self) -> int:
        """1 for small grey images, else 3."""
        return self._small_shape[1]

    @cached_property
    def _splits(self) -> tuple[Source, Source]:
        """By content, so that neither a name nor a copy takes an image across."""
        train, held_out = self.examples.in_fixed_order(), self.test
        for fraction in self.fractions:
            barred = np.isin(train.digests, self.learned) | (train.digests == UNKNOWN)
            train, held_out = split(
                train, fraction, train.digests, train.strata() * self.stratified, barred
            )
        assert held_out is not None
        return train, held_out

    @cached_property
    def _small_shape(self) -> tuple[int | None, int]:
        """Judged on a sample, as a folder may hold a million files."""
        sides, channels = set[int](), 1
        for index in np.linspace(0, len(self.train) - 1, min(len(self.train), 64), dtype=int):
            with suppress(UnreadableImage):
                image = self.train.picture(int(index), white=1)  # any brightness shows the shape
                sides.update(image.size)
                channels = max(channels, len(image.getbands()))
                if len(sides) > 1 or max(sides) > SMALL:
                    return None, 3
        return (sides.pop(), channels) if sides else (None, 3)
