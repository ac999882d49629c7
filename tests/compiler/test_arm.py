"""The kernels for 64-bit Arm: always compiled, and run if there are an emulator and a linker."""

import shutil
import subprocess
from functools import partial

import numpy as np
import pytest
from llvmlite import ir

from flax_inception.compiler.cpu import convolutions
from flax_inception.compiler.cpu.builder import I32, I64, VOID, address_of, call, constant, function
from flax_inception.compiler.cpu.ffi import define_handler
from flax_inception.compiler.cpu.library import define_kernel, generate
from flax_inception.compiler.cpu.program import Kernel, Type
from flax_inception.compiler.cpu.target import Target
from flax_inception.compiler.cpu.threads import JOB, define_work
from flax_inception.compiler.graph import BFLOAT16, FLOAT32, UINT8
from tests.compiler import cases, gradient_cases
from tests.compiler.guarded import as_outputs, contents, job_for

TOOLS = ("aarch64-linux-gnu-gcc", "aarch64-linux-gnu-objcopy", "qemu-aarch64")
ARM_MACHINE = 183  # in an ELF file's header


def some_cases(monkeypatch, target):
    rng = np.random.default_rng(len(target.features))
    for dtype in FLOAT32, UINT8:
        direct = Kernel("direct", Type.of(dtype))
        made = [(cases.direct_case(rng, dtype), direct) for _ in range(8)]
        tiled = Kernel("winograd", direct.input, (3, 3), (4, 4))
        made += [(cases.winograd_case(rng, dtype, (3, 3)), tiled) for _ in range(3)]
        made += [(cases.pool_case(rng, each), None) for each in (dtype, BFLOAT16) for _ in range(4)]
        for case, kernel in made:
            region = cases.region_of(case, target, monkeypatch, kernel)
            yield case, region, partial(cases.check, case)
    if "i8mm" not in target.features:  # it changes no kernel of the backward pass
        monkeypatch.setattr(convolutions, "packs_late", lambda conv: True)
        for case in backward_cases(rng):
            yield case, case.region(target, monkeypatch), case.check


def backward_cases(rng):
    by_input, by_kernel = gradient_cases.convolution_cases(rng, FLOAT32, (3, 3), 1)
    direct = Kernel("kernel_gradient", Type.FLOAT32, types=(Type.FLOAT32, Type.FLOAT32))
    yield by_input._replace(kernel=Kernel("direct", Type.FLOAT32))
    yield by_input._replace(kernel=Kernel("winograd", Type.FLOAT32, (3, 3), (4, 4)), tolerance=3e-5)
    yield by_kernel._replace(kernel=direct)
    yield by_kernel._replace(kernel=direct._replace(window=(3, 3), tile=(4, 4)), tolerance=3e-5)
    yield gradient_cases.batch_norm_case(rng, BFLOAT16)
    yield gradient_cases.bias_and_relu_case(rng, FLOAT32)
    yield gradient_cases.pool_case(rng, FLOAT32, "max", (3, 3), 2)
    yield gradient_cases.pool_case(rng, BFLOAT16, "max", (3, 3), 2, nonnegative=True)


def define_main(module, target, jobs, kernels):
    """Read each job's buffers from standard input, run it, and write its results out."""
    define_work(module, target)
    for slot in range(kernels):
        ir.Function(module, ir.FunctionType(VOID, [I64] * 4), f"kernel{slot}")
    with function(module, "main", 0, I64):
        for slot in range(kernels):
            (address_of("kernels") + 8 * slot).store(address_of(f"kernel{slot}"))
        for sizes, results in jobs:
            job, *buffers = (call("malloc", I64, size) for size in sizes)
            for address, size in zip((job, *buffers), sizes, strict=True):
                call("read", I64, constant(0, I32), address.pointer, size)
            for i, address in enumerate([buffers[0], *buffers]):
                (job + JOB.buffers + 8 * i).store(address)
            call("work", VOID, job)
            for address, size in zip(buffers[-results:], sizes[-results:], strict=True):
                call("write", I64, constant(1, I32), address.pointer, size)


@pytest.mark.parametrize("features", [{"neon"}, {"neon", "i8mm"}], ids=["neon", "i8mm"])
def test_arm(features, monkeypatch, tmp_path):
    target, kernels = Target("aarch64-unknown-linux-gnu", "", frozenset(features)), {}
    made, jobs, data = list(some_cases(monkeypatch, target)), [], b""
    for case, region, _ in made:
        header, buffers = contents(
            region, list(case.arrays.values()), lambda k: kernels.setdefault(k, len(kernels)), 2
        )
        buffers = [job_for(header, [0] * len(buffers)), *buffers]
        jobs.append(([buffer.nbytes for buffer in buffers], len(region.outputs)))
        data += b"".join(buffer.tobytes() for buffer in buffers)
    objects = [generate(target, partial(define_kernel, kernel=kernel)) for kernel in kernels]
    for code in *objects, generate(target, define_handler):
        assert code[:4] == b"\x7fELF" and code[18] == ARM_MACHINE
    if not all(map(shutil.which, TOOLS)):
        pytest.skip("compiled, but running needs Debian's qemu-user and gcc-aarch64-linux-gnu")

    link, rename, emulate = TOOLS
    monkeypatch.chdir(tmp_path)
    for slot, code in enumerate(objects):
        (tmp_path / f"{slot}.o").write_bytes(code)
        subprocess.run(
            [rename, f"--redefine-sym=kernel=kernel{slot}", f"{slot}.o"],
            check=True,
        )
    (tmp_path / "main.o").write_bytes(
        generate(target, partial(define_main, jobs=jobs, kernels=len(kernels)))
    )
    subprocess.run([link, "-static", *tmp_path.glob("*.o"), "-o", "main"], check=True)
    (tmp_path / "input").write_bytes(data)
    with (tmp_path / "input").open("rb") as file:
        output = subprocess.run(
            [emulate, "-cpu", "max", "main"], stdin=file, capture_output=True, check=True
        ).stdout
    lengths = [size for sizes, results in jobs for size in sizes[-results:]]
    parts = iter(np.split(np.frombuffer(output, np.uint8), np.cumsum(lengths)[:-1]))
    for _, region, check in made:
        check(as_outputs(region, [next(parts) for _ in region.outputs]))
