"""The training loop: calls of several steps, and between them logs, evaluations and checkpoints."""

import math
import signal
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import jax
import numpy as np
from etils import epath

from ..data.batches import Batch, eval_batches, train_batches
from ..errors import UserError
from ..reports.text import printable
from ..weights import checkpoints
from . import hosts
from .evaluation import Scores
from .journal import Journal, Record
from .packing import Tree, from_stored, to_stored
from .plan import Plan
from .progress import Progress
from .replicas import Replicas, Staged
from .statistics import settled_variables
from .step import METRICS, Learner, State
from .transfer import first_variables

STATISTICS_BATCHES, HURRIED_STATISTICS_BATCHES = 8, 2
CALLS_TIMED = 4  # together, since one call's time includes loading the next one's batches


@dataclass(frozen=True)
class Intervals:
    """Steps between things that do not change what is learned."""

    log: int
    evaluate: int
    checkpoint: int


class Loop:
    """Takes the run in `folder` from its newest checkpoint, or from the start, to its end."""

    def __init__(
        self, plan: Plan, devices: int, folder: epath.Path, every: Intervals, progress: Progress
    ) -> None:
        self.plan, self.folder, self.every, self.progress = plan, folder, every, progress
        self.learner = Learner(
            plan.module, plan.recipe, plan.preprocessing, len(plan.dataset.train)
        )
        self.replicas = Replicas(self.learner, devices)
        self.step = checkpoints.newest_step(folder) or 0
        self.journal = Journal(folder, self.step) if hosts.is_first() else None
        self.unreadable: set[str] = set()
        self._share = {"host": jax.process_index(), "hosts": jax.process_count()}

    def finish(self) -> tuple[Tree, Scores]:
        """The final variables, and their scores."""
        if self.step == self.plan.steps:
            self.progress.say("This run has already finished.")
            variables = checkpoints.read_checkpoint(self.folder, self.step, "model")
            return variables, self._evaluate(variables)
        state = self.replicas.replicate(self._first_state())
        with (
            hosts.stop_requests() as signals,
            closing(checkpoints.CheckpointWriter(self.folder)) as writer,
            closing(self._batches(self.step)) as batches,
            self.progress.shown(),
        ):
            variables, scores, stopped_by = self._train(state, batches, writer, signals)
        if scores is None or self.step < self.plan.steps:
            self.progress.say(f"Stopped and saved at step {self.step}. The same command resumes.")
            raise KeyboardInterrupt if stopped_by == signal.SIGINT else SystemExit(128 + stopped_by)
        return variables, scores

    def _train(
        self,
        state: State,
        batches: Iterator[Batch],
        writer: checkpoints.CheckpointWriter,
        signals: list,
    ) -> tuple[Tree, Scores | None, int]:
        """Run to the last step or to a signal, and save there."""
        pace, first_step = 1, self.step
        recent: deque[tuple[float, int]] = deque(maxlen=CALLS_TIMED)
        count, staged = self._stage(batches, self.step, pace)
        while True:
            started = time.monotonic()
            state, metrics = self.replicas.train(state, staged)
            upcoming, staged = self._stage(batches, self.step + count, pace)  # while they run
            history = np.asarray(self.replicas.fetch(metrics))[:count]
            # Hosts must make the same calls, so they share what they saw before they act on it.
            stop, seconds = hosts.largest(max(signals, default=0), time.monotonic() - started)
            recent.append((seconds, count))
            seconds_a_step = float(np.divide(*np.sum(recent, 0)))
            if self.step == first_step:  # that was mostly compilation
                recent.clear()
            pace = self.replicas.pace(seconds_a_step)
            writer.check()

            *earlier, last = self._records(history, seconds_a_step)
            self._log(earlier)
            if stop or self._is_due(self.every.evaluate) or self._is_due(self.every.checkpoint):
                variables, scores = self._save(state, last, writer, hurried=bool(stop))
                if stop or self.step == self.plan.steps:
                    return variables, scores, int(stop)
            else:
                self._log([last])
            count = upcoming

    def _stage(self, batches: Iterator[Batch], step: int, pace: int) -> tuple[int, Staged]:
        """The batches of the call that starts at `step`. A call ends where a save is due."""
        until_saves = (n - step % n for n in (self.every.evaluate, self.every.checkpoint))
        count = min(pace, self.plan.steps - step, *until_saves)
        return count, self.replicas.stage([self._noted(b) for b in islice(batches, count)])

    def _records(self, history: np.ndarray, seconds_a_step: float) -> list[Record]:
        """Account for the steps of one call."""
        batch, records = self.plan.recipe.batch_size, []
        rate = batch / seconds_a_step
        for metrics in history:
            self.step += 1
            self._check_finite(metrics)
            records.append(
                {"step": self.step}
                | dict(zip(METRICS, metrics.tolist(), strict=True))
                | {"epoch": round(self.step * batch / len(self.plan.dataset.train), 4)}
                | {"images_per_second": round(rate, 2), "time": round(time.time(), 3)}
            )
        self.progress.update(self.step, history[:, 0].mean(), rate)
        return records

    def _save(
        self, state: State, record: Record, writer: checkpoints.CheckpointWriter, hurried: bool
    ) -> tuple[Tree, Scores | None]:
        state = self.replicas.fetch(state)
        evaluating = self._is_due(self.every.evaluate)
        count = HURRIED_STATISTICS_BATCHES if hurried and not evaluating else STATISTICS_BATCHES
        count = min(count, self.step)  # or a trial of a few steps would spend its time here
        with closing(self._batches(0)) as batches:
            variables = settled_variables(self.replicas, state, islice(batches, count))
        self._check_finite((state, variables))

        try:
            scores = self._evaluate(variables) if evaluating else None
        except Exception:
            if jax.process_count() == 1:  # in a pod, a save could wait for a host that has ended
                self._write(state, variables, record, writer)
            raise
        if scores:
            summary = scores.summary()
            self._check_finite(summary)
            record |= {f"held_out_{name}": value for name, value in summary.items()}
            self.progress.say(
                f"epoch {record['epoch']:.1f}, step {self.step}: "
                f"held-out accuracy {summary['top1']:.2%}, loss {summary['loss']:.3f}"
            )
        self._write(state, variables, record, writer)
        return variables, scores

    def _write(
        self, state: State, variables: Tree, record: Record, writer: checkpoints.CheckpointWriter
    ) -> None:
        self._log([record])
        if self.journal:
            self.journal.sync()  # first, so that no checkpoint is ahead of the metrics
        writer.save(self.step, variables, to_stored(state), record.get("held_out_top1"))

    def _evaluate(self, variables: Tree) -> Scores:
        plan = self.plan
        size = plan.recipe.batch_size // plan.recipe.accumulate
        batches = eval_batches(plan.dataset.held_out, plan.preprocessing, size, **self._share)
        return self.replicas.evaluate(variables, map(self._noted, batches))

    def _first_state(self) -> State:
        plan, learner = self.plan, self.learner
        if not self.step:
            return learner.first_state(first_variables(plan, learner), plan.recipe.seed)
        self.progress.say(f"Resuming from step {self.step}.")
        saved = checkpoints.read_checkpoint(self.folder, self.step, "state")
        return from_stored(
            saved, jax.eval_shape(partial(learner.first_state, seed=0), learner.shapes)
        )

    def _batches(self, first_step: int) -> Any:
        plan, recipe = self.plan, self.plan.recipe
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
        """Name each bad file once. Every host does, since only it has read its share."""
        for message in sorted(set(batch.unreadable) - self.unreadable):
            self.unreadable.add(message)
            self.progress.warn(f"Left out {printable(message)}")
        return batch

    def _log(self, records: list[Record]) -> None:
        for record in records:
            if self.journal and (record["step"] % self.every.log == 0 or "held_out_top1" in record):
                self.journal.add(record)

    def _is_due(self, interval: int) -> bool:
        return self.step % interval == 0 or self.step == self.plan.steps

    def _check_finite(self, values: Any) -> None:
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(values)):
            raise UserError(
                f"Training diverged: the loss or the weights are NaN or infinite at step "
                f"{self.step}. Earlier checkpoints in {self.folder} are intact. "
                "Start a new run with a lower --learning-rate, or with --clip."
            )


def evaluation_interval(plan: Plan) -> int:
    """Whole epochs that cut the run into parts of about 200 steps: evaluating then costs little."""
    epoch = len(plan.dataset.train) / plan.recipe.batch_size
    part = plan.steps / math.ceil(plan.steps / 200)
    return math.ceil(max(1, round(part / epoch)) * epoch)
