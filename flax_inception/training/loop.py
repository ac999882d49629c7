"""The training loop: calls of several steps, and between them logs, evaluations and checkpoints."""

import math
import signal
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice, takewhile
from typing import Any

import jax
import numpy as np
from etils import epath

from ..data.batches import Batch, eval_batches, train_batches
from ..errors import UserError
from ..reports.text import printable
from ..weights.checkpoints import CheckpointWriter
from . import hosts
from .evaluation import Scores
from .folder import resume_point
from .journal import Journal, Record
from .packing import Tree, from_stored, to_stored
from .plan import Plan
from .progress import Progress
from .replicas import Replicas, Staged
from .statistics import settled_variables
from .step import METRICS, Learner, State
from .transfer import first_variables

STATISTICS_BATCHES, HURRIED_STATISTICS_BATCHES = 8, 2
# After a signal, for the call in hand and the batch statistics. Docker kills at 10 seconds.
HURRIED_SECONDS = 5
CURVE_POINTS, QUICK_IMAGES = 6, 6000  # a fine-tune's evaluations, and the images that cost little
CALLS_TIMED = 4  # together, since one call's time includes loading the next one's batches


@dataclass(frozen=True)
class Intervals:
    """Steps between things that do not change what is learned."""

    log: int
    evaluate: int
    checkpoint: int


