"""A region's schedule, written as the table that the kernels read."""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from . import schedule
from .kernels import winograd
from .kernels.channels import MAX_SUMS, SUMMING
from .memory import Memory, Phase, Stage, image_bytes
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
from .region import Operation, Region, Result
from .target import ROWS, Target

PACKED_ROWS = 64  # in one task


def build_table(region: Region, slot: Callable[[Kernel], int], threads: int) -> np.ndarray:
    threads, groups, size = schedule.split(region, threads)
    table, packing, alone, group_scratch = Table(region, slot), list[Step](), list[Step](), 0
    if region.whole_batch:
        together = table.in_turn(threads)
    else:
        stages = zip_longest(*map(table.pack, region.operations))  # each one's first steps, ...
        for stage in stages:
            done = _tasks(packing)
            packing += [step._replace(after=done) for step in stage if step]
        alone, group_scratch = table.steps([[op] for op in region.operations], range(size), 1)
        odd_images = range(groups * size, region.images)
        together, end = table.steps(schedule.phases(region), odd_images, threads, packing)
        table.shared_bytes = max(table.shared_bytes, end)
    strides = [size * image_bytes(tensor) for tensor in (*region.inputs, *region.outputs)]
    header = Header(
        threads=threads,
        groups=groups,
        group_strides=table.append([0] * (CONSTANTS + 1 + len(region.weights)), strides),
        result_bytes=table.append([t.shape[0] * image_bytes(t) for t in region.outputs]),
        group_steps=table.append(*alone),
        shared_steps=table.append(*packing, *together),
        end=table.append(),
        shared_tasks=_tasks(packing + together),
        packing_tasks=_tasks(packing),
        workspace=round_up(table.workspace, 64),
        group_scratch=group_scratch,
        shared_scratch=table.shared_bytes,
    )
    return np.array([*header, *table.words], np.int64)


