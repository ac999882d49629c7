"""Process-wide settings. The command line makes them; a library user calls `setup`."""

import ctypes
import functools
import os
import platform
from contextlib import suppress
from typing import Any

import jax
import loky

from .cache import keep_compiled_programs
from .fork import check_not_forked as check_not_forked

GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
# Each setting's variable, its number in malloc.h, and our value.
MALLOC = {
    "MALLOC_TOP_PAD_": (-2, 2**26),  # the size of a thread's heap
    "MALLOC_MMAP_THRESHOLD_": (-3, 2**25),  # the most that glibc allows
}


@functools.cache
def cores() -> int:
    """The number of cores that this process may use, within a container's quota too."""
    return loky.cpu_count()


def compiler_options(backend: str, devices: int, float32_step: bool = False) -> dict[str, Any]:
    """What a train step on so many devices asks of XLA."""
    if backend != "cpu":
        return {}
    # Each call maps its scratch memory anew and pays a page fault a page, so less is quicker.
    options: dict[str, Any] = {
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        "xla_cpu_prefer_vector_width": 512,
    }
    if devices > 1:  # on one, it would also keep XLA from fusing across `jnp` calls
        # For its ban on unrolling: LLVM vectorises an unrolled loop over 64 channels or fewer
        # across the pixels, which is up to four times slower.
        options["xla_cpu_opt_preset"] = "CPU_OPT_PRESET_FAST_COMPILE"
    # The older code generator takes half the time and memory, but in bfloat16 its code is slower.
    if float32_step and jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def release_freed_memory() -> None:
    """Compiling a train step frees about a gigabyte, which glibc would keep to the end."""
    if GLIBC:
        GLIBC.malloc_trim(0)


def _keep_scratch_memory() -> None:
    """glibc would hand a call's scratch memory back, and the next call would fault it in again."""
    for variable, setting in MALLOC.items():
        if GLIBC and variable not in os.environ:
            GLIBC.mallopt(*setting)


def setup(devices: int | None = None) -> None:
    """Tune this process for the networks. Call it before JAX first touches a device.

    It makes `devices` CPU devices (one a core by default), keeps compiled programs on disk, and
    has glibc keep one call's memory for the next. Once JAX has started, its devices stay the same.
    """
    _keep_scratch_memory()
    with suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", devices or cores())
    keep_compiled_programs()
