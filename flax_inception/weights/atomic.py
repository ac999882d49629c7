"""Writing a file so that it is either whole or not there, and never over somebody else's."""

import os
import platform
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..errors import UserError

# Whether a file is our own earlier output. It may raise anything for a file that it cannot parse.
Recogniser = Callable[[Path], bool]

LOCK = ".flax-inception-lock"  # held by a draft's writer for as long as that lives

_drafts: set[Path] = set()


def check_replaceable(path: str | os.PathLike[str], ours: Recogniser | None = None) -> None:
    """Refuse a folder, a device, and a file with contents that `ours` does not recognise."""
    target = _resolved(path)
    if not target.exists():
        return
    if not target.is_file():
        raise UserError(f"Cannot write {path}: it is a folder or a device. Name a file.")
    with suppress(Exception):
        if ours is None or not target.stat().st_size or ours(target):
            return
    raise UserError(
        f"Will not overwrite {path}: it is not an earlier output of this kind. "
        "Name a new file, or delete that one first."
    )


@contextmanager
def replacing(path: str | os.PathLike[str], ours: Recogniser | None = None) -> Iterator[Path]:
    """Give a draft path to write, which replaces `path` only if the block ends without an error.

    The draft has the name of `path`, so writers that go by the suffix work. Missing folders are
    made, a link is followed, and a file that is replaced keeps its permissions. With `ours`, only
    a file that it recognises is replaced.
    """
    check_replaceable(path, ours)
    target, name = _resolved(path), Path(path).name
    with ExitStack() as stack:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(target.parent, name)
            draft = stack.enter_context(_draft_folder(target.parent)) / name
        except OSError as error:
            raise UserError(
                f"Cannot write {path}: {target.parent} is not a writable folder ({error.strerror})."
            ) from error
        draft.touch()
        mode = (target if target.exists() else draft).stat().st_mode
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        check_replaceable(path, ours)  # a file may have come in the meantime
        draft.replace(target)


def remove_drafts() -> None:
    """For a process that is about to end without unwinding its stack."""
    for folder in list(_drafts):
        shutil.rmtree(folder, ignore_errors=True)


def _resolved(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(Path(path).expanduser()))  # `resolve` raises for a loop of links


@contextmanager
def _draft_folder(parent: Path) -> Iterator[Path]:
    from filelock import FileLock

    folder = parent / f".draft-{os.urandom(6).hex()}"
    _drafts.add(folder)  # first, since a signal may come at any time
    try:
        folder.mkdir(0o700)
        with ExitStack() as locked:
            with suppress(OSError, NotImplementedError):  # some file systems have no locks
                locked.enter_context(FileLock(folder / LOCK))
                (folder / _host_marker()).touch()
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        _drafts.discard(folder)


def _remove_abandoned(parent: Path, name: str) -> None:
    """Remove the drafts of killed processes, whose locks the system has released.

    Another host's lock may not show here, so its draft goes only if it is for the same file.
    """
    from filelock import FileLock

    for folder in parent.glob(".draft-*"):
        with suppress(OSError, NotImplementedError):  # among them the timeout of a lock in use
            contents = {file.name for file in folder.iterdir()}
            if LOCK in contents and contents & {_host_marker(), name}:
                with FileLock(folder / LOCK, blocking=False):
                    pass
                shutil.rmtree(folder)


def _host_marker() -> str:
    return f".host-{platform.node()}"
