"""Batches for training and for evaluation, decoded ahead of their use on all of a host's cores."""

import math
import os
import sys
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ..errors import UserError
from ..runtime import cores
from .augmentation import Augmentation, draw
from .crops import crops
from .images import UnreadableImage
from .preprocessing import Preprocessing
from .sources import Source
from .workers import THREADS, Load, Workers, can_start

# A thread's task is a piece of a batch with about this many pixels: eight photos, or all of a
# batch of small images. So all cores work on the next batch, and few batches wait in memory.
PIECE_PIXELS = 8 * 224 * 224
WORKER_PIECE_PIXELS = 32 * 224 * 224  # larger, since this process pays for each with the GIL
IMAGES_BEFORE_WORKERS = 10_000  # workers take seconds to start, which a short stream never repays
MAX_WORKERS = 32
SUBSTITUTE_TRIES = 100


class Batch(NamedTuple):
    images: np.ndarray  # uint8 [n, H, W, C]
    labels: np.ndarray  # int32 [n]
    mask: np.ndarray  # [n]: False for padding, and for an unreadable image
    indices: np.ndarray  # [n]: each example's place in its source
    unreadable: tuple[str, ...] = ()  # "name: cause" for each bad image that was met


def train_batches(
    source: Source,
    preprocessing: Preprocessing,
    augmentation: Augmentation,
    batch_size: int,
    seed: int,
    first_step: int = 0,
    host: int = 0,
    hosts: int = 1,
) -> Generator[Batch, None, None]:
    """This host's share of each global batch, without end.

    A run is one long row of examples, shuffled anew each epoch. An example's position in that row
    and the seed decide all about it. Another example stands in for an unreadable one, because a
    blank would disturb the batch statistics.
    """
    import grain

    if not len(source):
        raise UserError("There are no images to train on.")
    # Grain adds the epoch to its seed, so neighbouring seeds would share their epochs' orders.
    order_seed, draw_seed = np.random.SeedSequence(seed % 2**64).generate_state(2).tolist()
    order = grain.MapDataset.range(len(source)).shuffle(order_seed).repeat()

    def load(positions: range) -> Batch:
        indices = np.array([order[position] for position in positions])
        draws = draw(draw_seed, positions.start, len(positions))
        unreadable: list[str] = []

        def example(row: int) -> tuple[np.ndarray, int]:
            for attempt in range(SUBSTITUTE_TRIES):
                index = int(indices[row])
                try:
                    picture, label = source[index]
                    return augmentation.crop(picture, preprocessing, draws[row]), label
                except UnreadableImage as error:
                    unreadable.append(f"{source.name(index)}: {error}")
                    chance = np.random.default_rng([order_seed, positions[row], attempt])
                    indices[row] = chance.integers(len(source))
            raise UserError(f"Hardly any of the images can be read. One is {unreadable[-1]}.")

        images, labels = source.ready(indices, preprocessing, augmentation) or map(
            np.array, zip(*map(example, range(len(indices))), strict=True)
        )
        images, mask = augmentation.finish(images, draws), np.ones(len(indices), bool)
        return Batch(images, labels.astype(np.int32), mask, indices, tuple(unreadable))

    steps = range(first_step, sys.maxsize // batch_size)
    return _prefetch(load, source, steps, batch_size, host, hosts, (1, *preprocessing.shape))


def eval_batches(
    source: Source,
    preprocessing: Preprocessing,
    batch_size: int,
    host: int = 0,
    hosts: int = 1,
    views: int = 1,
) -> Generator[Batch, None, None]:
    """This host's share of every example, in order. All hosts get as many batches, padded alike.

    With 10 or 144 `views`, each example has that many rows of `images`, one after another.
    """

    def load(positions: range) -> Batch:
        count = len(positions)
        images = np.zeros((count, views, *preprocessing.shape), np.uint8)
        labels, mask, unreadable = np.zeros(count, np.int32), np.zeros(count, bool), []
        for row, index in enumerate(range(positions.start, min(positions.stop, len(source)))):
            try:
                picture, labels[row] = source[index]
                images[row], mask[row] = crops(picture, preprocessing, views), True
            except UnreadableImage as error:
                unreadable.append(f"{source.name(index)}: {error}")
        indices = np.minimum(positions, len(source) - 1)
        return Batch(
            images.reshape(-1, *preprocessing.shape), labels, mask, indices, tuple(unreadable)
        )

    steps = range(-(-len(source) // batch_size))
    return _prefetch(load, source, steps, batch_size, host, hosts, (views, *preprocessing.shape))


def _prefetch(
    load: Callable[[range], Batch],
    source: Source,
    steps: range,
    batch_size: int,
    host: int,
    hosts: int,
    example: tuple[int, ...],
) -> Generator[Batch, None, None]:
    """Load this host's positions at each step, in pieces. An `example` is [views, H, W, C]."""
    if batch_size < 1 or batch_size % hosts:
        raise UserError(f"The batch size must be a positive multiple of {hosts}, not {batch_size}.")
    views, *image = example
    share = batch_size // hosts

    def stream(steps: range, processes: int) -> Generator[Batch, None, None]:
        pixels = WORKER_PIECE_PIXELS if processes else PIECE_PIXELS
        size = min(max(pixels // math.prod(example[:3]), 1), share)
        pieces, rows = -(-share // size), size * views
        numbers = range(steps.start * pieces, steps.stop * pieces)

        def load_piece(number: int) -> tuple[np.ndarray, Any]:
            step, piece = divmod(number, pieces)
            start = step * batch_size + host * share
            images, *rest = load(range(start, start + share)[piece * size : (piece + 1) * size])
            return np.asarray(images), rest

        def submit(step: int) -> tuple[np.ndarray, list[Future[Any]]]:
            images = np.empty((share * views, *image), np.uint8)
            parts = (images[piece * rows : (piece + 1) * rows] for piece in range(pieces))
            return images, [pool.submit(n, part) for n, part in enumerate(parts, step * pieces)]

        if processes := min(processes, len(numbers)):
            pool: _Threads | Workers = Workers(load_piece, numbers, (rows, *image), processes)
        else:
            pool = _Threads(load_piece)
        with closing(pool):
            submitted = map(submit, steps)
            ahead = deque(islice(submitted, max(-(-2 * (processes or cores()) // pieces), 2)))
            while ahead:
                images, futures = ahead.popleft()
                *arrays, unreadable = zip(*(future.result() for future in futures), strict=True)
                ahead.extend(islice(submitted, 1))
                labels, mask, indices = map(np.concatenate, arrays)
                yield Batch(images, labels, mask, indices, sum(unreadable, ()))

    processes, images_first = _workers()
    first = -(-images_first // share)
    if processes and len(steps) > 2 * first and can_start() and not source.in_memory:
        yield from stream(steps[:first], 0)
        yield from stream(steps[first:], processes)
    else:
        yield from stream(steps, 0)


def _workers() -> tuple[int, int]:
    """How many worker processes to start, and how many images to decode in threads before that."""
    if not (stated := os.environ.get("FLAX_INCEPTION_WORKERS")):
        pay = cores() >= 2 * THREADS
        return min(cores() // THREADS, MAX_WORKERS) if pay else 0, IMAGES_BEFORE_WORKERS
    if not stated.isdecimal():
        raise UserError(f"FLAX_INCEPTION_WORKERS must be a number of processes, not {stated!r}.")
    return int(stated), 0


class _Threads:
    """As `Workers`, within this process."""

    def __init__(self, load: Load) -> None:
        self._load, self._pool = load, ThreadPoolExecutor(cores())

    def submit(self, number: int, out: np.ndarray) -> Future[Any]:
        return self._pool.submit(self._fill, number, out)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _fill(self, number: int, out: np.ndarray) -> Any:
        out[:], rest = self._load(number)
        return rest
