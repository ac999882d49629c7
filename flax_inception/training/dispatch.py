"""Asynchronous dispatch: the host stays ahead of the devices, and reads their metrics late."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from . import hosts
from .data_parallel import DataParallel
from .state import TrainState

# Queued steps must finish before a run can stop, so slow ones are not queued at all.
MAX_QUEUED_STEPS, MAX_QUEUED_SECONDS = 2, 1.0
STEPS_TIMED = 16


class Dispatcher:
    """Takes `state` through train steps on sharded `batches`.

    All hosts must dispatch the same steps. So each sends its newest signal and its step time
    along with a step, and acts only on what comes back with that step's metrics.
    """

    def __init__(self, parallel: DataParallel, state: TrainState, batches: Iterator[Any]) -> None:
        self.state = state
        self.stop = 0  # the signal that any host has had
        self.seconds_a_step = np.inf  # of the slowest host, loading included
        self._parallel, self._batches = parallel, batches
        self._signals: list[int] = []
        self._batch = next(batches)
        self._durations: deque[float] = deque(maxlen=STEPS_TIMED)
        self._finished_at = 0.0

    def run(self, steps: int, signals: list[int]) -> Iterator[dict[str, float]]:
        """The metrics of so many steps, or of fewer once a host's `signals` have an entry."""
        queued: deque[Any] = deque()
        self._signals, self._finished_at = signals, time.monotonic()
        while steps and not self.stop:
            self.state, *results = self._parallel.train_step(self.state, self._batch, self._flags())
            queued.append(results)
            steps -= 1
            self._batch = next(self._batches)
            while len(queued) > min(MAX_QUEUED_STEPS, MAX_QUEUED_SECONDS / self.seconds_a_step):
                yield self._finish_oldest(queued)
        while queued:
            yield self._finish_oldest(queued)

    def _finish_oldest(self, queued: deque[Any]) -> dict[str, float]:
        metrics, flags = jax.device_get(queued.popleft())
        before, self._finished_at = self._finished_at, time.monotonic()
        self._durations.append(max(self._finished_at - before, 1e-9))
        if not queued:  # the devices are idle anyway, so the hosts can share newer flags
            flags = hosts.largest(*self._flags())
        if self.seconds_a_step == np.inf:  # the first step was still warming up
            self._durations.clear()
        self.stop, self.seconds_a_step = int(flags[0]), float(flags[1]) or self.seconds_a_step
        return {name: float(value) for name, value in metrics.items()}

    def _flags(self) -> tuple[float, float]:
        return max(self._signals, default=0), sum(self._durations) / max(len(self._durations), 1)
