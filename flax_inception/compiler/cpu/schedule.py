"""The order of a region's work, and how it is cut into tasks."""

import math
from itertools import accumulate

from ..graph import Tensor
from .kernels import channels, kernel_gradient
from .kernels.winograd import Layout
from .memory import Phase, Stage
from .program import ceil_div, round_up
from .region import Operation, Region
from .target import ROWS, Target

GROUP_PIXELS = 16 * 224 * 224  # of the input that one thread takes at a time
STAGE_PIXELS = 600  # a layer takes enough images to use each weight about so many times
BLOCK_BYTES = 256 * 1024  # of a task's input, to stay in the second-level cache
WINOGRAD_BYTES = 700 * 1024  # and of its transformed tiles and sums
MAX_BLOCK = 192
TASKS_A_THREAD = 2  # in a shared step, so that none waits long for the slowest
MIN_GROUP_WORK = 60  # multiply-adds for each byte of weights; with less, threads share the weights
# The kernels whose tiles are rows.
BY_ROWS = ("pad", "max_after_relu", "argmax", "argmax_after_relu", "max_gradient")
BY_CHANNEL = (*channels.KERNELS, "response_norm_gradient")
CHANNEL_TASKS, MIN_CHANNEL_BYTES = 32, 2**15  # a pass's tasks, and the least that one should read
GRADIENT_BYTES = 600 * 1024  # of a chunk of a kernel gradient's factors
# In such a chunk: enough to pay for adding to the sums, and few enough for the first-level cache.
MIN_WORDS, MAX_WORDS = 48, 120
MIN_THREAD_WORK = 2**21  # multiply-adds that are worth waking a thread for


