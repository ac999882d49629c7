"""A process that is forked after JAX has started lacks XLA's threads, and would wait for them."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import jax

from ..errors import UserError

PF_FORKNOEXEC = 0x40  # among Linux's flags of a process: forked, and not started anew since


def check_not_forked() -> None:
    """Call this before computing with JAX."""
    if _lost_its_threads(os.getpid()):
        raise UserError(
            "This process was forked after JAX had started, and JAX cannot run in it. "
            'Start workers with spawn: multiprocessing.get_context("spawn").'
        )


@cache
def _lost_its_threads(process: int) -> bool:
    """It asks Linux, since the fork may have come before this module was imported.

    Elsewhere, workers are spawned by default.
    """
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:
        return False
    return bool(flags & PF_FORKNOEXEC) and _cpu_has_started() and not _has_xla_threads()


def _cpu_has_started() -> bool:
    """JAX tells whether it has started only by refusing to change its devices."""
    from jax.extend.backend import backends

    devices = jax.config.values["jax_num_cpu_devices"]
    try:
        jax.config.update("jax_num_cpu_devices", abs(devices) + 1)
    except RuntimeError:
        return "cpu" in backends()
    jax.config.update("jax_num_cpu_devices", devices)
    return False


def _has_xla_threads() -> bool:
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # it has ended since
            if b"XLA" in (thread / "comm").read_bytes():
                return True
    return False
