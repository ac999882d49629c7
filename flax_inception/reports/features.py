"""The file that `embed` writes: each picture's path and features, as NumPy's .npz or as CSV."""

import shutil
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ..weights.atomic import replacing
from .text import FEATURES, csv_rows

VERSION = 1
Rows = Iterable[tuple[str, np.ndarray]]


def write_features(path: Path, rows: Rows) -> int:
    """Write one or more rows as they come, and count them."""
    return (_write_csv if path.suffix.lower() == ".csv" else _write_npz)(path, rows)


def _write_csv(path: Path, rows: Rows) -> int:
    count = 0
    with csv_rows(path, FEATURES) as write:
        for count, (name, features) in enumerate(rows, start=1):
            if count == 1:
                write(["path", *(f"feature_{number}" for number in range(len(features)))])
            write([name, *features])
    return count


def _write_npz(path: Path, rows: Rows) -> int:
    """An array's header states its length, so the features wait on disk until that is known."""
    names = []
    with replacing(path, _is_our_npz) as draft, draft.with_suffix(".rows").open("w+b") as waiting:
        for name, features in rows:
            names.append(name)
            waiting.write(features.astype("<f4").tobytes())
        with draft.open("wb") as file:
            np.savez(file, version=VERSION, paths=names)
        header = {"descr": "<f4", "fortran_order": False, "shape": (len(names), len(features))}
        with (
            zipfile.ZipFile(draft, "a") as archive,
            archive.open("features.npy", "w", force_zip64=True) as member,
        ):
            np.lib.format.write_array_header_1_0(member, header)
            waiting.seek(0)
            shutil.copyfileobj(waiting, member)
    return len(names)


def _is_our_npz(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return archive.namelist() == ["version.npy", "paths.npy", "features.npy"]
