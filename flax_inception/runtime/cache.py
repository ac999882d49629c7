"""JAX's persistent compilation cache, made to heal.

JAX writes an entry in place and never replaces one. So an entry that a full disk or a kill cut
short fails for good, and one without its `-atime` file makes every later write fail.
"""

import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

MAX_BYTES = 2**31
FAILURES = tuple(f"Error {verb} persistent compilation cache" for verb in ("reading", "writing"))


def keep_compiled_programs() -> None:
    """Use the user's cache folder, unless JAX has been given one."""
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", _default_folder())
        jax.config.update("jax_compilation_cache_max_size", MAX_BYTES)
    leave_unshared_cache()
    if not (folder := _local_folder()):
        return
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not (os.access(folder, os.W_OK) and str(folder).isprintable()):
        # XLA keeps a GPU's autotuning there too, and needs a UTF-8 name that it can write to.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    _restore_access_times(folder)
    # JAX reports a bad entry by a warning. To read all entries beforehand would take seconds.
    for failure in FAILURES:
        warnings.filterwarnings("always", failure)
    if getattr(warnings.showwarning, "func", None) is not _heal_or_show:
        warnings.showwarning = partial(_heal_or_show, warnings.showwarning)


def leave_unshared_cache() -> None:
    """In a job of several hosts, do without the user's cache folder, of which each has its own.

    Only process 0 writes the cache. On a restart it alone would skip compiling, and the other GPU
    hosts would wait for ever for its share of the autotuning.
    """
    folder = jax.config.values["jax_compilation_cache_dir"]
    if jax.distributed.is_initialized() and folder == _default_folder():
        jax.config.update("jax_compilation_cache_dir", None)
        compilation_cache.reset_cache()


def _default_folder() -> str:
    return str(platformdirs.user_cache_path("flax-inception") / "compiled")


def _local_folder() -> Path | None:
    """A bucket's objects are whole or absent, and need no care."""
    name = str(jax.config.values["jax_compilation_cache_dir"] or "").removeprefix("file://")
    return Path(name) if name and "://" not in name else None


def _heal_or_show(show: Callable[..., None], message: Any, *details: Any, **named: Any) -> None:
    """Remove the entry that JAX has failed on. After a failed read, JAX compiles and writes it."""
    handling = sys.exc_info()[2]  # JAX warns in an `except` block, whose frame holds the key
    key = handling and handling.tb_frame.f_locals.get("cache_key")
    if str(message).startswith(FAILURES) and isinstance(key, str) and (folder := _local_folder()):
        with suppress(OSError):
            (folder / f"{key}-cache").unlink()
        _restore_access_times(folder)
    else:
        show(message, *details, **named)


def _restore_access_times(folder: Path) -> None:
    """An empty file means "long ago". Neither this nor removing an entry needs JAX's lock."""
    if jax.config.values["jax_compilation_cache_max_size"] == -1:  # nothing is ever evicted
        return
    with suppress(OSError):
        names = {file.name for file in folder.iterdir()}
        keys = {name.removesuffix("-cache") for name in names if name.endswith("-cache")}
        for missing in {f"{key}-atime" for key in keys} - names:
            (folder / missing).touch()
