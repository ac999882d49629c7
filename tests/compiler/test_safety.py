"""What stands between generated code and a crash: the interface, the cache and the fallbacks."""

import dataclasses
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import flax_inception as fi
from flax_inception.compiler import lowering
from flax_inception.compiler.cpu import backend, ffi, library, self_test
from flax_inception.compiler.cpu.program import Kernel, Type
from flax_inception.compiler.cpu.target import current
from tests.models.variables import random_variables
from tests.training.toys import metrics_of, write_pictures

PROJECT = Path(__file__).parents[2]


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler to read the header")
def test_the_offsets_are_those_of_the_header_that_jaxlib_ships(tmp_path):
    facts = [
        f"offsetof(XLA_FFI_{name.replace('.', ', ', 1)}) == {offset}"
        for name, offset in ffi.OFFSETS.items()
    ]
    facts += [
        f"XLA_FFI_API_MAJOR == {ffi.VERSION[0]} && XLA_FFI_API_MINOR >= {ffi.VERSION[1]}",
        f"XLA_FFI_Extension_Metadata == {ffi.METADATA}",
        f"XLA_FFI_Error_Code_RESOURCE_EXHAUSTED == {ffi.RESOURCE_EXHAUSTED}",
        f"XLA_FFI_Error_Code_FAILED_PRECONDITION == {ffi.FAILED_PRECONDITION}",
        "offsetof(XLA_FFI_ThreadPool_Schedule_Args, ctx) == 16",
        "offsetof(XLA_FFI_ThreadPool_Schedule_Args, data) == 32",
        "offsetof(XLA_FFI_Error_Create_Args, errc) == 24",
        "offsetof(XLA_FFI_Error_Destroy_Args, error) == 16",
    ]
    checks = "".join(f'static_assert({fact}, "");\n' for fact in facts)
    (source := tmp_path / "offsets.cc").write_text(f'#include "xla/ffi/api/c_api.h"\n{checks}')
    subprocess.run(["cc", "-fsyntax-only", "-I", jax.ffi.include_dir(), source], check=True)


def test_only_a_sound_entry_for_this_processor_is_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    generated, generate = [], library.generate
    monkeypatch.setattr(library, "generate", lambda *a: generated.append(1) or generate(*a))

    def load(target):
        before = set(tmp_path.glob("*/kernels/*"))
        library._load(target, "handler", ffi.define_handler, "handler")
        return next(iter(set(tmp_path.glob("*/kernels/*")) - before), None)

    here, elsewhere = (
        load(current()),
        load(dataclasses.replace(current(), cpu="", features=frozenset())),
    )
    sound = here.read_bytes()
    assert load(current()) is None and len(generated) == 2
    flipped = sound[:500] + bytes([sound[500] ^ 1]) + sound[501:]
    for count, content in enumerate([b"", sound[:-9], flipped, elsewhere.read_bytes()], start=3):
        here.write_bytes(content)
        load(current())
        assert len(generated) == count and here.read_bytes() == sound


@pytest.fixture
def block():
    module = fi.InceptionBlock(8, (16, 24), (16, 8), 8)
    images = np.random.default_rng(0).normal(size=(2, 9, 9, 16)).astype(np.float32)
    variables = random_variables(module, images.shape[1:])
    lowering.backend.cache_clear()
    yield module, variables, images, jax.jit(module.apply)(variables, images)
    lowering.backend.cache_clear()


def refused(*_, **__):
    raise RuntimeError("refused")


@pytest.mark.parametrize(
    ("owner", "name", "failure"),
    [
        (self_test, "call", lambda *_, **__: [np.zeros(1)]),
        (backend, "library", refused),
        (
            library.Library,
            "slot",
            lambda self, kernel, usual=library.Library.slot: (
                usual(self, kernel) if kernel == Kernel("direct", Type.FLOAT32) else refused()
            ),
        ),
    ],
    ids=["the self-test", "the interface", "one kernel"],
)
def test_xla_gives_the_answer_where_the_kernels_fail(block, monkeypatch, owner, name, failure):
    module, variables, images, expected = block
    monkeypatch.setattr(owner, name, failure)
    with pytest.warns(UserWarning, match="XLA will run"):
        lowered = jax.jit(fi.accelerate(module.apply)).lower(variables, images)
    assert "flax_inception_" not in lowered.as_text()
    np.testing.assert_allclose(lowered.compile()(variables, images), expected, atol=1e-5)


def test_a_program_whose_kernels_are_not_loaded_is_refused(block, monkeypatch):
    module, variables, images, _ = block
    lowering.backend("cpu")
    unused = next(
        n for n, address in enumerate(library.library(current()).addresses) if not address
    )
    monkeypatch.setattr(library.Library, "slot", lambda *_: unused)
    with pytest.raises(jax.errors.JaxRuntimeError, match="another process"):
        jax.jit(fi.accelerate(module.apply))(variables, images).block_until_ready()


SCRIPT = """
import sys, jax, numpy as np, flax_inception as fi
from flax_inception.inference.compile import Compiled
net, x = fi.create("lenet"), np.ones((3, 32, 32, 1), "float32")
variables = jax.jit(net.init)(jax.random.key(0), x)
expected = jax.jit(net.apply)(variables, x)
fast = jax.jit(fi.accelerate(net.apply))
fast.trace(variables, x).lower(lowering_platforms=("cuda",))
for y in fast(variables, x), Compiled(net, variables)(x):
    np.testing.assert_allclose(y, expected, atol=1e-5)
assert "llvmlite" not in sys.modules
"""


@pytest.fixture
def without_cpu(tmp_path):
    """A copy of the project, from which `compiler/cpu` is deleted."""
    copy = shutil.copytree(PROJECT / "flax_inception", tmp_path / "copy" / "flax_inception")
    shutil.rmtree(copy / "compiler" / "cpu")
    shutil.copy(PROJECT / "train.py", copy.parent)
    return copy.parent


def test_without_the_cpu_package_inference_gives_the_right_answer(without_cpu):
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, cwd=without_cpu, env=os.environ)


def test_without_the_cpu_package_training_gives_the_same_losses(without_cpu, tmp_path):
    write_pictures(tmp_path / "data")
    options = ["--model=lenet", "--data=data", "--steps=4", "--batch-size=8", "--log-every=1"]
    for project, out in (PROJECT, "with"), (without_cpu, "without"):
        command = [sys.executable, "-X", "importtime", project / "train.py", *options, "--out", out]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]
        assert ("llvmlite" in done.stderr) == (out == "with")
    expected = metrics_of(tmp_path / "with")
    assert len(expected) == 4
    np.testing.assert_allclose(metrics_of(tmp_path / "without"), expected, rtol=1e-4)


def test_code_is_loaded_near_its_constants_in_a_fragmented_address_space():
    """Otherwise LLVM cannot link them, and aborts the process."""
    script = """if True:
        import mmap, random
        from functools import partial
        from flax_inception.compiler.cpu import library, program, target

        kernel, kept = program.Kernel("direct", program.Type.FLOAT32), []
        define = partial(library.define_kernel, kernel=kernel)
        random.seed(0)
        for _ in range(300):
            library._load(target.current(), repr(kernel), define, "kernel")
            kept += [mmap.mmap(-1, 4096 * random.randint(1, 3)) for _ in range(40)][::2]
            kept.append(mmap.mmap(-1, 3 << 30, mmap.MAP_PRIVATE, prot=0))
    """
    subprocess.run([sys.executable, "-c", script], check=True)
