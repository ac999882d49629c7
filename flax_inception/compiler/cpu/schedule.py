"""The order of a region's work, and how it is cut into tasks."""

import math
from itertools import accumulate

from ..graph import Tensor
from .kernels.winograd import Layout
from .memory import Phase, Stage
from .operations import Operation, Region
from .program import ceil_div, round_up
from .target import ROWS, Target

GROUP_PIXELS = 16 * 224 * 224  # of the input that one thread takes at a time
STAGE_PIXELS = 600  # a layer takes enough images to use each weight about so many times
BLOCK_BYTES = 256 * 1024  # of a task's input, to stay in the second-level cache
WINOGRAD_BYTES = 700 * 1024  # and of its transformed tiles and sums
MAX_BLOCK = 192
TASKS_A_THREAD = 2  # in a shared step, so that none waits long for the slowest
MIN_GROUP_WORK = 60  # multiply-adds for each byte of weights; with less, threads share the weights
BY_ROWS = ("pad", "max_after_relu")  # kernels whose tiles are rows
MIN_THREAD_WORK = 2**21  # multiply-adds that are worth waking a thread for


def split(region: Region, threads: int) -> tuple[int, int, int]:
    """The threads worth waking, the groups that one each takes alone, and a group's images."""
    images, work = region.outputs[0].shape[0], sum(map(_work, region.operations))
    threads = max(min(threads, images * work // MIN_THREAD_WORK), 1)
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


def task_size(op: Operation, target: Target, tiles: int, threads: int) -> tuple[int, int]:
    """The tiles and the vectors of a task. Threads split whichever is larger, weights or input."""
    if op.kernel.kind == "winograd":
        most = WINOGRAD_BYTES // sum(Layout(target, op.kernel, ROWS, op.depth).parts[:2]) * ROWS
    else:
        most = BLOCK_BYTES // (op.depth * op.kernel.input.size * op.window.size[0])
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
    inputs = op.depth if op.weights is not None else 8
    outputs = sum(result.tensor.shape[3] for result in op.results)
    return math.prod(op.size) * math.prod(op.window.size) * inputs * outputs
