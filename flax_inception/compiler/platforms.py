"""Each platform's tuning is a package of its name, beside this file. All works without one."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from ..runtime.cache import keep_compiled_programs

DEVICE_PIXELS, MAX_IMAGES = 256 * 299 * 299, 256  # the most of a call, for each device


@cache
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


def compile_step(step: Any, arguments: Sequence[Any], donated: Sequence[int]) -> Callable[..., Any]:
    """Compile a `pmap` of training for these arguments, of which it donates some."""
    if tuned := tuning(jax.default_backend()):
        return tuned.compile_step(step, arguments, donated)
    return step.lower(*arguments).compile()


def decomposition(convolution: JaxprEqn) -> Callable[..., Any] | None:
    """A function with the same result, from simpler convolutions that run faster here."""
    tuned = tuning(jax.default_backend())
    return tuned.decomposition(convolution) if tuned else None


def shares_host_memory() -> bool:
    """Whether a device reads a NumPy array where it is."""
    return getattr(tuning(jax.default_backend()), "SHARES_HOST_MEMORY", False)


def full_batch() -> int:
    """Enough photos to keep this host's devices busy."""
    tuned = tuning(jax.default_backend())
    return tuned.full_batch() if tuned else 128 * jax.local_device_count()


def calls(count: int, pixels: int) -> Iterable[tuple[int, int]]:
    """Inference on so many images, as calls of few sizes: each one's devices, and their share."""
    if tuned := tuning(jax.default_backend()):
        return tuned.calls(count, pixels)
    devices = min(_power_of_two(count), jax.local_device_count())
    share = _power_of_two(min(DEVICE_PIXELS / pixels, MAX_IMAGES, count / devices))
    return [(devices, share)] * math.ceil(count / (devices * share))


def _power_of_two(at_least: float) -> int:
    return 2 ** max(math.ceil(math.log2(at_least)), 0)
