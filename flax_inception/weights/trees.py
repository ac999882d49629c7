"""A tree of host arrays in a local folder, in Orbax's format.

This calls Orbax's handler, not its checkpointers, which wait for every host, keep their own account
of what is complete, and differ in that between releases and between disks and buckets.
"""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np
from etils import epath

COMMITTED = "commit_success.txt"
LONG_ARRAY = 2**21
# How TensorStore's message starts when a file may well be sound.
OBSTACLES = (
    *("UNAVAILABLE", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "ABORTED", "CANCELLED"),
    *("PERMISSION_DENIED", "UNAUTHENTICATED"),
)


def write_tree(folder: Path, tree: Mapping[str, Any]) -> None:
    folder.mkdir()
    # Weights hardly compress, and a few long arrays are quickest in files of their own.
    merged = bool(np.mean([np.size(leaf) for leaf in jax.tree.leaves(tree)]) < LONG_ARRAY)
    with (
        _plainly_named(folder) as path,
        _handler(use_ocdbt=merged, use_compression=False) as handler,
    ):
        handler.save(path, tree)
        if merged:
            handler.finalize(path)
    (folder / COMMITTED).touch()  # for those who open it with a checkpointer


def read_tree(folder: Path) -> dict[str, Any]:
    list(folder.iterdir())  # Orbax would call a forbidden folder missing
    with _plainly_named(folder) as path, _handler() as handler:
        return handler.restore(path)


def is_damage(cause: BaseException) -> bool:
    """Whether this failure to read blames the files, and not permissions, memory or a network."""
    if isinstance(cause, OSError):
        return isinstance(cause, FileNotFoundError | NotADirectoryError | IsADirectoryError)
    misread = isinstance(cause, ValueError | LookupError | TypeError | AttributeError)
    return misread and not str(cause).startswith(OBSTACLES)


@contextmanager
def _handler(**options: bool) -> Iterator[Any]:
    import orbax.checkpoint as ocp  # slow to import

    try:
        with closing(ocp.PyTreeCheckpointHandler(**options)) as handler:
            yield handler
    except Exception:
        _ignore_late_arrays()
        raise


@cache
def _ignore_late_arrays() -> None:
    """When one array fails, Orbax closes its event loop, and the others each print a traceback."""
    usual = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        if unraisable.object is not None or str(unraisable.exc_value) != "Event loop is closed":
            usual(unraisable)

    sys.unraisablehook = hook


@contextmanager
def _plainly_named(folder: Path) -> Iterator[epath.Path]:
    """`folder`, or a link to it: Orbax needs UTF-8, and reads patterns and `gs:/` into a path."""
    if os.name == "nt" or re.fullmatch(r"(/[\w .-]+)+", str(folder), re.ASCII):
        yield epath.Path(folder)
        return
    with TemporaryDirectory() as scratch:
        Path(scratch, folder.name).symlink_to(folder)
        yield epath.Path(scratch, folder.name)
