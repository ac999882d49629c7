"""Batches for training and for evaluation, decoded in threads ahead of their use."""

import sys
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

import numpy as np

from ..errors import UserError
from ..runtime import cores
from .augmentation import Augmentation, draw
from .crops import crops
from .images import UnreadableImage
from .preprocessing import Preprocessing
from .sources import Source

# A thread's task is a piece of a batch with about this many pixels: eight photos, or all of a
# batch of small images. So all cores work on the next batch, and few batches wait in memory.
PIECE_PIXELS = 8 * 224 * 224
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
    return _prefetch(load, steps, batch_size, host, hosts, preprocessing.size**2)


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
    return _prefetch(load, steps, batch_size, host, hosts, views * preprocessing.size**2)


def _prefetch(
    load: Callable[[range], Batch],
    steps: range,
    batch_size: int,
    host: int,
    hosts: int,
    pixels: int,
) -> Generator[Batch, None, None]:
    """Load this host's positions at each step, in pieces, on all cores."""
    if batch_size < 1 or batch_size % hosts:
        raise UserError(f"The batch size must be a positive multiple of {hosts}, not {batch_size}.")
    share, size = batch_size // hosts, max(PIECE_PIXELS // pixels, 1)
    pieces = -(-share // size)

    def load_piece(number: int) -> Batch:
        step, piece = divmod(number, pieces)
        start = step * batch_size + host * share
        return load(range(start, start + share)[piece * size : (piece + 1) * size])

    numbers, pool = (
        iter(range(steps.start * pieces, steps.stop * pieces)),
        ThreadPoolExecutor(cores()),
    )
    try:
        ahead = deque(pool.submit(load_piece, n) for n in islice(numbers, 2 * max(pieces, cores())))
        for _ in steps:
            loaded = [ahead.popleft().result() for _ in range(pieces)]
            ahead.extend(pool.submit(load_piece, n) for n in islice(numbers, pieces))
            yield _join(loaded)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _join(pieces: Sequence[Batch]) -> Batch:
    *arrays, unreadable = zip(*pieces, strict=True)
    images, labels, mask, indices = map(np.concatenate, arrays)
    return Batch(images, labels, mask, indices, sum(unreadable, ()))
