"""Writing a file so that it is either whole or not there."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import UserError


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a draft path to write, which replaces `path` only if the block ends without an error.

    The draft has the name of `path`, so writers that go by the suffix work. Missing folders are
    made, a link is followed, and a file that is replaced keeps its permissions.
    """
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise UserError(f"Cannot write {path}: it is a folder or a device. Name a file.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        drafts = tempfile.TemporaryDirectory(prefix=".draft-", dir=target.parent)
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {target.parent} is not a writable folder ({error.strerror})."
        ) from error
    with drafts as folder:
        draft = Path(folder, Path(path).name)
        draft.touch()
        mode = (target if target.exists() else draft).stat().st_mode
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(target)
