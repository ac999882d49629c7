"""Taking a run folder: for one run, and for one job at a time."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import filelock
from etils import epath
from flax.traverse_util import flatten_dict

from ..errors import UserError
from ..weights import run
from ..weights.atomic import replacing
from . import hosts

METRICS, EVENTS, REPORT = "metrics.jsonl", "tensorboard", "report.html"
FINGERPRINTS = {  # what it means when one differs
    "data": "other data (if an image was added, removed or renamed, even a bad one, undo that)",
    "weights": "other weights",
}


def write_whole(path: epath.Path, content: bytes) -> None:
    """Replace a file in one go. In a bucket, every write is like that."""
    if run.is_local(path):
        with replacing(path) as draft:
            draft.write_bytes(content)
    else:
        path.write_bytes(content)


def recorded_run(folder: epath.Path) -> run.Description | None:
    """The run in `folder`, if it got as far as a checkpoint and so has work to protect."""
    if not (folder / run.DESCRIPTION).exists():
        return None
    description = run.read_description(folder)
    return None if run.newest_step(folder) is None else description


@contextmanager
def claimed(folder: epath.Path, description: run.Description) -> Iterator[None]:
    """Hold `folder` for the described run, which is new or the one that the folder has."""
    with ExitStack() as held:
        if hosts.is_first():
            _refuse_foreign_files(folder)
            with run.writing_to(folder):
                folder.mkdir(parents=True, exist_ok=True)
                if run.is_local(folder):
                    held.enter_context(_lock(folder))
                if recorded_run(folder) is None:
                    write_whole(folder / run.DESCRIPTION, description.to_json().encode())
        hosts.wait_for_all()
        if not (folder / run.DESCRIPTION).exists():
            raise UserError(f"This host cannot see {folder}. Use a folder that all hosts share.")
        if changes := _differences(run.read_description(folder), description):
            raise UserError(
                f"{folder} holds a run with other settings: {'; '.join(changes)}. "
                "Repeat its settings to resume it, or choose another --out."
            )
        yield


def _lock(folder: epath.Path) -> Any:
    try:  # The system lets go of the lock when the process ends, however it ends.
        return filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(
            f"Another process is training in {folder}. Wait for it, or choose another --out."
        ) from None


def _refuse_foreign_files(folder: epath.Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Choose a folder for --out.")
    if not (folder / run.DESCRIPTION).exists():
        for name in (run.CHECKPOINTS, METRICS, EVENTS, REPORT):
            if (folder / name).exists():
                raise UserError(f"{folder} holds {name} but no run. Choose another --out.")


def _differences(recorded: run.Description, wanted: run.Description) -> list[str]:
    def settings(description: run.Description) -> dict[str, Any]:
        fields = json.loads(description.to_json())
        del fields["labels"]  # the data's fingerprint covers them
        del fields["settings"]["requested_batch"]
        return flatten_dict(fields.pop("settings") | fields.pop("options") | fields, sep=".")

    there, here = settings(recorded), settings(wanted)
    return [
        FINGERPRINTS.get(name, f"{name} is {there.get(name)} there and {here.get(name)} here")
        for name in there | here
        if there.get(name) != here.get(name)
    ]
