"""The names of a head's classes, from whatever holds them."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import Any

from ..errors import UserError

Labels = Iterable[Any] | Mapping[Any, Any] | str | os.PathLike[str]

# The entries in which checkpoints and configs name their classes. Those with indices come first.
ENTRIES = (
    *("class_to_idx", "idx_to_class", "id2label", "label2id"),
    *("class2idx", "idx2class", "label_to_idx", "idx_to_label", "label2idx", "idx2label"),
    *("classes", "class_names", "label_names", "class_labels", "categories"),
)
TRAINING_SPLIT = re.compile(r"(.*[ _-])?train(ing)?([ _-]?(set|data|images))?", re.IGNORECASE)


class ClassNumbers(tuple[str, ...]):
    """`0`, `1`, ... in place of names that nobody has stated. They are never matched as names."""

    @classmethod
    def up_to(cls, count: int) -> "ClassNumbers":
        return cls(map(str, range(count)))


def as_labels(given: Labels) -> tuple[str, ...]:
    """Names in the head's order: from a sequence, a map to or from indices, a file or a folder."""
    if isinstance(given, ClassNumbers):
        return given
    if isinstance(given, str | os.PathLike):
        return _read(Path(given).expanduser())
    if isinstance(given, Mapping):
        return _by_index(given)
    if not isinstance(given, Iterable) or isinstance(given, bytes | set | frozenset):
        raise UserError(
            "labels must be in the order of the head: a list, a class_to_idx mapping, a file or a "
            f"folder of classes, not a {type(given).__name__}."
        )
    return tuple(map(str, given.tolist() if hasattr(given, "tolist") else given))


def for_head(labels: tuple[str, ...], logits: int) -> tuple[str, ...]:
    """One logit answers no or yes. Where only the yes has a name, the no gets one."""
    if logits == len(labels) == 1:
        numbers = isinstance(labels, ClassNumbers)
        return ClassNumbers.up_to(2) if numbers else (f"not {labels[0]}", labels[0])
    return labels


def labels_among(entries: Mapping[str, Any], classes: int = 0) -> tuple[str, ...] | None:
    """The names that a checkpoint's or a config's entries declare."""
    for value in (entries[name] for name in ENTRIES if name in entries):
        if not (isinstance(value, list | tuple | Mapping) or getattr(value, "ndim", 0) == 1):
            continue  # such as a number of classes
        with suppress(UserError):  # such as a count of images for each class
            labels = as_labels(value)
            if labels != tuple(f"LABEL_{i}" for i in range(len(labels))):  # Hugging Face's filler
                return labels
    names = entries.get("labels")  # which may also be the examples' targets
    if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
        return tuple(names) if 0 < len(set(names)) == len(names) == classes else None
    return None


def _by_index(mapping: Mapping[Any, Any]) -> tuple[str, ...]:
    indices = [str(index) for index in range(len(mapping))]
    # Keras's imagenet_class_index.json gives a WordNet id, then the name.
    pairs = [(key, x[-1] if x and isinstance(x, list) else x) for key, x in mapping.items()]
    readings = [pairs, [(index, name) for name, index in pairs]]
    if any(isinstance(key, str) and isinstance(value, Integral) for key, value in pairs):
        del readings[0]  # a class_to_idx, although its names may be digits
    for reading in readings:
        names = {str(index): str(name) for index, name in reading}
        if names.keys() == set(indices):
            return tuple(names[index] for index in indices)
    raise UserError(
        f"A mapping of {len(mapping)} labels must pair each name with one of the head's indices, "
        f"0 to {len(mapping) - 1}."
    )


def _read(path: Path) -> tuple[str, ...]:
    if os.path.isdir(path):  # noqa: PTH112 (Path's raises on a name that is too long)
        return _class_folders(path)
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))  # UTF-8, 16 or 32, with or without a BOM
    except OSError as error:
        raise UserError(
            f"Cannot read labels from {str(path)!r}: {error.strerror}. Name a file with a label a "
            "line, or a folder of class folders. In Python, names go in a list."
        ) from error
    except UnicodeDecodeError as error:
        raise UserError(f"Cannot read labels from {path}: save it as UTF-8 text.") from error
    if path.suffix.lower() == ".json" or text.lstrip().startswith(("{", '["', "[\n", "[\r")):
        return _from_json(text, path)
    names = [line.strip() for line in text.strip().splitlines()]
    if "" in names:
        raise UserError(
            f"{path} has an empty line after {names[names.index('') - 1]!r}. Remove it."
        )
    return tuple(names)


def _from_json(text: str, path: Path) -> tuple[str, ...]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise UserError(f"Cannot read labels from {path}: it is not JSON ({error}).") from error
    if isinstance(value, dict):
        return (
            labels_among(value)
            or labels_among({"classes": value.get("labels")})
            or _by_index(value)
        )
    if not isinstance(value, list) or any(isinstance(name, dict | list) for name in value):
        raise UserError(f"{path} must hold a list of names, or a map between names and indices.")
    return as_labels(value)


def _class_folders(folder: Path) -> tuple[str, ...]:
    """As torchvision's ImageFolder numbers them: by code point, so that `10` comes before `2`."""
    names = sorted(
        entry.name
        for entry in folder.iterdir()
        if entry.is_dir() and not entry.name.startswith((".", "__MACOSX"))
    )
    if not names:
        raise UserError(f"{folder} has no class folders to take labels from.")
    splits = [name for name in names if TRAINING_SPLIT.fullmatch(name)]
    # CIFAR-100 has a class called train, which holds pictures and no folders.
    if splits and any(entry.is_dir() for entry in (folder / splits[0]).glob("[!.]*")):
        return _class_folders(folder / splits[0])
    return _class_folders(folder / names[0]) if len(names) == 1 else tuple(names)
