"""A run's progress on standard error: a bar in a terminal, and a line now and then in a log."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich import progress
from rich.console import Console

SECONDS_BETWEEN_LINES = 10


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Ctrl-C also ends a `tee` that reads this. Rich would exit, before the run has saved."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


class Progress:
    def __init__(self, steps: int, quiet: bool) -> None:
        self._quiet, self._console = quiet, _Console(stderr=True, markup=False, emoji=False)
        self._bar = progress.Progress(
            progress.BarColumn(16),
            progress.TextColumn("{task.description}"),
            console=self._console,
            transient=True,
        )
        self._steps = steps
        self._task = self._bar.add_task("compiling", total=None)
        self._first: tuple[int, float] | None = None
        self._next_line = 0.0

    @contextmanager
    def shown(self) -> Iterator[None]:
        with self._bar if self._console.is_terminal and not self._quiet else nullcontext():
            yield

    def say(self, message: str) -> None:
        if not self._quiet:
            self.warn(message)

    def warn(self, message: str) -> None:
        self._console.print(message, highlight=False, soft_wrap=True)

    def count(self, what: str, done: int, total: int) -> None:
        """Show work that comes before the steps."""
        status = f"{what}: {done:,}/{total:,}"
        self._bar.update(self._task, description=status, completed=done, total=total)
        self._log(status, last=done == total)

    def update(self, step: int, loss: float, images_per_second: float) -> None:
        now = time.monotonic()
        if self._first is None:  # The first call's time is mostly compilation.
            self._first = step, now
            return
        first_step, first_time = self._first
        left = (now - first_time) / (step - first_step) * (self._steps - step)
        status = (
            f"step {step}/{self._steps}  loss {loss:.3f}  {images_per_second:,.0f} images/s  "
            f"{timedelta(seconds=round(left))} left"
        )
        self._bar.update(self._task, description=status, completed=step, total=self._steps)
        self._log(status, last=step == self._steps)

    def _log(self, status: str, last: bool) -> None:
        if not self._console.is_terminal and (last or time.monotonic() >= self._next_line):
            self.say(status)
            self._next_line = time.monotonic() + SECONDS_BETWEEN_LINES
