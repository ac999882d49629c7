"""Folders of image files, with a folder for each class."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import UserError
from .dataset import Dataset
from .sources import Pictures

# HEIC cannot be decoded. It is listed so that an iPhone's photos are named, not passed over.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif"),
)
LITTER = {  # and all that starts with a dot
    *("__MACOSX", "__pycache__", "@eaDir"),
    *("$RECYCLE.BIN", "System Volume Information", "lost+found"),  # at the top of a drive
}
TRAIN = ("train", "training")
HELD_OUT = ("val", "valid", "validation", "test", "testing")  # in order of preference


def image_files(folder: str | os.PathLike, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Every image in the folder and below it, in sorted order. Links are followed."""
    real = os.path.realpath(folder)
    above = above or tuple(map(str, (Path(folder).parent / "_").resolve().parents))
    if real in above and Path(folder).is_symlink():  # a link back up would never end
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from image_files(entry.path, (*above, real))
        elif entry.name.lower().endswith(SUFFIXES):
            yield entry.path


def read_folder(folder: Path) -> Dataset:
    """Class folders, either directly in `folder` or in its `train` and its `val` or `test`."""
    train, held_out = _find_splits(folder)
    splits = [_classes(path) for path in (train, held_out) if path]
    if not splits[0]:
        raise UserError(
            f"{train} has no class folders with images in them. "
            f"Put each class in a folder of its own, as in {train / 'cat' / '1.jpg'}."
        )
    if not splits[-1]:
        raise UserError(
            f"The images in {held_out} are not in class folders, so they cannot be scored. "
            f"Sort them into some, or name {train} as the data, to hold out a fifth of that."
        )
    if unknown := sorted(set(splits[-1]) - set(splits[0])):
        raise UserError(
            f"{held_out} has classes that {train} lacks: {', '.join(unknown)}. "
            "Give each class the same folder name in both."
        )
    labels = {name: label for label, name in enumerate(sorted(splits[0]))}
    sources, identity = [], bytearray()
    for root, split in zip((train, held_out or train), splits, strict=False):
        paths = [file for name in sorted(split) for file in split[name]]
        numbers = [labels[name] for name in sorted(split) for _ in split[name]]
        hashes = _hashes(root, paths)
        sources.append(Pictures(paths, numbers, hashes))
        identity += hashes.tobytes() + _sample(paths)
    dataset = Dataset.of(
        list(labels), sources[0], sources[1] if held_out else None, bytes(identity)
    )
    return replace(dataset, numbered=False)


def _find_splits(folder: Path) -> tuple[Path, Path | None]:
    """Where the class folders are: for training, and held out. Few folders are looked into."""
    inside = {name.lower(): path for name, path in _folders(folder).items()}
    train, held_out = (
        next((inside[name] for name in names if name in inside and _has_images(inside[name])), None)
        for names in (TRAIN, HELD_OUT)
    )
    if train and held_out:
        return train, held_out
    # Beside `bus` and `car`, a folder called `train` is a class.
    if any(_has_images(path) for name, path in inside.items() if name not in TRAIN + HELD_OUT):
        _refuse_unknown_splits(folder, inside.values())
        return folder, None
    return train or held_out or folder, None


def _refuse_unknown_splits(folder: Path, inside: Iterable[Path]) -> None:
    """`train` and `dev`, or `seg_train` and `seg_test`, would pass for two classes."""
    for path in inside:
        words = re.findall("[a-z]+", path.name.lower())
        if not set(words) & {*TRAIN, "trainset"} or len(_classes(path)) < 2:
            continue
        if not any(entry.name.lower().endswith(SUFFIXES) for entry in _entries(path)):
            raise UserError(
                f"{path} looks like a training split, but {folder} has no pair of folders called "
                f"train and val (or test). Rename the splits, or name {path} as the data. "
                "If it is a class, put one of its images directly in it."
            )


def _hashes(root: Path, paths: list[str]) -> np.ndarray:
    """A number for each path below `root`, which is the same in any place and on any system."""
    start, digests = len(str(root / "_")) - 1, bytearray()  # the root `.` is not spelled out
    for path in paths:
        name = unicodedata.normalize("NFC", path[start:].replace(os.sep, "/"))
        digests += hashlib.sha256(name.encode(errors="surrogatepass")).digest()[:8]
    return np.frombuffer(digests, "<u8")


def _sample(paths: list[str]) -> bytes:
    """The start of a few files: two folders of `cat/1.jpg`, `cat/2.jpg`... differ only inside."""
    starts = []
    for path in paths[:: -(-len(paths) // 16)]:
        with suppress(OSError), Path(path).open("rb") as file:
            starts.append(file.read(65_536))
    return b"".join(starts)


def _entries(folder: str | os.PathLike) -> list[os.DirEntry]:
    entries = os.scandir(os.fspath(folder))
    kept = (entry for entry in entries if entry.name[0] != "." and entry.name not in LITTER)
    return sorted(kept, key=lambda entry: entry.name)


def _folders(folder: Path) -> dict[str, Path]:
    """By name, with accents composed: macOS and Linux spell them differently."""
    return {
        unicodedata.normalize("NFC", entry.name): Path(entry.path)
        for entry in _entries(folder)
        if entry.is_dir()
    }


def _has_images(folder: Path) -> bool:
    return any(image_files(folder))


def _classes(folder: Path) -> dict[str, list[str]]:
    """The images of each folder inside that has any."""
    listings = {name: list(image_files(path)) for name, path in _folders(folder).items()}
    return {name: files for name, files in listings.items() if files}
