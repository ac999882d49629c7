"""The training loop: train steps, and between them logs, evaluations and checkpoints."""

import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import jax
import numpy as np
from etils import epath

from ..data.batches import Batch
from ..errors import UserError
from ..inference.scoring import ExampleScores
from ..weights.checkpoints import CheckpointWriter
from . import hosts
from .batch_stats import recompute_batch_stats
from .data_parallel import DataParallel, fetch
from .dispatch import Dispatcher
from .evaluation import evaluate
from .folder import resume_point
from .inputs import Inputs
from .linear_probe import LinearProbe
from .metric_writer import MetricWriter, Record
from .optimisers import schedule
from .plan import Plan
from .profiling import Profiler
from .progress import Progress
from .state import TrainState, Tree
from .stored_state import from_stored, to_stored
from .transfer import first_variables

# After a signal, batch statistics get two batches, or none if steps take longer than this. Docker
# kills at 10 seconds.
HURRIED_BATCHES, MAX_HURRIED_STEP_SECONDS = 2, 2.0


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
        rate = schedule(plan.recipe, len(plan.dataset.train))
        self.parallel = DataParallel(plan.recipe, plan.preprocessing, devices, rate)
        self.probe = LinearProbe(plan, progress) if plan.is_linear_probe else None
        self.inputs = self.probe or Inputs(plan, progress.warn)
        self.start = resume_point(folder, progress.warn)
        self.step = self.start.step if self.start else 0
        self.metrics = MetricWriter(folder, self.step) if hosts.is_first() else None
        self._signals: list[int] = []

    def finish(self, profile: bool = False) -> tuple[Tree, ExampleScores]:
        """The final variables, and their scores."""
        unscored = self.start and self.start.top1 is None and self._is_due(self.every.evaluate)
        if self.start and self.step == self.plan.steps and not unscored:
            self.progress.say("This run has already finished.")
            model = self.probe.head_of(self.start.model) if self.probe else self.start.model
            state = self.parallel.replicate(self.plan.create_state(model))
            return self.start.model, self._evaluate(state)
        with (
            ExitStack() as listening,  # last to end, so that a signal cannot cut a save short
            closing(CheckpointWriter(self.folder)) as writer,
            self.progress.shown(),
        ):
            state = self._first_state()
            if unscored:  # a signal came before this checkpoint's evaluation
                variables, scores = self._save(state, self._last_record(), writer)
            if self.step < self.plan.steps:
                with closing(self.inputs.train(self.step)) as batches:
                    sharded = (self.parallel.shard((b.images, b.labels)) for b in batches)
                    dispatcher = Dispatcher(self.parallel, state, sharded)
                    # Only from here on is there something to save.
                    self._signals = listening.enter_context(hosts.stop_requests())
                    variables, scores = self._train(dispatcher, writer, profile)
        if number := self._signal():
            self.progress.say(f"Stopped and saved at step {self.step}. The same command resumes.")
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
        assert scores is not None
        return variables, scores

    def _train(
        self, dispatcher: Dispatcher, writer: CheckpointWriter, profile: bool
    ) -> tuple[Tree, ExampleScores | None]:
        """Run to the last step or to a signal, and save on the way and there."""
        with Profiler(self.folder, self.step, self.plan.steps, profile) as profiler:
            profiler.reached(self.step)
            while True:
                until_saves = (
                    n - self.step % n for n in (self.every.evaluate, self.every.checkpoint)
                )
                steps = min(self.plan.steps - self.step, *until_saves)
                for metrics in dispatcher.run(steps, self._signals):
                    self.step += 1
                    record = self._log(metrics, dispatcher.seconds_a_step)
                    profiler.reached(self.step)
                    writer.check()
                if dispatcher.stop:
                    quick = dispatcher.seconds_a_step < MAX_HURRIED_STEP_SECONDS
                    sample = self.inputs.sample(min(self.step, HURRIED_BATCHES * quick))
                    model = recompute_batch_stats(self.parallel, dispatcher.state, sample)
                    return self._write(dispatcher.state, model, record, writer), None
                if self.probe and not self._is_due(self.every.checkpoint):
                    # Saving the whole network would take longer than all the steps before it.
                    self._log_score(
                        recompute_batch_stats(self.parallel, dispatcher.state, ()), record
                    )
                    continue
                variables, scores = self._save(dispatcher.state, record, writer)
                if self.step == self.plan.steps or self._signal():
                    return variables, scores

    def _log(self, metrics: Record, seconds_a_step: float) -> Record:
        self._check_finite(metrics)
        rate = self.plan.recipe.batch_size / seconds_a_step
        record = self._record() | metrics | {"images_per_second": round(rate, 2)}
        if (
            self.metrics
            and self.step % self.every.log == 0
            and not self._is_due(self.every.evaluate)
        ):
            self.metrics.add(record)  # an evaluated step's waits for its scores
        self.progress.update(self.step, metrics["loss"], rate)
        return record

    def _record(self) -> Record:
        epoch = self.step * self.plan.recipe.batch_size / len(self.plan.dataset.train)
        return {"step": self.step, "epoch": round(epoch, 4), "time": round(time.time(), 3)}

    def _last_record(self) -> Record:
        logged = self.metrics.records[-1:] if self.metrics else []
        return next((dict(last) for last in logged if last["step"] == self.step), self._record())

    def _save(
        self, state: TrainState, record: Record, writer: CheckpointWriter
    ) -> tuple[Tree, ExampleScores | None]:
        """Measure batch statistics, evaluate if that is due, and save. A signal cuts it short."""
        sample = takewhile(lambda _: not self._signal(), self.inputs.sample(self.step))
        model, scores = recompute_batch_stats(self.parallel, state, sample), None
        try:
            if self._is_due(self.every.evaluate):
                with suppress(Interrupted):
                    scores = self._score(model, record)
        except Exception:
            if jax.process_count() == 1:  # in a pod, the other hosts may have ended
                self._write(state, model, record, writer)
            raise
        return self._write(state, model, record, writer), scores

    def _score(self, model: TrainState, record: Record) -> ExampleScores:
        """Evaluate, and add the outcome to `record`."""
        scores = self._evaluate(model)
        summary = scores.summary()
        record |= {f"held_out_{name}": value for name, value in summary.items()}
        self._check_finite(summary)
        self.progress.say(
            f"epoch {record['epoch']:.1f}, step {self.step}: "
            f"held-out accuracy {summary['top1']:.2%}, loss {summary['loss']:.3f}"
        )
        return scores

    def _log_score(self, model: TrainState, record: Record) -> None:
        self._score(model, record)
        if self.metrics:
            self.metrics.amend(record)

    def _write(
        self, state: TrainState, model: TrainState, record: Record, writer: CheckpointWriter
    ) -> Tree:
        """Save `state` to resume from, and `model`'s variables, which it returns, to load."""
        stored, variables = to_stored(fetch(state)), fetch(model.variables)
        if self.probe:
            variables = self.probe.network_with(variables)
        # A user's optimiser may hold an infinity on purpose, as the best loss so far.
        unchecked = {"opt_state": None} if self.plan.recipe.custom_optimiser else {}
        self._check_finite((stored | unchecked, variables, record))
        if self.metrics:
            if self._is_due(self.every.evaluate):
                self.metrics.amend(record)
            self.metrics.sync()  # first, so that no checkpoint is ahead of the metrics
        writer.save(self.step, variables, stored, record.get("held_out_top1"))
        return variables

    def _evaluate(self, model: TrainState) -> ExampleScores:
        with closing(self.inputs.held_out()) as batches:
            return evaluate(self.parallel, model, batches if self.probe else self._heeding(batches))

    def _heeding(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            if self._signal():
                raise Interrupted
            yield batch

    def _signal(self) -> int:
        """The signal that any host has had, or 0."""
        return int(hosts.largest(max(self._signals, default=0))[0])

    def _first_state(self) -> TrainState:
        """On the devices. A fine-tune's score is logged before it has learned anything."""
        plan, probe = self.plan, self.probe
        if self.start:
            self.progress.say(f"Resuming from step {self.step}.")
            shapes = probe.head_of(self.start.model) if probe else plan.shapes
            like = jax.eval_shape(plan.create_state, shapes)
            state, self.start = from_stored(self.start.state, like), None
        else:
            state = plan.create_state(probe.first_variables() if probe else first_variables(plan))
        state = self.parallel.replicate(state)
        if plan.pretrained and not self.step:
            self._log_score(state, self._record())
        if not probe:  # whose steps compile in a moment
            self.parallel.compile(state)
        return state

    def _is_due(self, interval: int) -> bool:
        return self.step % interval == 0 or self.step == self.plan.steps

    def _check_finite(self, values: Any) -> None:
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(values)):
            custom = self.plan.recipe.custom_optimiser
            raise UserError(
                f"Training diverged: the loss or the weights are NaN or infinite at step "
                f"{self.step}. Earlier checkpoints in {self.folder} are intact. Start a new run "
                f"with a lower {'rate' if custom else '--learning-rate, or with --clip'}."
            )
