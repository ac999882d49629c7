"""Taking a run folder for one run, and finding where that run goes on."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from etils import epath
from flax.traverse_util import flatten_dict

from ..errors import UserError
from ..weights import checkpoints, run, storage
from ..weights.checkpoints import CHECKPOINTS, DESCRIPTION, Checkpoint
from . import hosts
from .lock import locked

METRICS, EVENTS, REPORT = "metrics.jsonl", "tensorboard", "report.html"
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
def claimed(folder: epath.Path, description: run.Description) -> Iterator[None]:
    """Hold `folder` for the described run, which is new or the one that the folder has."""
    with ExitStack() as held:
        with _together(folder):
            if hosts.is_first():
                _refuse_foreign_files(folder)
                with storage.writing_to(folder):
                    held.enter_context(locked(folder))
                    if recorded_run(folder) is None:
                        run.write_description(folder, description)
        with _together(folder):
            if not storage.exists(folder / DESCRIPTION):
                raise UserError(
                    f"This host cannot see {folder}. Use a folder that all hosts share."
                )
            if changes := _differences(run.read_description(folder, provenance=False), description):
                raise UserError(
                    f"{folder} holds a run with other settings: {'; '.join(changes)}. "
                    "Repeat its settings to resume it, or choose another --out."
                )
        yield


def resume_point(folder: epath.Path, warn: Callable[[str], None]) -> Checkpoint | None:
    """The newest sound checkpoint. Every host calls this, and gets the first host's choice."""
    with _together(folder):
        chosen = checkpoints.recover(folder, warn) if hosts.is_first() else None
    high, low = hosts.largest(*divmod(chosen.step + 1 if chosen else 0, 2**16))  # as float32
    step = int(high) * 2**16 + int(low) - 1
    with _together(folder):
        return chosen or (checkpoints.read_step(folder, step) if step >= 0 else None)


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
        fields["settings"].pop("requested_batch", None)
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
