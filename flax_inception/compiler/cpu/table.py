"""A region's schedule, written as the table that the kernels read."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import schedule
from .kernels.winograd import Layout, point_count
from .memory import Memory, Phase, image_bytes
from .operations import Operation, Region, Result
from .program import (
    CONSTANTS,
    SHARED,
    TABLE,
    TABLE_ROW,
    Header,
    Kernel,
    Output,
    Step,
    Type,
    ceil_div,
    place,
    round_up,
    size_of,
)
from .target import ROWS, Target

PACKED_ROWS = 64  # in one task


def build_table(region: Region, slot: Callable[[Kernel], int], threads: int) -> np.ndarray:
    threads, groups, size = schedule.split(region, threads)
    grouped, table = groups * size, Table(region, slot)
    packing = [table.pack(op) for op in region.operations if not op.is_packed]
    alone, group_scratch = table.steps([[op] for op in region.operations], range(size), 1)
    odd_images = range(grouped, region.outputs[0].shape[0])
    together, shared_scratch = table.steps(schedule.phases(region), odd_images, threads, packing)
    strides = [size * image_bytes(tensor) for tensor in (*region.inputs, *region.outputs)]
    header = Header(
        threads=threads,
        groups=groups,
        group_strides=table.append([0] * (CONSTANTS + 1 + len(region.weights)), strides),
        group_steps=table.append(*alone),
        shared_steps=table.append(*packing, *together),
        end=table.append(),
        shared_tasks=_tasks(packing + together),
        packing_tasks=_tasks(packing),
        workspace=round_up(table.workspace, 64),
        group_scratch=group_scratch,
        shared_scratch=max(shared_scratch, table.packed_bytes),
    )
    return np.array([*header, *table.words], np.int64)


class Table:
    def __init__(self, region: Region, slot: Callable[[Kernel], int]) -> None:
        self.region, self.slot, self.words, self.workspace = region, slot, list[int](), 0
        self.packed_bytes = 0  # the shared scratch starts with the weights that each call packs
        longest = max(op.depth for op in region.operations) // 2 + 8
        patterns = sorted({op.padding for op in region.operations})
        self._padding = {word: place(TABLE, self.append([word] * longest)) for word in patterns}
        weighted = [op for op in region.operations if op.weights is not None]
        self._weights = {op: place(CONSTANTS + 1 + i) for i, op in enumerate(weighted)}

    def append(self, *records: Sequence[int]) -> int:
        """The offset of the first."""
        offset = size_of(Header) + 8 * len(self.words)
        for record in records:
            self.words += record
        return offset

    def pack(self, op: Operation) -> Step:
        """From now on, the operation's weights are where this step writes them."""
        weights: Any = op.weights
        _, rows, columns = weights.shape
        source, self._weights[op] = self._weights[op], place(SHARED, self.packed_bytes)
        row_bytes = round_up(op.vectors, op.panel) * self.region.target.vector_bytes
        self.packed_bytes += point_count(op.kernel) * rows * row_bytes
        return Step(*[0] * len(Step._fields))._replace(
            kernel=self.slot(Kernel("pack", Type.FLOAT32, op.kernel.window, op.kernel.tile)),
            tasks=ceil_div(rows, PACKED_ROWS),
            block=PACKED_ROWS,
            tiles=rows,
            span=op.vectors,
            vectors=op.vectors,
            panel=op.panel,
            input=source,
            input_stride=4 * columns,
            depth=columns,
            weights=self._weights[op],
        )

    def steps(
        self, phases: list[Phase], images: range, threads: int, packing: Sequence[Step] = ()
    ) -> tuple[list[Step], int]:
        """The steps for these images, and their scratch memory, which they share with `packing`."""
        if not images:
            return [], 0
        stages, steps, done = schedule.stages(phases, len(images), threads), [], _tasks(packing)
        memory = Memory(self.region, stages, images, self.packed_bytes if packing else 0)
        for stage in stages:
            for image in range(0, len(images), stage.images):
                count = min(stage.images, len(images) - image)
                for phase in stage.phases:
                    new = [self.step(op, memory, image, count, threads, done) for op in phase]
                    steps += new
                    done += _tasks(new)
        return steps, memory.size

    def step(
        self, op: Operation, memory: Memory, image: int, images: int, threads: int, after: int
    ) -> Step:
        tiles, target = images * schedule.tiles(op), self.region.target
        block, span = schedule.task_size(op, target, tiles, threads)
        rows, columns = (r + m - 1 for r, m in zip(op.window.size, op.kernel.tile, strict=True))
        self.workspace = max(self.workspace, _workspace(op, target, block, rows * columns))
        source, source_stride = memory.locate(op.x, image)
        outputs = self.append(*(_output(result, memory, image) for result in op.results))
        return Step(
            kernel=self.slot(op.kernel),
            tasks=ceil_div(tiles, block) * ceil_div(op.vectors, span),
            after=after,
            block=block,
            span=span,
            tiles=tiles,
            input=source,
            input_stride=source_stride,
            height=op.x.shape[1],
            width=op.x.shape[2],
            depth=op.depth,
            window_height=rows,
            window_width=columns,
            stride=op.window.stride,
            top=op.window.padding[0][0],
            left=op.window.padding[1][0],
            output_height=op.size[0],
            output_width=op.size[1],
            padding=self._padding[op.padding],
            weights=self._weights.get(op, 0),
            scales=op.scales,
            vectors=op.vectors,
            panel=op.panel,
            outputs=place(TABLE, outputs),
            output_count=len(op.results),
        )


def _tasks(steps: Sequence[Step]) -> int:
    return sum(step.tasks for step in steps)


def _output(result: Result, memory: Memory, image: int) -> Output:
    tensor, first, gain, bias, relu, residual = result
    stored = *memory.locate(tensor, image), Type.of(tensor.dtype)
    added = (*memory.locate(residual, image), Type.of(residual.dtype)) if residual else (0, 0, 0)
    return Output(first, tensor.shape[3], *stored, gain, bias, relu, *added)


def _workspace(op: Operation, target: Target, block: int, taps: int) -> int:
    if op.kernel.kind in schedule.BY_ROWS:
        return 0
    addresses = ceil_div(block, ROWS) * (taps + math.prod(op.kernel.tile)) * TABLE_ROW
    if op.kernel.kind == "winograd":
        return addresses + sum(Layout(target, op.kernel, block, op.depth).parts)
    copies = op.vectors + 2 if op.kernel.kind == "response_norm" else 0
    return addresses + ROWS * (target.panel + copies) * target.vector_bytes