def split(region: Region, threads: int) -> tuple[int, int, int]:
    """The threads worth waking, the groups that one each takes alone, and a group's images."""
    images, work = region.images, sum(map(_work, region.operations))
    threads = max(min(threads, images * work // MIN_THREAD_WORK), 1)
    if region.whole_batch:
        return threads, 0, 0
    largest = max(GROUP_PIXELS // max(math.prod(t.shape[1:3]) for t in region.inputs), 1)
    size = images // (threads * ceil_div(images, threads * largest))
    weight_bytes = sum(weights.size * weights.dtype.itemsize for weights in region.weights)
    if not size or (threads > 1 and size * work < MIN_GROUP_WORK * weight_bytes):
        return threads, 0, 0
    return threads, images // size // threads * threads, size


def phases(region: Region) -> list[Phase]:
    """Each operation as early as it can be, so that a block's branches run side by side."""
    ready: dict[Tensor, int] = {}
    found: dict[int, Phase] = {}
    for op in region.operations:
        number = max(ready.get(tensor, 0) for tensor in op.inputs)
        found.setdefault(number, []).append(op)
        for result in op.results:
            tensor: Tensor | None = result.tensor
            while tensor:
                ready[tensor] = max(ready.get(tensor, 0), number + 1)
                tensor = region.slices.get(tensor, (None,))[0]
    return [sorted(found[number], key=_work, reverse=True) for number in sorted(found)]


def stages(phases: list[Phase], images: int, threads: int) -> list[Stage]:
    """Early layers take one image, whose activations stay in cache; late ones take several, for
    the sake of their weights."""

    def wanted(phase: Phase) -> int:
        pixels = max(math.prod(op.size) for op in phase)
        return min(2 ** (ceil_div(STAGE_PIXELS * threads, pixels) - 1).bit_length(), images)

    runs: dict[int, list[Phase]] = {}
    for size, phase in zip(accumulate(map(wanted, phases), max), phases, strict=True):
        runs.setdefault(size, []).append(phase)
    return [Stage(ceil_div(images, ceil_div(images, size)), run) for size, run in runs.items()]


def tiles(op: Operation) -> int:
    """Of one image."""
    if op.kernel.kind in BY_ROWS:
        return op.size[0]
    return math.prod(map(ceil_div, op.size, op.kernel.tile))


def task_size(op: Operation, region: Region, tiles: int, threads: int) -> tuple[int, int, int]:
    """The tiles and the vectors of a task, and the tiles of its chunks."""
    target = region.target
    if op.kernel.kind == "kernel_gradient":
        return _gradient_task_size(op, target, tiles, threads)
    if op.kernel.kind in BY_CHANNEL:
        least = ceil_div(MIN_CHANNEL_BYTES, op.depth * op.kernel.input.size)
        block = max(ceil_div(tiles, max(CHANNEL_TASKS, threads * TASKS_A_THREAD)), least)
        return round_up(block, channels.RUN), op.vectors, 0
    chunk, span = _window_task_size(op, target, tiles, threads)
    if region.whole_batch and op.weights is not None:  # each chunk fetches the next one's pixels
        block = ceil_div(tiles, min(ceil_div(tiles, chunk), threads))
        return block, span, round_up(ceil_div(block, ceil_div(block, chunk)), ROWS)
    return chunk, span, chunk


def gradient_layout(op: Operation, target: Target, chunk: int) -> kernel_gradient.Layout:
    return kernel_gradient.Layout(target, op.kernel, chunk, op.depth, math.prod(op.window.size))


def _gradient_task_size(
    op: Operation, target: Target, tiles: int, threads: int
) -> tuple[int, int, int]:
    """Threads that split the tiles each need their own sums, and threads that split the vectors
    each transform the whole input."""
    layout, panels = gradient_layout(op, target, 1), ceil_div(op.vectors, op.panel)

    def cycles(spans: int) -> float:
        """Of the last thread to finish, for each row at each point."""
        parts, span = max(threads // spans, 1), min(ceil_div(panels, spans) * op.panel, op.vectors)
        a_tile = span / (2 * layout.tiles_a_word) + 4 / target.lanes
        return ceil_div(tiles, parts) * a_tile + 8 * (span + parts * op.vectors / threads)

    spans = min(range(1, min(panels, threads) + 1), key=cycles)
    block = ceil_div(tiles, max(threads // spans, 1))
    a_word = layout.points * (4 * layout.rows + layout.row)
    most = min(max(GRADIENT_BYTES // a_word, MIN_WORDS), MAX_WORDS) * layout.tiles_a_word
    chunk = round_up(ceil_div(block, ceil_div(block, most)), ROWS)
    return block, ceil_div(panels, spans) * op.panel, chunk


def _window_task_size(op: Operation, target: Target, tiles: int, threads: int) -> tuple[int, int]:
    """Threads split whichever is larger, weights or input."""
    if op.kernel.kind == "winograd":
        most = WINOGRAD_BYTES // sum(Layout(target, op.kernel, ROWS, op.depth).parts[:2]) * ROWS
    else:
        most = BLOCK_BYTES // (op.depth * op.kernel.input.size * max(op.window.size[0], 1))
    blocks = ceil_div(tiles, min(max(most, 2 * ROWS), MAX_BLOCK))
    panels, spans = ceil_div(op.vectors, op.panel), 1
    tasks = 1 if threads == 1 else threads * TASKS_A_THREAD
    if op.weights is not None and op.vectors * target.lanes > tiles:
        spans = min(ceil_div(threads if op.kernel.kind == "winograd" else tasks, blocks), panels)
    else:
        blocks = max(blocks, tasks)
    if spans == 1:
        blocks = round_up(blocks, threads)
    block = round_up(ceil_div(tiles, blocks), 1 if op.kernel.kind in BY_ROWS else ROWS)
    return block, ceil_div(panels, spans) * op.panel


def _work(op: Operation) -> int:
    """About its multiply-adds for one image."""
    inputs = op.depth if op.weights is not None or op.kernel.kind == "kernel_gradient" else 8
    outputs = sum(result.tensor.shape[3] for result in op.results)
    return math.prod(op.size) * math.prod(op.window.size) * inputs * outputs
