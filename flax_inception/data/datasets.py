"""What DATA can name."""

import os
from pathlib import Path

import numpy as np

from ..errors import UserError
from .dataset import HELD_OUT, Dataset
from .idx import holds_idx, read_idx
from .layout import find_layout
from .sources import Files, Noise, Pictures
from .splits import shuffled_ranks, split
from .tfds import read_tfds


def open_dataset(data: str | os.PathLike | Dataset) -> Dataset:
    """`digits`, `synthetic`, `tfds:NAME`, a folder of class folders, or a folder of IDX files."""
    if isinstance(data, Dataset):
        return data
    if data == "digits":
        return _digits()
    if data == "synthetic":
        return Dataset(tuple(map(str, range(1000))), Noise(12_800, 1000, 0), Noise(256, 1000, 1))
    if isinstance(data, str) and data.startswith("tfds:"):
        return read_tfds(data.removeprefix("tfds:"))
    folder = Path(data).expanduser()
    if not data or not folder.is_dir():
        raise UserError(
            f"'{data}' is not a folder. Data is digits, synthetic, tfds:NAME or a folder."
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
