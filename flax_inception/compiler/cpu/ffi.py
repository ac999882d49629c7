"""The handler that XLA calls, through version 0.3 of its foreign function interface.

The offsets are those of `xla/ffi/api/c_api.h`, which jaxlib ships and a test reads.
"""

from llvmlite import ir

from .builder import (
    I8,
    I32,
    I64,
    VOID,
    Value,
    Variable,
    address_of,
    call,
    constant,
    function,
    leave,
    loop,
    stack,
    when,
    where,
)
from .kernels.task import read_record
from .program import SCRATCH, SHARED, TABLE, Header, Step, round_up, size_of
from .target import Target
from .threads import JOB, define_work, memory_bytes, release, wait
from .vectors import fill

VERSION = (0, 3)
OFFSETS = {
    "CallFrame.extension_start": 8,
    "CallFrame.api": 16,
    "CallFrame.ctx": 24,
    "CallFrame.args.size": 56,
    "CallFrame.args.args": 72,
    "CallFrame.rets.size": 96,
    "CallFrame.rets.rets": 112,
    "Buffer.data": 24,
    "Metadata_Extension.extension_base.type": 8,
    "Metadata_Extension.metadata": 24,
    "Metadata.api_version.major_version": 24,
    "Metadata.api_version.minor_version": 28,
    "Api.XLA_FFI_Error_Create": 48,
    "Api.XLA_FFI_Error_Destroy": 64,
    "Api.XLA_FFI_ThreadPool_Schedule": 136,
}
METADATA, RESOURCE_EXHAUSTED, FAILED_PRECONDITION = 1, 8, 9
SPARES = 4  # blocks of scratch memory that wait for the next call, which would fault in new ones
OVERSIZE_CALLS = 32
HUGE_PAGE, MADV_HUGEPAGE = 2**21, 14


