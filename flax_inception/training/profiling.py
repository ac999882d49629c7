"""A JAX trace of a few train steps, for TensorBoard's profiler or Perfetto."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
from etils import epath

from ..weights.storage import write_whole, writing_to
from . import hosts
from .folder import EVENTS

WARM_UP_STEPS, TRACED_STEPS = 10, 5


class Profiler(ExitStack):
    """Traces a few of the first host's steps after `first`, in a run that ends at `last`."""

    def __init__(self, folder: epath.Path, first: int, last: int, enabled: bool) -> None:
        super().__init__()
        self._folder, self._enabled = folder, enabled and hosts.is_first()
        self._start = max(min(first + WARM_UP_STEPS, last - TRACED_STEPS), first)

    def reached(self, step: int) -> None:
        if step == self._start and self._enabled:
            self.enter_context(_tracing(self._folder))
        elif step == self._start + TRACED_STEPS:
            self.close()


@contextmanager
def _tracing(folder: epath.Path) -> Iterator[None]:
    """By way of a local folder, since the run's may be in a bucket."""
    with TemporaryDirectory() as scratch:
        with jax.profiler.trace(scratch):
            yield
        with writing_to(folder):
            for file in filter(Path.is_file, Path(scratch).rglob("*")):
                write_whole(folder / EVENTS / file.relative_to(scratch), file.read_bytes())
