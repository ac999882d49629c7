"""Running a program on several threads, none of which ever waits for one that has not started.

Each draws its work from a counter, so the caller alone would do it all. A helper that starts after
the call has ended finds the counters spent. It touches only the job, which the last to leave frees.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from .builder import I32, I64, VOID, Value, Variable, address_of, call, function, loop, repeat, when
from .kernels.task import read_record
from .program import SCRATCH, SHARED, TABLE, Header, Step, round_up, size_of
from .target import Target
from .vectors import pause

SLOTS = 4096  # for the kernels' addresses
SPINS = 2000  # before a waiting thread offers its core to another


class Job(NamedTuple):
    """Offsets into a job. The busy counters each have a line of the cache."""

    next_task: int = 0
    finished: int = 64  # shared tasks
    next_group: int = 128
    finished_groups: int = 136
    next_worker: int = 144
    references: int = 152
    groups: int = 192  # copies, since a late helper may not read the table
    tasks: int = 200
    buffer_count: int = 208
    buffers: int = 256


JOB = Job()


def worker_bytes(header: Header, buffers: Any) -> Any:
    return round_up(8 * buffers, 64) + header.workspace + header.group_scratch


def memory_bytes(header: Header, buffers: Any) -> Any:
    """The shared scratch comes first, and then each thread's own."""
    return header.shared_scratch + header.threads * worker_bytes(header, buffers)


def define_work(module: ir.Module, target: Target) -> None:
    kernels = ir.GlobalVariable(module, ir.ArrayType(I64, SLOTS), "kernels")
    kernels.initializer = ir.Constant(kernels.value_type, None)

    def run(step: Value, task: Value, buffers: Value, workspace: Value) -> None:
        slots = read_record(Step, step)[:2]
        kernel, microkernel = ((address_of("kernels") + 8 * slot).load() for slot in slots)
        kernel.call(step, task, buffers, workspace, microkernel)

    with function(module, "work", 1) as (job,):
        worker = (job + JOB.next_worker).atomic("add", 1)
        shared, count = job + JOB.buffers, (job + JOB.buffer_count).load()
        table = (shared + 8 * TABLE).load()

        def own_memory() -> tuple[Header, Value, Value]:
            header = read_record(Header, table)
            start = (shared + 8 * SHARED).load() + header.shared_scratch
            start += worker * worker_bytes(header, count)
            return header, start, start + round_up(8 * count, 64) + header.group_scratch

        offset, first = Variable(0), Variable(0)  # of the current step, and its first task

        def step_of(task: Value, steps: Value) -> Value:
            with repeat(lambda: task >= first.get() + _tasks(steps + offset.get())):
                first.set(first.get() + _tasks(steps + offset.get()))
                offset.set(offset.get() + size_of(Step))
            return steps + offset.get()

        for task in _draw(job + JOB.next_task, (job + JOB.tasks).load()):
            header, _, workspace = own_memory()
            step = step_of(task, table + header.shared_steps)
            wait(target, job + JOB.finished, read_record(Step, step).after)
            run(step, task - first.get(), shared, workspace)
            (job + JOB.finished).atomic("add", 1)

        for group in _draw(job + JOB.next_group, (job + JOB.groups).load()):
            header, buffers, workspace = own_memory()
            wait(target, job + JOB.finished, header.packing_tasks)
            for i in loop(count):
                stride = (table + header.group_strides + 8 * i).load()
                (buffers + 8 * i).store((shared + 8 * i).load() + group * stride)
            (buffers + 8 * SCRATCH).store(workspace - header.group_scratch)
            start, end = table + header.group_steps, table + header.shared_steps
            for step in loop(end, start, size_of(Step)):
                for task in loop(_tasks(step)):
                    run(step, task, buffers, workspace)
            (job + JOB.finished_groups).atomic("add", 1)

    with function(module, "help", 1) as (job,):
        call("work", VOID, job)
        release(job)


def release(job: Value) -> None:
    with when((job + JOB.references).atomic("add", -1).equals(1)):
        call("free", VOID, job.pointer)


def wait(target: Target, counter: Value, wanted: Value) -> None:
    spins = Variable(0)
    with repeat(lambda: counter.load_atomic() < wanted):
        pause(target)
        spins.set(spins.get() + 1)
        with when(spins.get() > SPINS):
            call("sched_yield", I32)


def _tasks(step: Value) -> Value:
    return read_record(Step, step).tasks


def _draw(counter: Value, limit: Value) -> Iterator[Value]:
    drawn = Variable(counter.atomic("add", 1))
    with repeat(lambda: drawn.get() < limit):
        yield drawn.get()
        drawn.set(counter.atomic("add", 1))
