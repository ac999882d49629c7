"""Images and labels that are already in memory."""

import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

from ..errors import UserError
from .dataset import Dataset
from .images import decode
from .sources import Pictures

Arrays = tuple[Any, Any]  # (images, labels), or two such pairs: for training, and held out


def read_arrays(data: Arrays) -> Dataset:
    if len(data) != 2:
        raise UserError(f"Data in memory is a pair (images, labels), not {len(data)} items.")
    nested = all(isinstance(part, tuple) and len(part) == 2 for part in data)
    pairs = [(_images(x), _labels(y)) for x, y in (data if nested else [data])]
    for images, labels in pairs:
        if len(images) != len(labels) or not labels:
            raise UserError(
                f"There are {len(images):,} images and {len(labels):,} labels. "
                "Give some images, and one label for each."
            )
    classes = classes_of(*(labels for _, labels in pairs))
    train, *test = (Pictures(images, indices_in(classes, labels)) for images, labels in pairs)
    return Dataset(classes, train, test[0] if test else None, numbered=are_indices(classes))


def classes_of(train: Iterable[str], held_out: Iterable[str] = ()) -> tuple[str, ...]:
    """The distinct labels, in the order of their values if all are whole numbers."""
    names = sorted(set(train))
    if unknown := sorted(set(held_out) - set(names)):
        raise UserError(
            f"The held-out images have the class {unknown[0]!r}, and no training image does. "
            "Give each class the same label in both."
        )
    numbers = all(name.removeprefix("-").isdecimal() for name in names)
    return tuple(sorted(names, key=int) if numbers else names)


def indices_in(classes: tuple[str, ...], labels: Iterable[str]) -> list[int]:
    index = {name: place for place, name in enumerate(classes)}
    return [index[label] for label in labels]


def are_indices(classes: tuple[str, ...]) -> bool:
    return classes == tuple(map(str, range(len(classes))))


def _images(images: Any) -> np.ndarray:
    """A copy, since the caller may refill theirs. A memory map stays on disk."""
    wanted = "Images in memory are one uint8 array of [N, H, W, C], or of [N, H, W] if grey"
    if isinstance(images, list | tuple):  # a palette's indices, or CMYK, would pass for pixels
        images = [decode(each) if isinstance(each, Image.Image) else each for each in images]
    try:
        array = images if isinstance(images, np.memmap) else np.array(np.asarray(images))
    except ValueError as error:
        raise UserError(f"{wanted}. Resize these to one shape, or save them as files.") from error
    if array.dtype != np.uint8 or array.ndim not in (3, 4) or 0 in array.shape[1:]:
        raise UserError(
            f"{wanted}, not {array.dtype.name} of {list(array.shape)}. "
            "Pixels run from 0 to 255, and paths go in a CSV file."
        )
    if array.ndim == 4 and array.shape[1] <= 4 < array.shape[3]:
        raise UserError(
            f"Images of shape {array.shape} are channels-first (NCHW). "
            "Put the channels last: np.moveaxis(images, 1, -1)."
        )
    return array if array.ndim == 4 else array[..., None]


def _labels(labels: Any) -> list[str]:
    try:
        array = np.asarray(labels)
    except ValueError as error:
        raise UserError("These labels are lists. An image has one number or name.") from error
    if array.ndim == 0 or array.shape[1:] not in [(), (1,)]:
        raise UserError(
            f"Labels are one number or name for each image, not an array of {list(array.shape)}. "
            "For one-hot labels, pass labels.argmax(1)."
        )
    return [_name(row, label) for row, label in enumerate(array.reshape(-1).tolist())]


def _name(row: int, label: Any) -> str:
    if isinstance(label, float) and label.is_integer():
        return str(int(label))
    if not isinstance(label, str | int | np.integer) or label == "":
        raise UserError(f"Label {row} is {label!r}. A label is a whole number or a name.")
    return unicodedata.normalize("NFC", str(label))
