"""This host's share of a run's batches."""

from collections.abc import Callable, Generator
from contextlib import closing
from itertools import islice

import jax
import numpy as np

from ..data.batches import Batch, eval_batches, train_batches
from ..reports.text import printable
from .plan import Plan

BATCH_STATS_BATCHES = 8


class Inputs:
    """Opens a plan's batches, and names each bad file once. Every host does, for its own share."""

    def __init__(self, plan: Plan, warn: Callable[[str], None]) -> None:
        self.unreadable: set[str] = set()
        self._plan, self._warn = plan, warn
        self._share = {"host": jax.process_index(), "hosts": jax.process_count()}
        self._sample: list[np.ndarray] = []

    def train(self, first_step: int) -> Generator[Batch, None, None]:
        self.sample(first_step)  # now, since there is no time for it after a signal
        with closing(self._train_batches(first_step)) as batches:
            for step, batch in enumerate(batches, first_step):
                if step == len(self._sample) < self._sample_size:
                    self._sample.append(batch.images)
                yield self._noted(batch)

    def held_out(self) -> Generator[Batch, None, None]:
        plan = self._plan
        size = plan.recipe.batch_size // plan.recipe.accumulate
        batches = eval_batches(plan.dataset.held_out, plan.preprocessing, size, **self._share)
        with closing(batches):
            yield from map(self._noted, batches)

    def sample(self, count: int) -> list[np.ndarray]:
        """Images to measure batch statistics on: up to `count` of the run's first batches."""
        count = min(count, self._sample_size)
        if missing := max(count - len(self._sample), 0):
            with closing(self._train_batches(len(self._sample))) as batches:
                self._sample += [batch.images for batch in islice(batches, missing)]
        return self._sample[:count]

    @property
    def _sample_size(self) -> int:
        plan = self._plan
        return BATCH_STATS_BATCHES * (
            plan.recipe.updates_statistics and "batch_stats" in plan.shapes
        )

    def _train_batches(self, first_step: int) -> Generator[Batch, None, None]:
        plan, recipe = self._plan, self._plan.recipe
        return train_batches(
            plan.dataset.train,
            plan.preprocessing,
            recipe.augmentation,
            recipe.batch_size,
            recipe.seed,
            first_step,
            **self._share,
        )

    def _noted(self, batch: Batch) -> Batch:
        for message in sorted(set(batch.unreadable) - self.unreadable):
            self.unreadable.add(message)
            self._warn(f"Left out {printable(message)}")
        return batch
