"""Process-wide settings. The command line makes them; a library user calls `setup`."""

import ctypes
import os
import platform
from contextlib import suppress

import jax
import platformdirs

CACHE_BYTES = 2**31
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


def cores() -> int:
    """The number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def setup(devices: int | None = None) -> None:
    """Tune this process for the networks. Call it before JAX first touches a device.

    It makes `devices` CPU devices (one a core by default), keeps compiled programs on disk, and
    keeps freed memory for the next call. Once JAX has started, its devices stay as they are.
    """
    with suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", devices or cores())
    _cache_programs()
    _keep_freed_memory()


def _cache_programs() -> None:
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    if jax.config.jax_compilation_cache_dir is None:
        folder = platformdirs.user_cache_path("flax-inception") / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)


def _keep_freed_memory() -> None:
    """XLA frees its scratch memory after each call, and would pay a page fault a page to get it
    back. One heap that never shrinks hands the same pages out again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        for setting, value in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, -1), (M_ARENA_MAX, 1)):
            mallopt(setting, value)