class Table:
    def __init__(self, region: Region, slot: Callable[[Kernel], int]) -> None:
        self.region, self.slot, self.words, self.workspace = region, slot, list[int](), 0
        self.shared_bytes = self._free = 0
        widths = (tensor.shape[3] for op in region.operations for tensor in op.operands)
        longest = max([*(op.depth for op in region.operations), *widths]) // 2 + 8
        patterns = sorted({op.padding for op in region.operations})
        self._padding = {word: place(TABLE, self.append([word] * longest)) for word in patterns}
        weighted = [op for op in region.operations if op.weights is not None]
        self._weights = {op: place(CONSTANTS + 1 + i) for i, op in enumerate(weighted)}
        # Those that packing in int16 works out.
        self._gains, self._scales = dict[Operation, int](), dict[Operation, int]()

    def append(self, *records: Sequence[int]) -> int:
        """The offset of the first."""
        offset = size_of(Header) + 8 * len(self.words)
        for record in records:
            self.words += record
        return offset

    def steps(
        self, phases: list[Phase], images: range, threads: int, packing: Sequence[Step] = ()
    ) -> tuple[list[Step], int]:
        """The steps for these images, and their scratch memory, which they share with `packing`."""
        if not images:
            return [], 0
        stages, steps, done = schedule.stages(phases, len(images), threads), [], _tasks(packing)
        memory = Memory(self.region, stages, images, self._free if packing else 0)
        for stage in stages:
            for image in range(0, len(images), stage.images):
                count = min(stage.images, len(images) - image)
                for phase in stage.phases:
                    new = [self.step(op, memory, image, count, threads) for op in phase]
                    steps += [step._replace(after=done) for step in new]
                    done += _tasks(new)
        return steps, memory.size

    def in_turn(self, threads: int) -> list[Step]:
        """Each operation on the whole batch. It packs its weights, or keeps its partial sums, in
        the memory that the last one used for that, and which is still in cache."""
        region, steps, done = self.region, [], 0
        stage = Stage(region.images, [[op] for op in region.operations])
        memory = Memory(region, [stage], range(region.images), 0)
        self.shared_bytes = memory.size
        for op in region.operations:
            self._free = memory.size
            packing = self.pack(op)
            for step in (
                *packing,
                *self._summing(op, self.step(op, memory, 0, region.images, threads)),
            ):
                steps.append(step._replace(after=done))
                done += step.tasks
        return steps

    def step(self, op: Operation, memory: Memory, image: int, images: int, threads: int) -> Step:
        tiles, target = images * schedule.tiles(op), self.region.target
        block, span, chunk = schedule.task_size(op, self.region, tiles, threads)
        rows, columns = (r + m - 1 for r, m in zip(op.window.size, op.kernel.tile, strict=True))
        self.workspace = max(self.workspace, _workspace(op, target, chunk, rows * columns))
        source, source_stride = memory.locate(op.x, image)
        outputs = [_output(result, memory, image) for result in op.results]
        outputs[0] = outputs[0]._replace(gain=self._gains.get(op, outputs[0].gain))
        _, height, width, _ = (op.over or op.results[0].tensor).shape
        return Step(
            kernel=self.slot(op.kernel),
            microkernel=self.slot(microkernel) if (microkernel := _microkernel(op.kernel)) else 0,
            tasks=ceil_div(tiles, block) * ceil_div(op.vectors, span),
            block=block,
            chunk=chunk,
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
            first_pixel=op.lattice.row * width + op.lattice.column,
            next_column=op.lattice.step,
            next_row=op.lattice.step * width,
            next_image=height * width,
            padding=self._padding[op.padding],
            weights=self._weights.get(op, 0),
            scales=self._scales.get(op, op.scales),
            vectors=op.vectors,
            panel=op.panel,
            outputs=place(TABLE, self.append(*outputs)),
            output_count=len(op.results),
            operands=place(TABLE, self.append(*(memory.locate(t, image) for t in op.operands))),
        )

    def pack(self, op: Operation) -> list[Step]:
        """From now on, the operation's weights are where these steps write them."""
        if op.is_packed:
            return []
        weights: Any = op.weights
        (_, rows, columns), size, steps = weights.shape, self.region.target.vector_bytes, []
        if (taps := op.transposed_taps) is not None:
            steps = [self._transpose(op, taps.ravel().tolist(), rows, columns)]
            rows, columns = columns * taps.size // math.prod(op.kernel.window), rows
        points = winograd.point_count(op.kernel)
        factors = winograd.factors(op.kernel)
        packed = points * ceil_div(rows * factors.size, 4) * round_up(op.vectors, op.panel) * size
        source, self._weights[op] = self._weights[op], self._allocate(packed)
        kernel = Kernel("pack", factors, op.kernel.window, op.kernel.tile)
        step = Step(
            block=PACKED_ROWS, span=op.vectors, tiles=rows, vectors=op.vectors, panel=op.panel
        )
        step = step._replace(input=source, input_stride=4 * columns, depth=columns)
        if factors == Type.INT16:
            self._gains[op] = self._allocate(op.vectors * size)
            self._scales[op] = self._allocate(4 * (points + rows))
            sizes = step._replace(block=PACKED_ROWS // 4, weights=self._scales[op])
            steps.append(self._with(sizes, kernel._replace(kind="point_scales")))
            self.workspace = max(self.workspace, points * (rows + 1) * size)
            output = self.append(Output(place=self._gains[op], gain=op.results[0].gain))
            kernel = kernel._replace(kind="pack_int16")
            step = step._replace(
                block=rows, span=2, scales=self._scales[op], outputs=place(TABLE, output)
            )
        return [*steps, self._with(step._replace(weights=self._weights[op]), kernel)]

    def _transpose(self, op: Operation, taps: list[int], rows: int, columns: int) -> Step:
        source, self._weights[op] = (
            self._weights[op],
            self._allocate(4 * len(taps) * rows * columns),
        )
        vectors = ceil_div(rows, self.region.target.lanes)
        step = Step(block=1, span=4, tiles=len(taps), vectors=vectors, height=rows, width=columns)
        step = step._replace(input=source, scales=place(TABLE, self.append(taps)))
        return self._with(
            step._replace(weights=self._weights[op]), Kernel("transpose", Type.FLOAT32)
        )

    def _summing(self, op: Operation, step: Step) -> list[Step]:
        """A kernel that sums over the batch needs memory for each part, and a step to add them."""
        kind, target, parts = op.kernel.kind, self.region.target, ceil_div(step.tiles, step.block)
        if kind in SUMMING:
            step = step._replace(
                weights=self._allocate(parts * MAX_SUMS * op.vectors * target.vector_bytes)
            )
            outputs = step.operands + 16 * (len(op.operands) - SUMMING[kind])
            last = step._replace(block=step.tiles, chunk=step.block, operands=outputs)
            return [step, self._with(last, Kernel(f"combine_{kind}", Type.FLOAT32))]
        if kind == "kernel_gradient":
            layout = schedule.gradient_layout(op, target, step.chunk)
            size = parts * ceil_div(op.vectors, op.panel) * layout.sums_of_a_panel
            step = step._replace(weights=self._allocate(size))
            last = step._replace(
                tiles=layout.rows, block=PACKED_ROWS, span=op.vectors, height=parts
            )
            return [step, self._with(last, op.kernel._replace(kind="unpack", input=Type.FLOAT32))]
        return [step]

    def _with(self, step: Step, kernel: Kernel) -> Step:
        tasks = ceil_div(step.tiles, step.block) * ceil_div(step.vectors, step.span)
        return step._replace(kernel=self.slot(kernel), tasks=tasks)

    def _allocate(self, size: int) -> int:
        start, self._free = self._free, self._free + round_up(size, 64)
        self.shared_bytes = max(self.shared_bytes, self._free)
        return place(SHARED, start)


def _microkernel(kernel: Kernel) -> Kernel | None:
    if kernel.kind == "kernel_gradient":
        return Kernel("multiply_over_tiles", kernel.types[1])
    multiplies = kernel.kind in ("direct", "winograd")
    return Kernel("multiply", winograd.factors(kernel)) if multiplies else None


def _tasks(steps: Sequence[Step]) -> int:
    return sum(step.tasks for step in steps)


def _output(result: Result, memory: Memory, image: int) -> Output:
    tensor, first, gain, bias, relu, residual = result
    stored = *memory.locate(tensor, image), Type.of(tensor.dtype)
    added = (*memory.locate(residual, image), Type.of(residual.dtype)) if residual else (0, 0, 0)
    return Output(first, tensor.shape[3], *stored, gain, bias, relu, *added)


def _workspace(op: Operation, target: Target, chunk: int, taps: int) -> int:
    kind = op.kernel.kind
    copies_pixels = kind in ("response_norm", "response_norm_gradient")
    pixels = ROWS * (op.vectors + 2) * target.vector_bytes if copies_pixels else 0
    if kind in (*schedule.BY_ROWS, *schedule.BY_CHANNEL):
        return pixels
    # Some kernels have a second table, for another input.
    addresses = 2 * ceil_div(chunk, ROWS) * (taps + math.prod(op.kernel.tile)) * TABLE_ROW
    if kind == "winograd":
        return addresses + sum(winograd.Layout(target, op.kernel, chunk, op.depth).parts)
    if kind == "kernel_gradient":
        return addresses + sum(schedule.gradient_layout(op, target, chunk).parts)
    return addresses + pixels + ROWS * target.panel * target.vector_bytes
