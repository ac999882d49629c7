"""Files and folders, on a disk or in a bucket. A folder appears and goes all at once.

A disk does that by renaming a draft. A bucket cannot rename, so there a folder holds a marker for
as long as it is being written or deleted. TensorStore lists, copies and deletes its objects: it
caches no listings, takes no name for a pattern, and needs no permission on the bucket itself.
"""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from etils import epath

from ..errors import UserError
from .atomic import replacing

DRAFT, UNFINISHED = ".orbax-checkpoint-tmp", "_UNFINISHED"  # a suffix, and the marker
# For each folder that is leased: a function that raises once this process may not write there.
guards: dict[epath.Path, Callable[[], None]] = {}


def is_local(path: str | os.PathLike[str]) -> bool:
    return "://" not in os.fspath(path)


def locate(path: str | os.PathLike[str]) -> epath.Path:
    """A local or `gs://` path, made absolute."""
    if is_local(path):
        local = Path(path).expanduser().resolve()
        # epath takes /gs/a for gs://a, but leaves //gs/a alone.
        return epath.Path(local if is_local(epath.Path(local)) else f"/{local}")
    if not (os.fspath(path).startswith("gs://") and find_spec("gcsfs")):
        raise UserError(
            f"Cannot open {path}. A run folder is local, or starts with gs:// and needs "
            "pip install 'flax-inception[gcs]'."
        )
    return epath.Path(path)


def objects(folder: epath.Path) -> Any:
    """A bucket's folder, as TensorStore's key-value store."""
    import tensorstore as ts

    bucket, _, prefix = f"{folder}/".removeprefix("gs://").partition("/")
    return ts.KvStore.open({"driver": "gcs", "bucket": bucket, "path": prefix}).result()


def names(folder: epath.Path) -> set[str]:
    """What `folder` holds, without unfinished folders. A missing folder holds nothing."""
    if is_local(folder):
        found = {path.name for path in Path(folder).iterdir()} if folder.is_dir() else set()
    else:
        found = {key.partition("/")[0] for key in _keys(folder)}
    return found - unfinished(folder)


def unfinished(folder: epath.Path) -> set[str]:
    """The folders in `folder` that were being written or deleted when their process ended."""
    if not is_local(folder):
        parts = (key.partition("/") for key in _keys(folder))
        return {name for name, _, rest in parts if rest == UNFINISHED}
    return {  # a copy of a bucket has its markers too
        path.name
        for path in (Path(folder).iterdir() if folder.is_dir() else ())
        if re.fullmatch(rf"\d+(\.\w+)?{DRAFT}(-\d+)?", path.name)
        or os.path.lexists(path / UNFINISHED)
    }


def write_whole(path: epath.Path, content: bytes) -> None:
    """Replace a file in one go. In a bucket, every write is like that."""
    if is_local(path):
        with replacing(path) as draft:
            draft.write_bytes(content)
    else:
        _put(path, content)


def remove_file(path: epath.Path) -> None:
    if is_local(path):
        path.unlink()
    else:
        _put(path, None)


@contextmanager
def reading_folder(folder: epath.Path, only: tuple[str, ...]) -> Iterator[Path]:
    """`folder` on this machine: itself, or a temporary copy of what starts with `only`."""
    if is_local(folder):
        yield Path(folder)
        return
    with TemporaryDirectory() as copy:
        for key, content in _contents(folder, only):
            Path(copy, key).parent.mkdir(parents=True, exist_ok=True)
            Path(copy, key).write_bytes(content)
        yield Path(copy)


@contextmanager
def creating_folder(folder: epath.Path) -> Iterator[Path]:
    """An empty folder on this machine, which becomes `folder` if the block ends well."""
    if is_local(folder):
        draft = Path(f"{folder}{DRAFT}")
        draft.mkdir(parents=True)
        try:
            yield draft
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return
    with TemporaryDirectory() as scratch:
        yield Path(scratch)
        files = (file for file in Path(scratch).rglob("*") if file.is_file())
        _upload(folder, ((f.relative_to(scratch).as_posix(), f.read_bytes()) for f in files))


def remove_folder(folder: epath.Path) -> None:
    if is_local(folder):
        shutil.rmtree(folder if DRAFT in folder.name else Path(folder).rename(f"{folder}{DRAFT}"))
        return
    if UNFINISHED not in (keys := _keys(folder)):
        _put(folder / UNFINISHED, b"")
    for key in [*(key for key in keys if key != UNFINISHED), UNFINISHED]:
        _put(folder / key, None)


def move_folder(source: epath.Path, target: epath.Path) -> None:
    if is_local(source):
        target.parent.mkdir(exist_ok=True)
        shutil.move(source, target)
    else:
        _upload(target, _contents(source))
        remove_folder(source)


@contextmanager
def writing_to(folder: epath.Path) -> Iterator[None]:
    """Turn a failure to write into a message that says what is safe."""
    try:
        _check_guards(folder)
        yield
    except UserError:
        raise
    except (OSError, ValueError) as error:
        raise UserError(
            f"Could not write to {folder}: {brief(root_cause(error))}. "
            "Its complete checkpoints are intact. "
            "If the disk is full, free some space; the same command then resumes."
        ) from error


def root_cause(error: BaseException) -> BaseException:
    """The error at the bottom, and the system's own if there was one."""
    while error.__cause__:
        error = error.__cause__
    # TensorStore raises a long ValueError, with the system's error number somewhere in it.
    number = re.search(r"os_error_code='(\d+)'", str(error))
    return OSError(int(number[1]), os.strerror(int(number[1]))) if number else error


def brief(cause: BaseException) -> str:
    """Its message, without the pages of settings that TensorStore appends."""
    text = getattr(cause, "strerror", None) or re.split(r" \[[\w ]+='", str(cause))[0]
    return text.rstrip(".") or type(cause).__name__


def _keys(folder: epath.Path) -> list[str]:
    """The files under a bucket's folder. Some tools add an empty object for each subfolder."""
    keys = map(bytes.decode, objects(folder).list().result())
    return [key for key in keys if not {"", ".", ".."} & set(key.split("/"))]


def _contents(folder: epath.Path, only: tuple[str, ...] = ("",)) -> Iterator[tuple[str, bytes]]:
    store = objects(folder)
    return ((key, store.read(key).result().value) for key in _keys(folder) if key.startswith(only))


def _upload(folder: epath.Path, files: Iterator[tuple[str, bytes]]) -> None:
    _put(folder / UNFINISHED, b"")
    for key, content in files:
        _put(folder / key, content)
    _put(folder / UNFINISHED, None)


def _put(path: epath.Path, content: bytes | None) -> None:
    """Write an object, or delete it."""
    _check_guards(path)
    objects(path.parent).write(path.name, content).result()


def _check_guards(path: epath.Path) -> None:
    for folder in (path, *path.parents):
        if guard := guards.get(folder):
            guard()