def define_handler(module: ir.Module, target: Target) -> None:
    """The first operand is the program's table."""
    define_work(module, target)
    spares = ir.GlobalVariable(module, ir.ArrayType(I64, SPARES), "spares")
    spares.initializer = ir.Constant(spares.value_type, None)

    with function(module, "handler", 1, I64) as (frame,):
        _answer_query(frame)
        api, context = _field(frame, "CallFrame.api").load(), _field(frame, "CallFrame.ctx").load()
        table = _data(frame, "args", constant(0))
        header = read_record(Header, table)
        for step in loop(table + header.end, table + header.group_steps, size_of(Step)):
            with when((address_of("kernels") + 8 * step.load()).load().equals(0)):
                _fail(
                    module,
                    api,
                    FAILED_PRECONDITION,
                    "This program was accelerated in another process.",
                )

        operands, results = (
            _field(frame, f"CallFrame.{name}.size").load() for name in ("args", "rets")
        )
        count = TABLE + operands + results
        job = _allocate(JOB.buffers + 8 * count, 64)
        block = _take_block(target, memory_bytes(header, count))
        with when(job.equals(0) | block.equals(0)):
            call("free", VOID, job.pointer), call("free", VOID, block.pointer)
            _fail(module, api, RESOURCE_EXHAUSTED, "Out of memory for a network's activations.")

        fill(job, constant(0), constant(JOB.buffers))
        for offset, value in (
            (JOB.groups, header.groups),
            (JOB.tasks, header.shared_tasks),
            (JOB.buffer_count, count),
            (JOB.references, header.threads),
        ):
            (job + offset).store(value)
        for buffer in SCRATCH, SHARED:
            (job + JOB.buffers + 8 * buffer).store(block + 64)
        for name, first, length in (
            ("args", constant(TABLE), operands),
            ("rets", TABLE + operands, results),
        ):
            for i in loop(length):
                (job + JOB.buffers + 8 * (first + i)).store(_data(frame, name, i))

        for i in loop(results):
            size = (table + header.result_bytes + 8 * i).load()
            with when(size >= HUGE_PAGE // 8):
                _ask_for_huge_pages(target, _data(frame, "rets", i), size)

        for _ in loop(header.threads - 1):
            error = _ask(api, "ThreadPool_Schedule", I64, context, address_of("help"), job)
            with when(error.differs(0)):  # there is no pool, so this thread does more
                _ask(api, "Error_Destroy", VOID, error)
                release(job)
        call("work", VOID, job)
        wait(target, job + JOB.finished_groups, header.groups)
        wait(target, job + JOB.finished, header.shared_tasks)
        release(job)
        _return_block(block)


def _field(struct: Value, name: str) -> Value:
    return struct + OFFSETS[name]


def _data(frame: Value, kind: str, number: Value) -> Value:
    buffer = (_field(frame, f"CallFrame.{kind}.{kind}").load() + 8 * number).load()
    return _field(buffer, "Buffer.data").load()


def _answer_query(frame: Value) -> None:
    """When a handler is registered, XLA calls it to ask for its version."""
    extension = _field(frame, "CallFrame.extension_start").load()
    with (
        when(extension.differs(0)),
        when(
            _field(extension, "Metadata_Extension.extension_base.type").load(I32).equals(METADATA)
        ),
    ):
        metadata = _field(extension, "Metadata_Extension.metadata").load()
        for part, number in zip(("major", "minor"), VERSION, strict=True):
            _field(metadata, f"Metadata.api_version.{part}_version").store(constant(number, I32))
        leave(0)


def _ask(api: Value, name: str, result: ir.Type, *fields: Value | int) -> Value:
    """Each of XLA's functions takes a struct that opens with its size and an unused pointer."""
    size = 8 * (2 + len(fields))
    struct = stack(size)
    for i, field in enumerate((size, 0, *fields)):
        (struct + 8 * i).store(field)
    return _field(api, f"Api.XLA_FFI_{name}").load().call(struct, result=result)


def _fail(module: ir.Module, api: Value, code: int, message: str) -> None:
    content = bytearray(message.encode() + b"\0")
    text = ir.GlobalVariable(module, ir.ArrayType(I8, len(content)), f"message{code}")
    text.initializer = ir.Constant(text.value_type, content)
    leave(_ask(api, "Error_Create", I64, address_of(text.name), code))


def _allocate(size: Value, alignment: int) -> Value:
    """0 if there is no memory."""
    result = stack(8)
    failed = call("posix_memalign", I32, result.pointer, alignment, size).differs(0)
    return where(failed, 0, result.load())


def _take_block(target: Target, needed: Value) -> Value:
    """Scratch memory, after a line that holds its size and how often in a row it was far too large.

    A backward pass's block outlasts the small calls of the next forward pass.
    """
    block, size = Variable(0), round_up(needed + 64, HUGE_PAGE)
    for slot in loop(SPARES):
        with when(block.get().equals(0)):
            block.set((address_of("spares") + 8 * slot).atomic("xchg", 0))
    with when(block.get().differs(0)):
        held, spare_for = block.get().load(), block.get() + 8
        spare_for.store(where(held > 4 * size + 2**27, spare_for.load() + 1, 0))
        with when((held < size) | (spare_for.load() > OVERSIZE_CALLS)):
            call("free", VOID, block.get().pointer)
            block.set(0)
    with when(block.get().equals(0)):
        block.set(_allocate(size, HUGE_PAGE))
        with when(block.get().differs(0)):
            _ask_for_huge_pages(target, block.get(), size)
            block.get().store(size)
            (block.get() + 8).store(0)
    return block.get()


def _ask_for_huge_pages(target: Target, address: Value, size: Value) -> None:
    """XLA maps a program's large buffers anew for each run, and a fault a page would be a quarter
    of a train step. The advice covers whole huge pages, and changes no byte."""
    if "linux" in target.triple:
        start, end = address & -HUGE_PAGE, round_up(address + size, HUGE_PAGE)
        call("madvise", I32, start.pointer, end - start, constant(MADV_HUGEPAGE, I32))


def _return_block(block: Value) -> None:
    """It takes the first slot, and pushes the others along. The last one is freed."""
    held = Variable(block)
    for slot in loop(SPARES):
        with when(held.get().differs(0)):
            held.set((address_of("spares") + 8 * slot).atomic("xchg", held.get()))
    call("free", VOID, held.get().pointer)
