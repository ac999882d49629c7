"""MNIST's IDX files, gzipped or not, as Fashion-MNIST and its other successors use them too."""

import gzip
import re
import zlib
from pathlib import Path

import numpy as np

from ..errors import UserError
from .dataset import Dataset
from .sources import Pictures

NAME = re.compile(
    r"(?!\.).*?(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(\.gz)?", re.IGNORECASE
)
# IDX files hold no class names, and Fashion-MNIST's even have MNIST's file names. It is known by
# the CRC-32 of its test labels.
CLASS_NAMES = {
    0x242BC73F: (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    )
}


def holds_idx(folder: Path) -> bool:
    return bool(_files(folder))


def read_idx(folder: Path) -> Dataset:
    """The `train` pair of files, and the `t10k` or `test` pair. One pair alone is split."""
    files = _files(folder)
    sources = []
    for split in ("train", "test"):
        paths = [files[split, kind] for kind in ("images", "labels") if (split, kind) in files]
        if len(paths) == 1:
            raise UserError(f"{paths[0]} lacks its partner: each split needs images and labels.")
        if paths:
            images, labels = _array(paths[0], 3), _array(paths[1], 1)
            if len(images) != len(labels):
                raise UserError(
                    f"{paths[0]} has {len(images)} images, but {paths[1]} {len(labels)} labels."
                )
            sources.append(Pictures(images[..., None], labels))
    numbers = range(max(int(source.labels.max()) for source in sources) + 1)
    classes = CLASS_NAMES.get(zlib.crc32(labels.data)) or [str(number) for number in numbers]
    return Dataset(tuple(classes), sources[0], sources[1] if sources[1:] else None)


def _files(folder: Path) -> dict[tuple[str, str], Path]:
    """By split and kind. Of a file and its gzipped copy, the first is taken."""
    files: dict[tuple[str, str], Path] = {}
    for path in sorted(folder.iterdir()):
        if (match := NAME.fullmatch(path.name)) and path.is_file():
            split = "train" if match[1].lower() == "train" else "test"
            first = files.setdefault((split, match[2].lower()), path)
            if not first.name.startswith(path.name[: match.end(2)]):
                raise UserError(f"{first} and {path} are of two data sets. Keep one in the folder.")
    return files


def _array(path: Path, dimensions: int) -> np.ndarray:
    data = path.read_bytes()
    try:
        # By content: browsers unpack such a download and keep its name.
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        if data[:4] != bytes([0, 0, 8, dimensions]):
            raise ValueError(f"its header is not that of {dimensions}-dimensional unsigned bytes")
        shape = np.frombuffer(data, ">u4", dimensions, offset=4)
        if not shape.all():
            raise ValueError("it is empty")
        return np.frombuffer(data, np.uint8, offset=4 + 4 * dimensions).reshape(shape)
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path} is no whole IDX file ({error}). Fetch it again.") from None
