"""A run's checkpoints: `model`, as inference takes it, and `state`, which resumes training.

Both are trees of host arrays, so they open on any devices. `checksums.json` ties them to their run
and their step. Only what passes that check is ever deleted.
"""

import json
import re
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jax
from etils import epath

from ..errors import UserError
from . import storage
from .checksums import checked_json, checksum, with_checksum
from .trees import COMMITTED, is_damage, read_tree, write_tree

FORMAT = 2
DESCRIPTION, CHECKPOINTS, DAMAGED = "run.json", "checkpoints", "damaged"
ITEMS, CHECKSUMS = ("model", "state"), "checksums.json"
CONTENTS = {*ITEMS, CHECKSUMS, COMMITTED, "metrics", "_CHECKPOINT_METADATA", ".DS_Store"}
NEW = ".replacement"  # a checkpoint's suffix until the one that it replaces has gone
NEWEST_KEPT = 3

Tree = dict[str, Any]


class Checkpoint(NamedTuple):
    step: int
    model: Tree
    state: Tree
    top1: float | None = None  # None if it was not evaluated


class DamagedCheckpoint(UserError):
    """Its files are wrong or missing, so that reading it again would not help."""


def steps(folder: epath.Path) -> list[int]:
    """The steps of the checkpoints that were written to the end, newest first."""
    names = (name.removesuffix(NEW) for name in storage.names(folder / CHECKPOINTS))
    return sorted(
        {int(name) for name in names if re.fullmatch("0|[1-9][0-9]*", name)}, reverse=True
    )


def newest_step(folder: epath.Path) -> int | None:
    return max(steps(folder), default=None)


def read_checkpoint(folder: epath.Path, step: int, item: str) -> Tree:
    """The `model` or the `state` of a checkpoint, checked against its checksum."""
    return _read(folder, step, (item,))[item]


def read_step(folder: epath.Path, step: int) -> Checkpoint:
    return Checkpoint(step, **_read(folder, step, ITEMS))


def recover(folder: epath.Path, warn: Callable[[str], None]) -> Checkpoint | None:
    """The newest sound checkpoint, if there are any. The damaged ones after it are set aside."""
    damaged: dict[int, DamagedCheckpoint] = {}
    for step in steps(folder):
        try:
            checkpoint = read_step(folder, step)
        except DamagedCheckpoint as error:
            damaged[step] = error
            continue
        with storage.writing_to(folder):
            for later, damage in damaged.items():
                warn(f"{damage} It is now in {_set_aside(folder, later)}.")
        return checkpoint
    if damaged:
        raise UserError(
            f"{folder} has no sound checkpoint. {damaged[max(damaged)]} "
            "Restore the run from a copy, or choose another --out."
        )
    return None


def _set_aside(folder: epath.Path, step: int) -> epath.Path:
    target = storage.unused(folder / DAMAGED / str(step))
    storage.move_folder(_path(folder, step), target)
    return target


def _path(folder: epath.Path, step: int) -> epath.Path:
    names = storage.names(folder / CHECKPOINTS)
    replaced = f"{step}{NEW}" in names and str(step) not in names
    return folder / CHECKPOINTS / f"{step}{NEW if replaced else ''}"


def _run_of(folder: epath.Path) -> tuple[int, str | None]:
    """The format of the run, and the checksum by which its checkpoints name it."""
    if (text := storage.read_whole(folder / DESCRIPTION)) is None:
        return FORMAT, None
    with checked_json(text, str(folder / DESCRIPTION), "format", FORMAT) as fields:
        return fields["format"], fields.get("began_as") or with_checksum(fields)["checksum"]


def _read(folder: epath.Path, step: int, items: tuple[str, ...]) -> dict[str, Any]:
    """The items, and `top1` unless format 1 has lost it."""
    (version, run), path = _run_of(folder), _path(folder, step)
    fetched = False  # a bucket's failures say nothing about its files
    try:
        with storage.reading_folder(path, only=(*items, CHECKSUMS, "metrics")) as local:
            fetched = True
            trees = {item: read_tree(local / item) for item in items}
            if version == 1 and not (local / CHECKSUMS).exists():
                return trees | _format_1_score(local)
            return trees | {"top1": _checked_top1(local, run, step, trees)}
    except Exception as error:  # Orbax may wrap any failure in a bare Exception
        cause = error if isinstance(error, UserError) else storage.root_cause(error)
        said = storage.brief(cause)
        if fetched and is_damage(cause):
            message = f"The checkpoint {path} is missing or damaged: {said}."
            raise DamagedCheckpoint(message) from error
        raise UserError(f"Cannot read the checkpoint {path}: {said}.") from error


