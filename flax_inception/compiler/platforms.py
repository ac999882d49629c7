"""Each platform's tuning is a package of its name, beside this file. All works without one."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import jax

from ..runtime.cache import keep_compiled_programs


def tuning(platform: str) -> ModuleType | None:
    name = f"{__package__}.{platform}"
    return import_module(name) if find_spec(name) else None


def setup(devices: int | None = None) -> None:
    """Tune this process for the networks. Call it before JAX first touches a device.

    It keeps compiled programs on disk, and has glibc keep one call's memory for the next.

    Args:
        devices: how many CPU devices JAX makes; by default, one a core. Once JAX has started, its
            devices stay the same.

    Example:
        fi.setup()
    """
    if cpu := tuning("cpu"):
        cpu.setup(devices)
    keep_compiled_programs()


def training_devices() -> int:
    """How many of this host's devices a run takes by default."""
    return getattr(tuning(jax.default_backend()), "TRAINING_DEVICES", jax.local_device_count())


def compile_step(lowered: Any) -> Any:
    """Compile a lowered step of training."""
    tuned = tuning(jax.default_backend())
    return tuned.compile_step(lowered) if tuned else lowered.compile()
