"""What DATA can name."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import UserError
from .dataset import Dataset
from .folders import read_folder
from .idx import holds_idx, read_idx
from .sources import Noise, Pictures
from .tfds import read_tfds


def open_dataset(data: str | os.PathLike | Dataset) -> Dataset:
    """`digits`, `synthetic`, `tfds:NAME`, a folder of class folders, or a folder of IDX files."""
    if isinstance(data, Dataset):
        return data
    if data == "digits":
        return _digits()
    if data == "synthetic":
        classes = [str(number) for number in range(1000)]
        return Dataset.of(classes, Noise(12_800, 1000, 0), Noise(256, 1000, 1), b"synthetic")
    if isinstance(data, str) and data.startswith("tfds:"):
        return read_tfds(data.removeprefix("tfds:"))
    folder = Path(data).expanduser()
    if not data or not folder.is_dir():
        raise UserError(
            f"'{data}' is not a folder. Data is digits, synthetic, tfds:NAME or a folder."
        )
    return read_idx(folder) if holds_idx(folder) else read_folder(folder)


def _digits() -> Dataset:
    """The UCI handwritten digits. `digits/README.md` credits them."""
    rows = np.loadtxt(Path(__file__).parent / "digits" / "digits.csv.gz", delimiter=",")
    images = np.rint(rows[:, :64] * 255 / 16).astype(np.uint8).reshape(-1, 8, 8, 1)
    digits = Dataset.of("0123456789", Pictures(images, rows[:, 64]), None, b"digits")
    return replace(digits, whole=None)  # its fifth is the data set's own, for `evaluate` too
