"""Kernels for a CPU, generated with LLVM and called by XLA. The rest works without them."""

import os
import platform
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ...errors import UserError
from ..graph import Graph
from ..xla import Arrays
from .batching import calls as calls
from .batching import full_batch as full_batch
from .decompose import decomposition as decomposition
from .donation import compile_step as compile_step
from .process import SHARES_HOST_MEMORY as SHARES_HOST_MEMORY
from .process import TRAINING_DEVICES as TRAINING_DEVICES
from .process import setup as setup

MACHINES = ("x86_64", "aarch64", "arm64")


def load() -> Callable[[Graph, Arrays, int], None] | None:
    """What runs a graph on the kernels, or None if they do not work here."""
    if os.name != "posix" or platform.machine() not in MACHINES:
        return None
    try:
        from .backend import run
        from .self_test import self_test

        with ThreadPoolExecutor(1) as outside_any_trace:
            outside_any_trace.submit(self_test).result()
    except UserError:
        raise
    except Exception as error:  # from LLVM, from XLA or from the test
        warnings.warn(f"The CPU kernels do not work here, so XLA will run: {error!r}", stacklevel=1)
        return None
    return run
