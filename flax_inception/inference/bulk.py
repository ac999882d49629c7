"""Any number of pictures through a compiled network, in order and in flat memory."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..compiler.platforms import full_batch
from ..data.batches import Batch, eval_batches
from ..data.images import UnreadableImage
from ..data.preprocessing import Preprocessing
from ..data.sources import Source
from ..errors import UserError
from ..runtime import check_not_forked
from .compile import Compiled

# Told after each batch how many pictures are done, of how many, and which could not be read.
# Unreadable calibration images are told first, with none done.
Watcher = Callable[[int, int, Sequence[str]], None]


class Outputs(NamedTuple):
    """The results for the readable pictures of one batch."""

    indices: np.ndarray
    labels: np.ndarray
    values: Any  # an array, or a dict of several layers' arrays
    unreadable: tuple[str, ...]


def refuse(done: int, total: int, unreadable: Sequence[str]) -> None:
    """For results that are told apart by position only, where a gap would shift the rest."""
    if unreadable:
        raise UnreadableImage(f"Cannot read {unreadable[0]}")


def warn(done: int, total: int, unreadable: Sequence[str]) -> None:
    for message in unreadable:
        warnings.warn(f"Left out {message}", stacklevel=2)


def finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise UserError("The model's outputs are not finite: its weights are damaged.")
    return values


def batch_size(image_size: int, crops: int) -> int:
    """Pictures a call: enough to fill every device, and to hide the call's own cost."""
    return max(full_batch() * (16 if image_size <= 64 else 1) // crops, 1)


def stream(
    run: Compiled,
    preprocessing: Preprocessing,
    source: Source,
    size: int,
    crops: int = 1,
    watch: Watcher | None = None,
) -> Iterator[Outputs]:
    """`run` on batches of `size` pictures. The values are [pictures, crops, ...].

    Threads decode ahead, and each batch is dispatched before the last one's results are fetched,
    so the device never waits. The last batch stays padded: a new shape would compile again.
    """
    check_not_forked()
    size = min(size, max(len(source), 1))

    def fetch(batch: Batch, result: Any) -> Outputs:
        if watch:
            watch(int(batch.indices[-1]) + 1, len(source), batch.unreadable)

        def readable(array: Any) -> np.ndarray:
            return finite(np.asarray(array).reshape(size, crops, *array.shape[1:])[batch.mask])

        values = jax.tree.map(readable, result)
        return Outputs(
            batch.indices[batch.mask], batch.labels[batch.mask], values, batch.unreadable
        )

    running = None
    for batch in eval_batches(source, preprocessing, size, views=crops):
        earlier, running = running, (batch, run.dispatch(preprocessing.normalise(batch.images)))
        if earlier:
            yield fetch(*earlier)
    if running:
        yield fetch(*running)
