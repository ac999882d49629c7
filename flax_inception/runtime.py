"""Process-wide settings. The command line makes them; a library user calls `setup`."""

import os

import jax
import platformdirs


def cores() -> int:
    """The number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def setup(devices: int | None = None) -> None:
    """Tune this process for the networks. Call it before JAX first touches a device.

    Makes `devices` CPU devices (one a core by default) and turns on the persistent compile cache.
    """
    jax.config.update("jax_num_cpu_devices", devices or cores())
    if jax.config.jax_compilation_cache_dir is None:
        cache = platformdirs.user_cache_path("flax-inception") / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(cache))
