"""Machine code: generated once for each processor, kept on disk, and loaded when first needed."""

import ctypes
import gc
import hashlib
import itertools
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path

import jax
import llvmlite
import llvmlite.binding as llvm
import platformdirs
from llvmlite import ir

from ...layers import normalisation
from .builder import function
from .ffi import define_handler
from .kernels import channels, direct, kernel_gradient, max_pool, pack, pad, pools, winograd
from .kernels.microkernel import define_multiply
from .kernels.response_norm import response_norm, response_norm_gradient
from .kernels.task import Task
from .program import Kernel
from .target import Target
from .threads import SLOTS

KERNELS: dict[str, Callable[[Task, Kernel], None]] = {
    "direct": direct.direct,
    "winograd": winograd.winograd,
    "sum": pools.pool,
    "max": pools.pool,
    **dict.fromkeys(("max_after_relu", "argmax", "argmax_after_relu"), max_pool.max_pool),
    "max_gradient": max_pool.max_gradient,
    "response_norm": response_norm,
    "response_norm_gradient": response_norm_gradient,
    "pad": pad.pad,
    "pack": pack.pack,
    "transpose": pack.transpose,
    "point_scales": pack.point_scales,
    "pack_int16": pack.pack_int16,
    "kernel_gradient": kernel_gradient.kernel_gradient,
    "unpack": kernel_gradient.unpack,
    **channels.KERNELS,
    **{f"combine_{kind}": channels.combine for kind in channels.SUMMING},
}
CHECKSUM_BYTES = 32

_lock = threading.RLock()  # LLVM's context is not for two threads
_linked = itertools.count()


class Library:
    """The handler for one target, under the name `name`, and the kernels that it can reach."""

    def __init__(self, target: Target) -> None:
        self.target, self._slots = target, dict[Kernel, int]()
        self.name = f"flax_inception_{_key(target, 'handler')[:16]}"
        self.symbols = _load(target, "handler", define_handler, "handler", "kernels", "work")
        self.addresses = (ctypes.c_int64 * SLOTS).from_address(self.symbols["kernels"])
        handler = ctypes.CFUNCTYPE(None)(self.symbols["handler"])
        jax.ffi.register_ffi_target(self.name, jax.ffi.pycapsule(handler), platform="cpu")

    def slot(self, kernel: Kernel) -> int:
        """It is nearly always the same in another process, so XLA's cached programs stay in use."""
        with _lock:
            if kernel not in self._slots:
                slot = zlib.crc32(repr(kernel).encode()) % SLOTS
                while self.addresses[slot]:
                    slot = (slot + 1) % SLOTS
                define = partial(define_kernel, kernel=kernel)
                self.addresses[slot] = _load(self.target, repr(kernel), define, "kernel")["kernel"]
                self._slots[kernel] = slot
            return self._slots[kernel]


def library(target: Target) -> Library:
    with _lock:
        return _library(target)


_library = cache(Library)


def define_kernel(module: ir.Module, target: Target, kernel: Kernel) -> None:
    if kernel.kind.startswith("multiply"):
        return define_multiply(module, target, kernel)
    with function(module, "kernel", 5) as arguments:
        return KERNELS[kernel.kind](Task(target, *arguments), kernel)


def generate(target: Target, define: Callable[[ir.Module, Target], None]) -> bytes:
    """An object file."""
    with _without_collection():
        define(module := ir.Module(), target)
        machine, parsed = _machine(target), llvm.parse_assembly(str(module))
    parsed.triple, parsed.data_layout = target.triple, str(machine.target_data)
    parsed.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_object(parsed)


@contextmanager
def _without_collection() -> Iterator[None]:
    """IR is many small objects, which would have Python search all of JAX's again and again."""
    with ExitStack() as restore:
        if gc.isenabled():
            restore.callback(gc.enable)
        gc.disable()
        yield


def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # A virtual machine may hide features that the processor's name implies.
    absent = set(llvm.get_host_cpu_features()) - target.features if target.cpu else ()
    flags = [f"-{name}" for name in sorted(absent)] + [
        f"+{name}" for name in sorted(target.features)
    ]
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, ",".join(flags), opt=2, reloc="pic", codemodel="small", jit=True
    )


def _load(
    target: Target, name: str, define: Callable[[ir.Module, Target], None], *symbols: str
) -> dict[str, int]:
    """The symbols' addresses. A file's checksum covers its key too, so no damaged or misplaced one
    is ever run."""
    key = _key(target, name)
    path = platformdirs.user_cache_path("flax-inception") / "kernels" / key
    stored = b""
    with suppress(OSError):
        stored = path.read_bytes()
    checksum, code = stored[:CHECKSUM_BYTES], stored[CHECKSUM_BYTES:]
    if checksum != _checksum(key, code):
        code = generate(target, define)
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            path.write_bytes(_checksum(key, code) + code)
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    linked = builder.link(_linker(), f"library{next(_linked)}")
    linked.detach()  # never unloaded: any program may still run it, even while Python exits
    return {symbol: linked[symbol] for symbol in symbols}


@cache
def _linker() -> llvm.LLJIT:
    """LLVM's older linker may put constants out of their code's reach, and then aborts."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    linker = llvm.create_lljit_compiler(use_jit_link=True)
    linker.close = lambda: None
    return linker


def _key(target: Target, name: str) -> str:
    processor = target.triple, target.cpu, sorted(target.features)
    facts = _source(), llvmlite.__version__, processor, name
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


@cache
def _source() -> str:
    """Of all that decides the machine code."""
    files = [*sorted(Path(__file__).parent.rglob("*.py")), Path(normalisation.__file__)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
