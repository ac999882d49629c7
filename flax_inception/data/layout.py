"""The classes and splits of a folder of images, as its names tell them."""

import csv
import os
import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from ..errors import UserError
from . import archives
from .archives import HELD_OUT, TRAIN, contents, split_name, unwrapped
from .listing import Folder, list_once

LABEL_FILE = "val_annotations.txt"  # Tiny ImageNet's: a file's name, its class and a box a line

Files = dict[str, list[str]]  # by class


@dataclass(frozen=True)
class Split:
    root: Path  # holds the class folders
    paths: list[str]
    labels: list[int]


@dataclass(frozen=True)
class Layout:
    classes: tuple[str, ...]
    train: Split
    held_out: Split | None


def find_layout(folder: str | os.PathLike) -> Layout:
    """Class folders, either directly in `folder` or in its `train` and its `val` or `test`."""
    path = Path(folder)
    train, candidates = _find_splits(Folder(str(path) if path.parts else ""))
    train = unwrapped(train)
    if not _is_labelled(train):
        raise UserError(
            f"{Path(train.path)} has no class folders with images in them. Put each class in a "
            f"folder of its own, as in {Path(train.path, 'cat', '1.jpg')}."
        )
    roots = [train, _held_out(candidates, train)] if candidates else [train]
    files = _list(roots)
    classes = tuple(sorted(files[0]))
    if unknown := sorted(set(files[-1]) - set(classes)):
        raise UserError(
            f"{roots[-1].path} has classes that {train.path} lacks: {', '.join(unknown)}. "
            "Give each class the same folder name in both."
        )
    # A held-out split that only links to training images is none.
    splits = [_split(root, own, classes) for root, own in zip(roots, files, strict=True) if own]
    return Layout(classes, splits[0], splits[1] if splits[1:] else None)


def _find_splits(folder: Folder) -> tuple[Folder, list[Folder]]:
    """The folder to train on, and those that could be held out, the best first."""
    trains, held_out = _named(folder, TRAIN), _named(folder, HELD_OUT)
    if trains and (trains[0].name.lower() in TRAIN or len(trains) == 1):
        dataset = _dataset(trains[0])
        if partners := [split for split in held_out if _dataset(split) == dataset]:
            return _sole(trains[0], trains), [_sole(split, held_out) for split in partners]
    inside = contents(folder)
    if inside and all(child.name.lower() in TRAIN + HELD_OUT for child in inside):
        return _find_splits(_sole(min(inside, key=_preference), inside))
    if len(inside) == 1 and unwrapped(folder) is not folder:
        return _find_splits(inside[0])
    for child in inside:
        if _looks_like_a_split(child):
            kind = "training" if child in trains else "held-out"
            raise UserError(
                f"{child.path} looks like a {kind} split, but {Path(folder.path)} has no pair of "
                f"folders called train and val (or test). Rename the splits, or name {child.path} "
                "as the data. If it is a class, put one of its images directly in it."
            )
    _check_holds_classes(folder, inside)
    return folder, []


def _check_holds_classes(folder: Folder, inside: list[Folder]) -> None:
    """A whole data set beside other folders would pass for a class, and so would its versions."""
    below = [set() if f.has_own_images else {c.name for c in f.folders} for f in inside]
    shared = set.intersection(*below) if below[1:] else set()
    # A class's own subfolders are few, or are numbered, as years and cameras are.
    versions = sum(not re.search(r"\d$", name) for name in shared) > max(len(inside), 4)
    for child, names in zip(inside, below, strict=True):
        splits = [split for split in _named(child, TRAIN) if split.name not in shared]
        if names and (versions or any(map(_looks_like_a_split, splits))):
            raise UserError(
                f"{child.path} looks like a whole data set, and not like a class of "
                f"{Path(folder.path)}. Name it as the data. If it is a class, put one of its "
                "images directly in it."
            )


def _named(folder: Folder, words: tuple[str, ...]) -> list[Folder]:
    named = [child for child in folder.folders if (n := split_name(child)) and n.word in words]
    return sorted(named, key=_preference)