class Interrupted(Exception):
    """A signal has come to one of the hosts."""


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
        self.start = resume_point(folder, progress.warn)
        self.step = self.start.step if self.start else 0
        self.journal = Journal(folder, self.step) if hosts.is_first() else None
        self.unreadable: set[str] = set()
        self._signals: list[int] = []
        self._share = {"host": jax.process_index(), "hosts": jax.process_count()}

    def finish(self) -> tuple[Tree, Scores]:
        """The final variables, and their scores."""
        unscored = self.start and self.start.top1 is None and self._is_due(self.every.evaluate)
        if self.start and self.step == self.plan.steps and not unscored:
            self.progress.say("This run has already finished.")
            return self.start.model, self._evaluate(self.start.model)
        with (
            ExitStack() as listening,  # last to end, so that a signal cannot cut a save short
            closing(CheckpointWriter(self.folder)) as writer,
            self.progress.shown(),
        ):
            state = self._first_state()
            if unscored:  # a signal came before this checkpoint's evaluation
                variables, scores = self._save(state, self._last_record(), writer)
            if self.step < self.plan.steps:
                with closing(self._batches(self.step)) as batches:
                    variables, scores = self._train(state, batches, writer, listening)
        if number := self._signal():
            self.progress.say(f"Stopped and saved at step {self.step}. The same command resumes.")
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
        assert scores is not None
        return variables, scores

    def _train(
        self, state: State, batches: Iterator[Batch], writer: CheckpointWriter, listening: ExitStack
    ) -> tuple[Tree, Scores | None]:
        """Run to the last step or to a signal, and save there."""
        pace, first_step = 1, self.step
        recent: deque[tuple[float, int]] = deque(maxlen=CALLS_TIMED)
        count, staged = self._stage(batches, self.step, pace)
        while True:
            started = time.monotonic()
            state, metrics = self.replicas.train(state, staged)
            if self.step == first_step:  # until the step has compiled, there is nothing to save
                self._signals = listening.enter_context(hosts.stop_requests())
                started = time.monotonic()
            upcoming, staged = self._stage(batches, self.step + count, pace)  # while they run
            history = np.asarray(self.replicas.fetch(metrics))[:count]
            # Hosts must make the same calls, so they share what they saw before they act on it.
            stop, seconds = hosts.largest(max(self._signals, default=0), time.monotonic() - started)
            recent.append((seconds, count))
            seconds_a_step = float(np.divide(*np.sum(recent, 0)))
            if self.step == first_step:  # that one was still warming up
                recent.clear()
            pace = self.replicas.pace(seconds_a_step)
            writer.check()

            *earlier, last = self._records(history, seconds_a_step)
            self._log(earlier)
            if stop:
                spare_steps = int((HURRIED_SECONDS - seconds) / seconds_a_step)
                return self._save_in_haste(state, last, writer, spare_steps), None
            if self._is_due(self.every.evaluate) or self._is_due(self.every.checkpoint):
                variables, scores = self._save(state, last, writer)
                if self.step == self.plan.steps or self._signal():
                    return variables, scores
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
        rate, records = self.plan.recipe.batch_size / seconds_a_step, []
        for metrics in history:
            self.step += 1
            self._check_finite(metrics)
            records.append(
                self._record()
                | dict(zip(METRICS, metrics.tolist(), strict=True))
                | {"images_per_second": round(rate, 2)}
            )
        self.progress.update(self.step, history[:, 0].mean(), rate)
        return records

    def _record(self) -> Record:
        epoch = self.step * self.plan.recipe.batch_size / len(self.plan.dataset.train)
        return {"step": self.step, "epoch": round(epoch, 4), "time": round(time.time(), 3)}

    def _last_record(self) -> Record:
        logged = self.journal.records[-1:] if self.journal else []
        return next((dict(last) for last in logged if last["step"] == self.step), self._record())

    def _save(
        self, state: State, record: Record, writer: CheckpointWriter
    ) -> tuple[Tree, Scores | None]:
        """Measure batch statistics, evaluate if that is due, and save. A signal cuts it short."""
        state, scores = self.replicas.fetch(state), None
        variables = self._variables(state, STATISTICS_BATCHES, heeding=True)
        try:
            if self._is_due(self.every.evaluate):
                with suppress(Interrupted):
                    scores = self._score(variables, record)
        except Exception:
            if jax.process_count() == 1:  # in a pod, the other hosts may have ended
                self._write(state, variables, record, writer)
            raise
        if scores:
            self._check_finite(scores.summary())
        self._write(state, variables, record, writer)
        return variables, scores

    def _save_in_haste(
        self, state: State, record: Record, writer: CheckpointWriter, spare_steps: int
    ) -> Tree:
        state = self.replicas.fetch(state)
        variables = self._variables(state, min(max(spare_steps - 1, 0), HURRIED_STATISTICS_BATCHES))
        self._write(state, variables, record, writer)
        return variables

    def _variables(self, state: State, count: int, heeding: bool = False) -> Tree:
        count = min(count, self.step)  # or a trial of a few steps would spend its time here
        with closing(self._batches(0)) as batches:
            chosen = takewhile(lambda _: not (heeding and self._signal()), islice(batches, count))
            variables = settled_variables(self.replicas, state, chosen)
        self._check_finite((state, variables))
        return variables

    def _score(self, variables: Tree, record: Record) -> Scores:
        """Evaluate, and add the outcome to `record`."""
        scores = self._evaluate(variables)
        summary = scores.summary()
        record |= {f"held_out_{name}": value for name, value in summary.items()}
        self.progress.say(
            f"epoch {record['epoch']:.1f}, step {self.step}: "
            f"held-out accuracy {summary['top1']:.2%}, loss {summary['loss']:.3f}"
        )
        return scores

    def _write(
        self, state: State, variables: Tree, record: Record, writer: CheckpointWriter
    ) -> None:
        if self.journal:
            if self._is_due(self.every.evaluate) or self.step % self.every.log == 0:
                self.journal.amend(record)
            self.journal.sync()  # first, so that no checkpoint is ahead of the metrics
        writer.save(self.step, variables, to_stored(state), record.get("held_out_top1"))

    def _evaluate(self, variables: Tree) -> Scores:
        plan = self.plan
        size = plan.recipe.batch_size // plan.recipe.accumulate
        batches = eval_batches(plan.dataset.held_out, plan.preprocessing, size, **self._share)
        with closing(batches):
            return self.replicas.evaluate(variables, map(self._noted, self._heeding(batches)))

    def _heeding(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            if self._signal():
                raise Interrupted
            yield batch

    def _signal(self) -> int:
        """The signal that any host has had, or 0."""
        return int(hosts.largest(max(self._signals, default=0))[0])

    def _first_state(self) -> State:
        """On the devices. A fine-tune's score is logged before it has learned anything."""
        plan, learner = self.plan, self.learner
        if self.start:
            self.progress.say(f"Resuming from step {self.step}.")
            shapes = jax.eval_shape(partial(learner.first_state, seed=0), learner.shapes)
            state, self.start = from_stored(self.start.state, shapes), None
        else:
            variables = first_variables(plan, learner)
            state = learner.first_state(variables, plan.recipe.seed)
            if plan.pretrained:
                self._score(variables, record := self._record())
                if self.journal:
                    self.journal.amend(record)
        state = self.replicas.replicate(state)
        self.replicas.compile_evaluation(state)
        return state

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
            if self.journal and record["step"] % self.every.log == 0:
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
    """Whole epochs that cut the run into parts of about 200 steps: evaluating then costs little.

    A fine-tune is short, and gets a curve unless that would cost more than its training.
    """
    epoch = len(plan.dataset.train) / plan.recipe.batch_size
    part = plan.steps / math.ceil(plan.steps / 200)
    interval = math.ceil(max(1, round(part / epoch)) * epoch)
    if not plan.pretrained:
        return interval
    images = max(plan.steps * plan.recipe.batch_size, QUICK_IMAGES)
    points = min(max(images // len(plan.dataset.held_out), 2), CURVE_POINTS)
    return min(interval, math.ceil(plan.steps / points))
