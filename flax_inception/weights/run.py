"""The run folder: `run.json`, which describes the run, and the model in one of its checkpoints."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from etils import epath

from ..data.preprocessing import Preprocessing
from ..data.provenance import Provenance
from ..errors import UserError
from ..runtime import check_not_forked
from .checkpoints import CHECKPOINTS, DESCRIPTION, FORMAT, DamagedCheckpoint, read_checkpoint, steps
from .checksums import checked_json, with_checksum
from .storage import exists, locate, read_whole, write_whole
from .stored import StoredModel, preprocessing_from_json, preprocessing_to_json

PROVENANCE = "trained_on.json"  # apart from `run.json`, since it has a digest for each image


@dataclass(frozen=True)
class Description:
    """What a run is. `settings` is all else that decides the result of training."""

    architecture: str | None
    options: dict[str, Any]
    preprocessing: Preprocessing
    labels: tuple[str, ...]
    settings: dict[str, Any]
    trained_on: Provenance = field(default_factory=Provenance)
    format: int = FORMAT
    # Where the data and the starting weights lay at the start. Both may move, so it is only a note.
    origin: dict[str, str | None] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """The fields of `run.json` that a resumed run must repeat."""
        fields = {
            "format": self.format,
            "architecture": self.architecture,
            "options": self.options,
            "preprocessing": preprocessing_to_json(self.preprocessing),
            "labels": self.labels,
            "settings": self.settings,
        }
        return json.loads(json.dumps(fields))

    def with_variables(self, variables: dict[str, Any]) -> StoredModel:
        parts = self.architecture, self.options, variables, self.preprocessing, self.labels
        return StoredModel(*parts, trained_on=self.trained_on)


def is_run(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a run folder, or one checkpoint inside one."""
    return exists(_split(path)[0] / DESCRIPTION)


def read_run(path: str | os.PathLike[str]) -> StoredModel:
    """The newest model in the folder `RUN`, or the one in `RUN/checkpoints/STEP`."""
    check_not_forked()  # TensorStore would abort
    folder, step = _split(path)
    description, saved = read_description(folder), steps(folder)
    if step is None and not saved:
        raise UserError(f"{folder} has no checkpoint yet. Run its training command again.")
    step = saved[0] if step is None else step
    try:
        return description.with_variables(read_checkpoint(folder, step, "model"))
    except DamagedCheckpoint as error:
        remedy = "The run has no other that opens. Restore it from a copy."
        for other in (other for other in saved if other != step):
            with suppress(DamagedCheckpoint):
                read_checkpoint(folder, other, "model")
                remedy = f"The newest that opens is {folder / CHECKPOINTS / str(other)}: name that."
                break
        raise UserError(f"{error} {remedy}") from error


def write_description(folder: epath.Path, description: Description) -> None:
    """`run.json` comes first, since it is what marks the folder as ours."""
    provenance = json.dumps(description.trained_on.to_json()).encode()
    digest = hashlib.sha256(provenance).hexdigest()
    fields = description.to_json() | {"origin": description.origin, "trained_on": digest}
    write_whole(folder / DESCRIPTION, json.dumps(with_checksum(fields), indent=2).encode())
    write_whole(folder / PROVENANCE, provenance)


def change_settings(folder: epath.Path, changes: dict[str, Any]) -> None:
    """Rewrite `run.json`. It keeps its first checksum, by which its checkpoints name it."""
    file = folder / DESCRIPTION
    with checked_json(read_whole(file) or b"", str(file), "format", FORMAT) as fields:
        fields.setdefault("began_as", with_checksum(fields)["checksum"])
        fields["settings"] |= changes
    write_whole(file, json.dumps(with_checksum(fields), indent=2).encode())


def read_description(folder: epath.Path, *, provenance: bool = True) -> Description:
    """Without `provenance`, it reads `run.json` alone, and `trained_on` is empty."""
    file = folder / DESCRIPTION
    with checked_json(read_whole(file) or b"", str(file), "format", FORMAT) as fields:
        description = Description(
            _typed(fields, "architecture", str | None),
            _typed(fields, "options", dict),
            preprocessing_from_json(_typed(fields, "preprocessing", dict)),
            tuple(_typed(fields, "labels", list)),
            _typed(fields, "settings", dict),
            format=fields["format"],
            origin=dict(fields.get("origin", {})),
        )
        if not all(isinstance(label, str) for label in description.labels):
            raise TypeError("a label is not a string")
        if description.format == 1:  # no checksum vouches for its fields
            for name in ("batch_size", "requested_batch"):
                _typed(description.settings, name, int)
            trained_on = _typed(description.settings, "data", str | None)
        else:
            trained_on = _read_provenance(folder, fields["trained_on"]) if provenance else None
        return replace(description, trained_on=Provenance.from_json(trained_on))


def _read_provenance(folder: epath.Path, expected: str) -> dict[str, Any]:
    file = folder / PROVENANCE
    content = read_whole(file) or b""
    if hashlib.sha256(content).hexdigest() != expected:
        raise UserError(
            f"{file} is missing or damaged: it does not match its checksum in {DESCRIPTION}. "
            "Restore it from a copy of the run."
        )
    return json.loads(content)


def _typed(fields: dict[str, Any], name: str, kind: Any) -> Any:
    if not isinstance(fields[name], kind):
        raise TypeError(f"{name} cannot be of type {type(fields[name]).__name__}")
    return fields[name]


def _split(path: str | os.PathLike[str]) -> tuple[epath.Path, int | None]:
    located = locate(path)
    run = located.parent.parent
    if located.parent.name == CHECKPOINTS and located.name.isdecimal() and is_run(run):
        return run, int(located.name)
    return located, None
