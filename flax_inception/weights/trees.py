"""A tree of host arrays in a local folder, in Orbax's format.

This calls Orbax's handler, not its checkpointers, which wait for every host, keep their own account
of what is complete, and differ in that between releases and between disks and buckets.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from etils import epath

COMMITTED = "commit_success.txt"
# How TensorStore's message starts when a file may well be sound.
OBSTACLES = (
    *("UNAVAILABLE", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "ABORTED", "CANCELLED"),
    *("PERMISSION_DENIED", "UNAUTHENTICATED"),
)


def write_tree(folder: Path, tree: Mapping[str, Any]) -> None:
    import orbax.checkpoint as ocp  # slow to import

    folder.mkdir()
    with _plainly_named(folder) as path, closing(ocp.PyTreeCheckpointHandler()) as handler:
        handler.save(path, args=ocp.args.PyTreeSave(tree))
        handler.finalize(path)
    (folder / COMMITTED).touch()  # for those who open it with a checkpointer


def read_tree(folder: Path) -> dict[str, Any]:
    import orbax.checkpoint as ocp

    list(folder.iterdir())  # Orbax would call a forbidden folder missing
    with _plainly_named(folder) as path, closing(ocp.PyTreeCheckpointHandler()) as handler:
        return handler.restore(path)


def is_damage(cause: BaseException) -> bool:
    """Whether this failure to read blames the files, and not permissions, memory or a network."""
    if isinstance(cause, OSError):
        return isinstance(cause, FileNotFoundError | NotADirectoryError | IsADirectoryError)
    misread = isinstance(cause, ValueError | LookupError | TypeError | AttributeError)
    return misread and not str(cause).startswith(OBSTACLES)


@contextmanager
def _plainly_named(folder: Path) -> Iterator[epath.Path]:
    """`folder`, or a link to it: Orbax needs UTF-8, and reads patterns and `gs:/` into a path."""
    if os.name == "nt" or re.fullmatch(r"(/[\w .-]+)+", str(folder), re.ASCII):
        yield epath.Path(folder)
        return
    with TemporaryDirectory() as scratch:
        Path(scratch, folder.name).symlink_to(folder)
        yield epath.Path(scratch, folder.name)
