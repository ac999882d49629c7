"""What DATA can name."""

import os
from pathlib import Path

import numpy as np

from ..errors import UserError
from .arrays import Arrays, read_arrays
from .dataset import HELD_OUT, Dataset
from .idx import holds_idx, read_idx
from .layout import find_layout
from .sources import Files, Noise, Pictures
from .splits import shuffled_ranks, split
from .table import TABLE_SUFFIXES, read_table
from .tfds import read_tfds

Data = str | os.PathLike[str] | Arrays | Dataset


def open_dataset(data: Data) -> Dataset:
    """Open labelled images, as `train` and `evaluate` do.

    Args:
        data: `digits`, `synthetic`, `tfds:NAME`, a folder of class folders or of IDX files, a CSV
            file of paths and labels, or a pair of uint8 images and their labels. Two such pairs
            are the training and the held-out split.

    Returns:
        A data set with `classes`, `train` and `held_out`.

    Example:
        fi.open_dataset("labels.csv").classes
    """
    if isinstance(data, Dataset):
        return data
    if isinstance(data, tuple | list):
        return read_arrays(data)
    if not isinstance(data, str | os.PathLike):
        raise UserError(
            f"data must be a name, a path or a pair (images, labels), not a {type(data).__name__}."
        )
    if data == "digits":
        return _digits()
    if data == "synthetic":
        return Dataset(tuple(map(str, range(1000))), Noise(12_800, 1000, 0), Noise(256, 1000, 1))
    if isinstance(data, str) and data.startswith("tfds:"):
        return read_tfds(data.removeprefix("tfds:"))
    folder = Path(data).expanduser()
    if folder.suffix.lower() in TABLE_SUFFIXES and folder.is_file():
        return read_table(folder)
    if not data or not folder.is_dir():
        raise UserError(
            f"'{data}' is not a folder or a CSV file. "
            "Data is one of those, or digits, synthetic or tfds:NAME."
        )
    return read_idx(folder) if holds_idx(folder) else _read_folder(folder)


def _read_folder(folder: Path) -> Dataset:
    layout = find_layout(folder)
    parts = (part for part in (layout.train, layout.held_out) if part is not None)
    train, *test = (Files(part.root, part.paths, part.labels) for part in parts)
    return Dataset(layout.classes, train, test[0] if test else None, numbered=False)


def _digits() -> Dataset:
    """The UCI handwritten digits, with a fixed fifth held out. `digits/README.md` credits them."""
    rows = np.loadtxt(Path(__file__).parent / "digits" / "digits.csv.gz", delimiter=",")
    images = np.rint(rows[:, :64] * 255 / 16).astype(np.uint8).reshape(-1, 8, 8, 1)
    digits = Pictures(images, rows[:, 64])
    train, test = split(digits, HELD_OUT, shuffled_ranks(len(digits)), digits.labels)
    return Dataset(tuple("0123456789"), train, test)