def _checked_top1(path: Path, run: str | None, step: int, trees: dict[str, Tree]) -> float | None:
    if not (path / CHECKSUMS).exists():
        raise UserError(f"it has no {CHECKSUMS}")
    with checked_json((path / CHECKSUMS).read_bytes(), CHECKSUMS, "format", FORMAT) as recorded:
        if recorded["run"] != run:
            raise UserError("it belongs to another run")
        if recorded["step"] != step:
            raise UserError(f"it belongs to step {recorded['step']}")
        for item, tree in trees.items():
            if checksum(tree) != recorded[item]:
                raise UserError(f"its {item} does not match its checksum")
        return recorded["top1"]


def _format_1_score(path: Path) -> dict[str, float | None]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        top1 = json.loads((path / "metrics" / "metrics").read_bytes())["top1"]
        return {"top1": None if top1 is None else float(top1)}
    return {}


class CheckpointWriter:
    """Saves in the background, and keeps the newest few and the best.

    Every host has the same arrays, so only the first writes, and none waits for another.
    """

    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder
        self._threads = ThreadPoolExecutor(2, "checkpoints")
        self._saving: Future[None] | None = None
        if jax.process_index() == 0:
            with storage.writing_to(folder):
                self._tidy()
                self._run = _run_of(folder)[1]
                self._scores = self._threads.submit(self._sound_scores, steps(folder))

    def save(self, step: int, model: Tree, state: Tree, top1: float | None) -> None:
        """The arrays are the writer's from now on."""
        self._wait()
        if jax.process_index() == 0:
            checkpoint = Checkpoint(int(step), model, state, None if top1 is None else float(top1))
            self._saving = self._threads.submit(self._save, checkpoint)

    def check(self) -> None:
        """Report a failed save or a lost lease, without waiting for a save that is running."""
        with storage.writing_to(self.folder):
            if self._saving and self._saving.done():
                self._wait()

    def close(self) -> None:
        try:
            self._wait()
        finally:
            self._threads.shutdown(wait=False)

    def _wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _tidy(self) -> None:
        """Finish what a killed job left half done."""
        parent = self.folder / CHECKPOINTS
        for name in storage.unfinished(parent):
            storage.remove_folder(parent / name)
        names = storage.names(parent)
        for step in (step for step in steps(self.folder) if f"{step}{NEW}" in names):
            if str(step) in names:
                _remove_if_ours(parent / f"{step}{NEW}")
            else:
                storage.move_folder(parent / f"{step}{NEW}", parent / str(step))

    def _sound_scores(self, earlier: list[int]) -> dict[int, float | None]:
        """The accuracy of each checkpoint that is known to be sound and this run's."""
        scores = {}
        for step in earlier:
            with suppress(UserError, KeyError):  # one that has lost its score may be the best
                scores[step] = _read(self.folder, step, ITEMS)["top1"]
        return scores

    def _save(self, checkpoint: Checkpoint) -> None:
        step = checkpoint.step
        path, new = (self.folder / CHECKPOINTS / f"{step}{suffix}" for suffix in ("", NEW))
        with storage.writing_to(self.folder):
            if step in steps(self.folder):
                self._write(new, checkpoint)
                if not (step in self._scores.result() and _remove_if_ours(path)):
                    _set_aside(self.folder, step)
                storage.move_folder(new, path)
            else:
                self._write(path, checkpoint)
            self._scores.result()[step] = checkpoint.top1
            self._prune(self._scores.result())

    def _write(self, path: epath.Path, checkpoint: Checkpoint) -> None:
        step, model, state, top1 = checkpoint
        fields = {"format": FORMAT, "run": self._run, "step": step, "top1": top1}
        with storage.creating_folder(path) as draft, ThreadPoolExecutor(1) as meanwhile:
            checksums = meanwhile.map(checksum, (model, state))
            for item, tree in zip(ITEMS, (model, state), strict=True):
                write_tree(draft / item, tree)
            fields |= zip(ITEMS, checksums, strict=True)
            (draft / CHECKSUMS).write_text(json.dumps(with_checksum(fields), indent=2))
            (draft / COMMITTED).touch()

    def _prune(self, scores: dict[int, float | None]) -> None:
        evaluated = [(top1, step) for step, top1 in scores.items() if top1 is not None]
        best = max(evaluated)[1] if evaluated else None
        for step in sorted(scores)[:-NEWEST_KEPT]:
            if step != best:
                _remove_if_ours(self.folder / CHECKPOINTS / str(step))
                del scores[step]


def _remove_if_ours(path: epath.Path) -> bool:
    """Delete a checkpoint, unless the user has put something in it, or linked to it."""
    contents = storage.names(path)
    linked = storage.is_local(path) and Path(path).is_symlink()
    if ours := bool(contents) and contents <= CONTENTS and not linked:
        storage.remove_folder(path)
    return ours
