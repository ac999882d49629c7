"""Runs a region's kernels without XLA, on buffers that each end at a forbidden page."""

import ctypes
import mmap

import numpy as np

from flax_inception.compiler.cpu.library import library
from flax_inception.compiler.cpu.program import TABLE, Header
from flax_inception.compiler.cpu.table import build_table
from flax_inception.compiler.cpu.threads import JOB, memory_bytes

LIBC = ctypes.CDLL(None)
CANARY = 0xFF  # NaN in either float type, so reading what was never written shows too


class Guarded:
    """A copy of `content` against the guard page at one end, with canaries up to the other."""

    def __init__(self, content, at_end):
        content = np.ascontiguousarray(content).reshape(-1).view(np.uint8)
        page = mmap.PAGESIZE
        inside = -(-len(content) // page) * page
        whole = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
        for guard in 0, page + inside:
            assert LIBC.mprotect(ctypes.c_void_p(whole.ctypes.data + guard), page, 0) == 0
        start = inside - len(content) if at_end else 0
        whole[page:-page] = CANARY
        before, self.bytes, after = np.split(whole[page:-page], [start, start + len(content)])
        self.bytes[:], self._around, self.address = content, (before, after), self.bytes.ctypes.data

    def is_intact(self):
        return all((part == CANARY).all() for part in self._around)


def contents(region, inputs, slot, threads):
    """What each buffer of the call holds at its start: scratch, operands, and then results."""
    table = build_table(region, slot, threads)
    operands = [table, region.all_constants(), *map(np.asarray, region.weights), *inputs]
    header = Header(*table[: len(Header._fields)].tolist())
    sizes = [np.prod(tensor.shape) * tensor.dtype.itemsize for tensor in region.outputs]
    scratch = memory_bytes(header, TABLE + len(operands) + len(sizes))
    empty = [np.full(size, CANARY, np.uint8) for size in (scratch, *sizes)]
    return header, [empty[0], *operands, *empty[1:]]


def job_for(header, addresses):
    """As the last thread sees it, whose workspace ends the scratch memory."""
    addresses = [addresses[0], *addresses]  # the scratch memory has two names
    job = np.zeros(JOB.buffers // 8 + len(addresses), np.int64)
    job[JOB.groups // 8], job[JOB.tasks // 8] = header.groups, header.shared_tasks
    job[JOB.buffer_count // 8], job[JOB.next_worker // 8] = len(addresses), header.threads - 1
    job[JOB.buffers // 8 :] = addresses
    return job


def as_outputs(region, results):
    return [
        raw.view(t.dtype).reshape(t.shape) for raw, t in zip(results, region.outputs, strict=True)
    ]


def run_guarded(region, inputs, threads):
    kernels, runs = library(region.target), []
    header, initial = contents(region, inputs, kernels.slot, threads)
    work = ctypes.CFUNCTYPE(None, ctypes.c_int64)(kernels.symbols["work"])
    for at_end in True, False:
        buffers = [Guarded(content, at_end) for content in initial]
        job = job_for(header, [buffer.address for buffer in buffers])
        work(job.ctypes.data)
        assert all(buffer.is_intact() for buffer in buffers)
        results = len(region.outputs)
        for buffer, content in zip(buffers[1:-results], initial[1:-results], strict=True):
            assert buffer.bytes.tobytes() == content.tobytes()
        runs.append([buffer.bytes.copy() for buffer in buffers[-results:]])
    assert all(map(np.array_equal, *runs))
    return as_outputs(region, runs[0])
