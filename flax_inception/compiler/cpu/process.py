"""What a process that runs networks on a CPU asks of JAX, XLA and the allocator."""

import ctypes
import os
import platform
from contextlib import suppress
from typing import Any

import jax

from ...runtime import cores

GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
MMAP_THRESHOLD = 2**25  # the most that glibc allows: it maps each larger block anew
# Each setting's variable, its number in malloc.h, and our value.
MALLOC = {
    "MALLOC_TOP_PAD_": (-2, 2**26),  # the size of a thread's heap
    "MALLOC_MMAP_THRESHOLD_": (-3, MMAP_THRESHOLD),
}
XLA_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_copy_insertion_use_region_analysis": True,  # or it copies a weight to update it
}
SHARES_HOST_MEMORY = True
TRAINING_DEVICES = 1  # its kernels use all the cores, with no all-reduce


def setup(devices: int | None) -> None:
    # glibc would hand a call's scratch memory back, and the next call would fault it in again.
    for variable, setting in MALLOC.items():
        if GLIBC and variable not in os.environ:
            GLIBC.mallopt(*setting)
    with suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", devices or cores())


def compile_lowered(lowered: Any) -> Any:
    program = lowered.compile(XLA_OPTIONS)
    if GLIBC:  # compiling frees hundreds of megabytes, which glibc would keep to the end
        GLIBC.malloc_trim(0)
    return program
