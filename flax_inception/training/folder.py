"""Taking a run folder for one run, and finding where that run goes on."""

import os
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from etils import epath
from flax.traverse_util import flatten_dict

from ..errors import UserError
from ..models import create, describe
from ..runtime.cache import leave_unshared_cache
from ..weights import checkpoints, run, storage
from ..weights.checkpoints import CHECKPOINTS, DESCRIPTION, Checkpoint
from . import hosts
from .lock import locked
from .settings import DEFAULTS

METRICS, EVENTS, REPORT = "metrics.jsonl", "tensorboard", "report.html"
LENGTH = ("epochs", "steps")
NFS_SECONDS = 70.0
OTHER_DATA = {  # what it means in each format when the data's fingerprint differs
    1: "if an image was added, removed or renamed, even a bad one, undo that",
    2: "if an image was added, removed, edited or moved to another class, undo that",
}


def recorded_run(folder: epath.Path) -> run.Description | None:
    """The run in `folder`, if it got as far as a checkpoint and so has work to protect."""
    if not storage.exists(folder / DESCRIPTION):
        return None
    if checkpoints.steps(folder):
        return run.read_description(folder)
    run.read_description(folder, provenance=False)  # or it is another program's
    if strange := [name for name in storage.names(folder / CHECKPOINTS) if name[0] != "."]:
        raise UserError(
            f"{folder / CHECKPOINTS} holds {min(strange)}, and no checkpoint that can be resumed. "
            "Name each checkpoint by its step alone, or choose another --out."
        )
    return None


@contextmanager
def claimed(
    folder: epath.Path,
    description: run.Description,
    extends: Callable[[run.Description], bool] = lambda recorded: False,
) -> Iterator[None]:
    """Hold `folder` for the described run, which is new or the one that the folder has.

    If it `extends` that one, and only their lengths differ, its length is recorded."""
    leave_unshared_cache()  # the job may have been joined without `hosts.join`
    with ExitStack() as held:
        written = 0
        with _together(folder):
            if hosts.is_first():
                _refuse_foreign_files(folder)
                with storage.writing_to(folder):
                    held.enter_context(locked(folder))
                    if (recorded := recorded_run(folder)) is None:
                        run.write_description(folder, description)
                    elif extends(recorded):
                        length = {name: description.settings[name] for name in LENGTH}
                        longer = replace(recorded, settings=recorded.settings | length)
                        if not _differences(longer, description):
                            run.change_settings(folder, length)
                written = _checksum(folder / DESCRIPTION)
        written = _from_first_host(written)
        with _together(folder):
            _wait_to_see(folder, lambda: _checksum(folder / DESCRIPTION) == written)
            if changes := _differences(run.read_description(folder, provenance=False), description):
                raise UserError(
                    f"{folder} holds a run with other settings: {'; '.join(changes)}. "
                    "Repeat its settings to resume it, or choose another --out. "
                    "Once it has finished, it can be given more epochs."
                )
        yield


def resume_point(folder: epath.Path, warn: Callable[[str], None]) -> Checkpoint | None:
    """The newest sound checkpoint. Every host calls this, and gets the first host's choice."""
    with _together(folder):
        chosen = checkpoints.recover(folder, warn) if hosts.is_first() else None
    step = _from_first_host(chosen.step + 1 if chosen else 0) - 1
    with _together(folder):
        if chosen or step < 0:
            return chosen
        _wait_to_see(folder / CHECKPOINTS, lambda: step in checkpoints.steps(folder))
        return checkpoints.read_step(folder, step)


def _from_first_host(number: int) -> int:
    """A number below 2**32, for which the other hosts pass 0."""
    high, low = hosts.largest(*divmod(number, 2**16))  # as float32
    return int(high) * 2**16 + int(low)


def _checksum(file: epath.Path) -> int:
    return zlib.crc32(storage.read_whole(file) or b"")


def _wait_to_see(folder: epath.Path, visible: Callable[[], bool]) -> None:
    """Wait for what the first host has written in `folder`.

    NFS caches look-ups, even failed ones, for up to a minute. Opening a directory usually has it
    ask the server at once.
    """
    deadline = time.monotonic() + NFS_SECONDS
    while True:
        if storage.is_local(folder):
            for directory in (*reversed(Path(folder).parents), folder):
                with suppress(OSError):
                    os.scandir(directory).close()
        with suppress(UserError):  # a stale file handle
            if visible():
                return
        if time.monotonic() > deadline:
            visible()  # a lasting failure to read names its own cause
            raise UserError(f"This host cannot see {folder}. Use a folder that all hosts share.")
        time.sleep(NFS_SECONDS / 100)


@contextmanager
def _together(folder: epath.Path) -> Iterator[None]:
    """The hosts leave the block together, and all with an error if one has a refusal."""
    try:
        yield
    except UserError:
        hosts.largest(1)
        raise
    if hosts.largest(0)[0]:
        raise UserError(f"Another host of this job cannot use {folder}. Its message says why.")


def _refuse_foreign_files(folder: epath.Path) -> None:
    if storage.is_local(folder) and folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Choose a folder for --out.")
    if not storage.exists(folder / DESCRIPTION):
        for name in (CHECKPOINTS, run.PROVENANCE, METRICS, EVENTS, REPORT):
            if storage.exists(folder / name):
                raise UserError(f"{folder} holds {name} but no run. Choose another --out.")


def _differences(recorded: run.Description, wanted: run.Description) -> list[str]:
    def settings(description: run.Description) -> dict[str, Any]:
        fields = description.to_json()
        del fields["format"], fields["labels"]  # the data's fingerprint covers the labels
        for name in ("requested_batch", "asked"):
            fields["settings"].pop(name, None)
        if description.format == 1 and fields["settings"].get("backbone_factor") is None:
            fields["settings"]["backbone_factor"] = DEFAULTS["backbone_factor"]
        if architecture := description.architecture:  # an option newer than the run has its default
            fields["options"] = describe(create(architecture))[1] | fields["options"]
        return flatten_dict(fields.pop("settings") | fields.pop("options") | fields, sep=".")

    there, here = settings(recorded), settings(wanted)
    fingerprints = {
        "data": f"other data ({OTHER_DATA[recorded.format]})",
        "weights": "other weights",
    }
    return [
        fingerprints.get(name, f"{name} is {there.get(name)} there and {here.get(name)} here")
        for name in there | here
        if there.get(name) != here.get(name)
    ]
