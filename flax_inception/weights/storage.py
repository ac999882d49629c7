"""Files and folders, on a disk or in a bucket. A folder appears and goes all at once.

A disk does that by renaming a draft. A bucket cannot rename, so there a folder holds a marker for
as long as it is being written or deleted. TensorStore is its only client here: it
caches no listings, takes no name for a pattern, and needs no permission on the bucket itself.
"""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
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
    if not os.fspath(path).startswith("gs://"):
        raise UserError(f"Cannot open {path}. A run folder is local, or starts with gs://.")
    return epath.Path(path)


def objects(folder: epath.Path) -> Any:
    """A bucket's folder, as TensorStore's key-value store."""
    import tensorstore as ts

    bucket, _, prefix = f"{folder}/".removeprefix("gs://").partition("/")
    return ts.KvStore.open({"driver": "gcs", "bucket": bucket, "path": prefix}).result()


def exists(path: epath.Path) -> bool:
    if is_local(path):
        return path.exists()
    if read_whole(path) is None:
        return bool(_keys(path))
    if path.name not in _keys(path.parent):  # TensorStore takes a refused listing for an empty one
        raise UserError(f"Cannot list {path.parent}. That needs storage.objects.list.")
    return True


def names(folder: epath.Path) -> set[str]:
    """What `folder` holds, without unfinished folders. A missing folder holds nothing."""
    return {name for name, finished in _listing(folder).items() if finished}


def unfinished(folder: epath.Path) -> set[str]:
    """The folders in `folder` that were being written or deleted when their process ended."""
    return {name for name, finished in _listing(folder).items() if not finished}


def unused(path: epath.Path) -> epath.Path:
    """`path`, with a number after it if it is taken."""
    candidates = (path.parent / f"{path.name}-{n}" if n > 1 else path for n in count(1))
    return next(candidate for candidate in candidates if not exists(candidate))


def read_whole(path: epath.Path) -> bytes | None:
    """A file's content, or None if there is no such file."""
    with _reading(path):
        if is_local(path):
            return path.read_bytes() if path.exists() else None
        found = objects(path.parent).read(path.name).result()
        return found.value if found.state == "value" else None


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
        keys = [key for key in _keys(folder) if key.startswith(only)]
        for key, content in _contents(folder, keys):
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
    else:
        _delete(folder, _keys(folder))


def move_folder(source: epath.Path, target: epath.Path) -> None:
    if is_local(source):
        target.parent.mkdir(exist_ok=True)
        shutil.move(source, target)
    else:
        keys = _keys(source)
        _upload(target, _contents(source, keys))
        _delete(source, keys)


@contextmanager
def writing_to(folder: epath.Path) -> Iterator[None]:
    """Turn a failure to write into a message that says what is safe."""
    try:
        _check_guards(folder)
        yield
    except UserError:
        raise
    except (OSError, ValueError) as error:
        remedy = (
            "Grant roles/storage.objectAdmin on the bucket"
            if "PERMISSION_DENIED" in str(error) and not is_local(folder)
            else "If the disk is full, free some space"
        )
        raise UserError(
            f"Could not write to {folder}: {brief(root_cause(error))}. "
            f"Its complete checkpoints are intact. {remedy}; the same command then resumes."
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


@contextmanager
def _reading(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {brief(root_cause(error))}.") from error


def _listing(folder: epath.Path) -> dict[str, bool]:
    """Whether each entry is finished. Drafts and markers are copied between disks and buckets."""
    if is_local(folder):
        with _reading(folder):
            paths = list(Path(folder).iterdir()) if folder.is_dir() else []
        marked = {path.name: os.path.lexists(path / UNFINISHED) for path in paths}
    else:
        keys = set(_keys(folder))
        entries = {key.partition("/")[0] for key in keys}
        marked = {name: f"{name}/{UNFINISHED}" in keys for name in entries}
    draft = re.compile(rf"\d+(\.replacement)?{DRAFT}(-\d+)?")
    return {name: not (marked[name] or draft.fullmatch(name)) for name in marked}


def _keys(folder: epath.Path) -> list[str]:
    """The files under a bucket's folder. Some tools add an empty object for each subfolder."""
    with _reading(folder):
        keys = map(bytes.decode, objects(folder).list().result())
    return [key for key in keys if not {"", ".", ".."} & set(key.split("/"))]


def _contents(folder: epath.Path, keys: list[str]) -> Iterator[tuple[str, bytes]]:
    store = objects(folder)
    return ((key, store.read(key).result().value) for key in keys)


def _upload(folder: epath.Path, files: Iterator[tuple[str, bytes]]) -> None:
    _put(folder / UNFINISHED, b"")
    for key, content in files:
        _put(folder / key, content)
    _put(folder / UNFINISHED, None)


def _delete(folder: epath.Path, keys: list[str]) -> None:
    _put(folder / UNFINISHED, b"")
    for key in [*(key for key in keys if key != UNFINISHED), UNFINISHED]:
        _put(folder / key, None)


def _put(path: epath.Path, content: bytes | None) -> None:
    """Write an object, or delete it."""
    _check_guards(path)
    objects(path.parent).write(path.name, content).result()


def _check_guards(path: epath.Path) -> None:
    for folder in (path, *path.parents):
        if guard := guards.get(folder):
            guard()