def _dataset(split: Folder) -> str | None:
    name = split_name(split)
    return name.dataset if name else None


def _preference(split: Folder) -> tuple[bool, int]:
    name, words = split_name(split), TRAIN + HELD_OUT
    return split.name.lower() not in words, words.index(name.word) if name else len(words)


def _sole(split: Folder, siblings: list[Folder]) -> Folder:
    """`Train` and `train` may be copies of each other, and nothing else."""
    same, *others = (other for other in siblings if other.name.lower() == split.name.lower())
    for other in others:
        if archives.relative_files(other) != archives.relative_files(same):
            raise UserError(
                f"{same.path} and {other.path} name the same split, but hold different images. "
                "Merge them, or move one away."
            )
    return [same, *others][-1]


def _looks_like_a_split(folder: Folder) -> bool:
    """`train` beside `dev` would pass for two classes. Beside `bus` and `car`, it is one."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", folder.name).lower())
    named = {word.removesuffix("set") for word in words} & {*TRAIN, *HELD_OUT}
    return bool(named) and not folder.has_own_images and len(contents(unwrapped(folder))) > 1


def _held_out(candidates: list[Folder], train: Folder) -> Folder:
    classes = {_class_name(folder.name) for folder in contents(train)}
    for split in candidates:
        inner = split
        while len(inside := contents(inner)) == 1 and _class_name(inside[0].name) not in classes:
            inner = inside[0]
        if len(inside) == 1 or _is_labelled(inner):
            return inner
        if _is_labelled(split := unwrapped(split)):
            return split
    raise UserError(
        f"The images in {candidates[0].path} are not in class folders, so they cannot be scored. "
        f"Sort them into some, or name {train.path} as the data, to hold out a fifth of that."
    )


def _is_labelled(root: Folder) -> bool:
    _check_readable(root)
    inside = contents(root)
    if len(inside) == 1 and archives.names_no_class(inside[0]):
        return _has_label_file(root)
    return bool(inside) or _has_label_file(root)


def _has_label_file(root: Folder) -> bool:
    """Unless someone has since sorted the images into class folders."""
    unsorted = all(archives.names_no_class(folder) for folder in contents(root))
    return unsorted and Path(root.path, LABEL_FILE).is_file()


def _check_readable(folder: Folder) -> None:
    if folder.entries and folder.error:
        raise UserError(
            f"Cannot list {Path(folder.path)}: {folder.error.strerror}. "
            "Make it readable, or move it away."
        )


def _list(roots: list[Folder]) -> list[Files]:
    """All splits at once, so that no link puts a file into two of them."""
    groups = [[root] if _has_label_file(root) else contents(root) for root in roots]
    listings = iter(list_once([f for group in groups for f in group], archives.is_annotation))
    splits: list[Files] = [defaultdict(list) for _ in roots]
    for root, group, files in zip(roots, groups, splits, strict=True):
        for folder in group:
            _check_readable(folder)
            paths = next(listings)
            if folder is root:
                files.update(_read_labels(Path(root.path, LABEL_FILE), paths))
            elif paths:
                files[_class_name(folder.name)] += paths
    return splits


def _read_labels(table: Path, paths: list[str]) -> Files:
    lines = table.read_text("utf-8-sig", "replace").splitlines()
    rows = csv.reader(lines, csv.excel_tab)
    labels = {row[0].strip(): row[1].strip() for row in rows if len(row) > 1}
    files: Files = defaultdict(list)
    for path in paths:
        if not (label := labels.get(Path(path).name)):
            raise UserError(
                f"{table} gives no class for {path}. It must be UTF-8 text, with a line for each "
                "image: its name, a tab and its class."
            )
        files[_class_name(label)].append(path)
    return files


def _class_name(name: str) -> str:
    """With accents composed: macOS and Linux spell them differently."""
    return unicodedata.normalize("NFC", name)


def _split(root: Folder, files: Files, classes: tuple[str, ...]) -> Split:
    paths = [path for name in classes for path in files.get(name, ())]
    labels = [label for label, name in enumerate(classes) for _ in files.get(name, ())]
    return Split(Path(root.path), paths, labels)
