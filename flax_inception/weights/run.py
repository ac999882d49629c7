"""The run folder: `run.json`, which describes the run, and its Orbax checkpoints.

A checkpoint holds `model`, the variables as inference takes them, and `state`, which resumes
training. Both are host arrays, so they open on any devices.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from typing import Any

from etils import epath

from ..data.preprocessing import Preprocessing
from ..errors import UserError
from .stored import StoredModel, from_json

FORMAT = 1
DESCRIPTION, CHECKPOINTS = "run.json", "checkpoints"
NEWEST_KEPT = 3
# How TensorStore's message starts when a file is missing, cut short or overwritten.
DAMAGE = ("NOT_FOUND", "OUT_OF_RANGE", "DATA_LOSS", "FAILED_PRECONDITION")


@dataclass(frozen=True)
class Description:
    """What `run.json` holds. `settings` is all else that decides the result of training."""

    architecture: str | None
    options: dict[str, Any]
    preprocessing: Preprocessing
    labels: tuple[str, ...]
    settings: dict[str, Any]

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=2)

    def with_variables(self, variables: dict[str, Any]) -> StoredModel:
        parts = self.architecture, self.options, variables, self.preprocessing, self.labels
        return StoredModel(*parts, trained_on=self.settings["data"])


def is_local(path: str | os.PathLike[str]) -> bool:
    return "://" not in os.fspath(path)


def locate(path: str | os.PathLike[str]) -> epath.Path:
    """A local or `gs://` path in the absolute form that Orbax needs."""
    if is_local(path):
        return epath.Path(path).expanduser().resolve()
    if not (os.fspath(path).startswith("gs://") and find_spec("gcsfs")):
        raise UserError(
            f"Cannot open {path}. A run folder is local, or starts with gs:// and needs "
            "pip install 'flax-inception[gcs]'."
        )
    return epath.Path(path)


def is_run(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a run folder, or one checkpoint inside one."""
    return (_split(path)[0] / DESCRIPTION).exists()


def read_run(path: str | os.PathLike[str]) -> StoredModel:
    """The newest model in the folder `RUN`, or the one in `RUN/checkpoints/STEP`."""
    folder, step = _split(path)
    description = read_description(folder)
    if step is None:
        step = newest_step(folder)
    if step is None:
        raise UserError(f"{folder} has no checkpoint yet. Run its training command again.")
    return description.with_variables(read_checkpoint(folder, step, "model"))


def read_description(folder: epath.Path) -> Description:
    file = folder / DESCRIPTION
    return from_json(Description, file.read_bytes(), str(file), "format", FORMAT)


def newest_step(folder: epath.Path) -> int | None:
    """The step of the newest complete checkpoint."""
    import orbax.checkpoint as ocp  # slow to import, and `is_run` must be quick

    if not (folder / CHECKPOINTS).exists():
        return None
    return max(ocp.utils.checkpoint_steps(folder / CHECKPOINTS), default=None)


def read_checkpoint(folder: epath.Path, step: int, item: str) -> dict[str, Any]:
    """The `model` or the `state` of a checkpoint, as a tree of numpy arrays."""
    import orbax.checkpoint as ocp

    checkpoint = folder / CHECKPOINTS / str(step)
    try:
        list((checkpoint / item).iterdir())  # Orbax would call a forbidden folder missing
        with ocp.PyTreeCheckpointer() as reader:
            return reader.restore(checkpoint / item)
    except Exception as error:  # Orbax may wrap a storage failure in a bare Exception
        cause = _cause(error)
        if not _is_damage(cause):
            raise UserError(f"Cannot read the checkpoint {checkpoint}: {_brief(cause)}.") from error
        raise UserError(
            f"The checkpoint {checkpoint} is missing or damaged: {_brief(cause)}. "
            "Remove its folder to fall back on the one before it."
        ) from error


class CheckpointWriter:
    """Saves in the background, and keeps the newest few and the best. Every host must take part.

    A checkpoint gets its name only when it is complete, and older ones go only after that.
    """

    def __init__(self, folder: epath.Path) -> None:
        import orbax.checkpoint as ocp

        policies = ocp.checkpoint_managers
        best = policies.BestN(get_metric_fn=_rank, n=1, keep_checkpoints_without_metrics=False)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy(
                [policies.LatestN(NEWEST_KEPT), best]
            ),
            best_fn=_rank,
            cleanup_tmp_directories=True,
        )
        self.folder = folder
        self._manager = ocp.CheckpointManager(folder / CHECKPOINTS, options=options)

    def save(
        self, step: int, model: Mapping[str, Any], state: Mapping[str, Any], top1: float | None
    ) -> None:
        import orbax.checkpoint as ocp

        items = ocp.args.Composite(
            model=ocp.args.PyTreeSave(model), state=ocp.args.PyTreeSave(state)
        )
        with writing_to(self.folder):
            self._manager.save(step, args=items, metrics={"top1": top1}, force=True)

    def check(self) -> None:
        """Report a failure of the save that runs in the background, without waiting for it."""
        with writing_to(self.folder):
            if not self._manager.is_saving_in_progress():
                self._manager.wait_until_finished()  # `check_for_errors` would miss it

    def close(self) -> None:
        with writing_to(self.folder):
            self._manager.close()


@contextmanager
def writing_to(folder: epath.Path) -> Iterator[None]:
    """Turn a failure to write into a message that says what is safe."""
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError) as error:
        raise UserError(
            f"Could not write to {folder}: {_brief(_cause(error))}. "
            "Its complete checkpoints are intact. "
            "If the disk is full, free some space; the same command then resumes."
        ) from error


def _cause(error: BaseException) -> BaseException:
    """The error at the bottom, and the system's own if there was one."""
    while error.__cause__:
        error = error.__cause__
    # TensorStore raises a long ValueError, with the system's error number somewhere in it.
    number = re.search(r"os_error_code='(\d+)'", str(error))
    return OSError(int(number[1]), os.strerror(int(number[1]))) if number else error


def _is_damage(cause: BaseException) -> bool:
    lost = isinstance(cause, FileNotFoundError | json.JSONDecodeError | UnicodeDecodeError)
    return lost or str(cause).startswith(DAMAGE)


def _brief(cause: BaseException) -> str:
    """Its message, without the pages of settings that TensorStore appends."""
    text = getattr(cause, "strerror", None) or re.split(r" \[[\w ]+='", str(cause))[0]
    return text.rstrip(".") or type(cause).__name__


def _rank(metrics: Mapping[str, float | None]) -> float:
    """Checkpoints rank by held-out accuracy, and those that were not evaluated come last."""
    return -1.0 if (top1 := metrics["top1"]) is None else top1


def _split(path: str | os.PathLike[str]) -> tuple[epath.Path, int | None]:
    located = locate(path)
    run = located.parent.parent
    if located.parent.name == CHECKPOINTS and located.name.isdecimal() and is_run(run):
        return run, int(located.name)
    return located, None
