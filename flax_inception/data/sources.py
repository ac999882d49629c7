"""Labelled pictures that can be read in any order."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from ..errors import UserError
from .augmentation import Augmentation
from .digests import digest, file_digest, file_digests
from .images import Picture, Shrink, decode
from .preprocessing import Preprocessing
from .provenance import DIGEST


class Source(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> tuple[Picture, int]:
        """An example, not yet decoded, and its label."""

    @property
    @abstractmethod
    def digests(self) -> np.ndarray:
        """A number for each example's content."""

    @property
    def in_memory(self) -> bool:
        """Whether a copy of this source would copy its images. If so, no worker process gets it."""
        return True

    def name(self, index: int) -> str:
        """What messages and reports call an example."""
        return f"image {index}"

    def picture(
        self, index: int, shrink: Shrink | None = None, white: float | None = None
    ) -> Image.Image:
        return decode(self[index][0], shrink, white)

    def strata(self) -> np.ndarray:
        """The groups that a split keeps in proportion: the labels, where they are at hand."""
        return np.zeros(len(self), int)

    def ready(
        self, indices: np.ndarray, preprocessing: Preprocessing, augmentation: Augmentation
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Training crops and their labels in one copy, if they need no work picture by picture."""
        return None

    def in_fixed_order(self) -> "Source":
        """The examples in an order that no file's name decides."""
        return self


class Subset(Source):
    def __init__(self, whole: Source, rows: np.ndarray) -> None:
        self.whole, self.rows = whole, rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Picture, int]:
        return self.whole[int(self.rows[index])]

    @cached_property
    def digests(self) -> np.ndarray:
        return self.whole.digests[self.rows]

    @property
    def in_memory(self) -> bool:
        return self.whole.in_memory

    def name(self, index: int) -> str:
        return self.whole.name(int(self.rows[index]))

    def strata(self) -> np.ndarray:
        return self.whole.strata()[self.rows]

    def ready(
        self, indices: np.ndarray, preprocessing: Preprocessing, augmentation: Augmentation
    ) -> tuple[np.ndarray, np.ndarray] | None:
        return self.whole.ready(self.rows[indices], preprocessing, augmentation)


class Pictures(Source):
    """A list of paths or images, or one uint8 [N, H, W, C] array. Without labels, all are 0."""

    def __init__(
        self,
        pictures: Sequence[Picture] | np.ndarray,
        labels: Sequence[int] | np.ndarray | None = None,
    ) -> None:
        if isinstance(pictures, np.ndarray) and pictures.dtype != np.uint8:
            raise UserError(f"An array of images must be uint8, not {pictures.dtype}.")
        self.pictures = pictures
        self.labels = np.asarray(np.zeros(len(pictures)) if labels is None else labels, np.int32)

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, index: int) -> tuple[Picture, int]:
        return self.pictures[index], int(self.labels[index])

    @cached_property
    def digests(self) -> np.ndarray:
        return np.array(list(map(_digest, self.pictures)), DIGEST)

    @cached_property
    def in_memory(self) -> bool:
        return not all(isinstance(picture, (str, os.PathLike)) for picture in self.pictures)

    def name(self, index: int) -> str:
        picture = self.pictures[index]
        return os.fspath(picture) if isinstance(picture, str | os.PathLike) else super().name(index)

    def strata(self) -> np.ndarray:
        return self.labels

    def ready(
        self, indices: np.ndarray, preprocessing: Preprocessing, augmentation: Augmentation
    ) -> tuple[np.ndarray, np.ndarray] | None:
        if (
            isinstance(self.pictures, np.ndarray)
            and self.pictures.shape[1:] == preprocessing.shape
            and preprocessing.short_side == preprocessing.size
            and not (augmentation.crops_at_random or augmentation.photometric)
        ):
            return self.pictures[indices], self.labels[indices]
        return None


class Files(Pictures):
    """The labelled image files below `root`."""

    def __init__(self, root: Path, paths: list[str], labels: Sequence[int]) -> None:
        super().__init__(paths, labels)
        self.root, self.paths = root, paths

    @cached_property
    def digests(self) -> np.ndarray:
        return file_digests(self.paths, self.root)

    def in_fixed_order(self) -> Source:
        return Subset(self, np.lexsort((self.digests, self.labels)))


class Noise(Source):
    """Random pixels of any shape, for timing hardware. Each image is a window on one buffer."""

    in_memory = False

    def __init__(self, count: int, classes: int, seed: int) -> None:
        self.labels = np.random.RandomState(seed).randint(classes, size=count).astype(np.int32)
        self.seed = seed

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Picture, int]:
        return _noise(len(self), (224, 224, 3), self.seed)[index], int(self.labels[index])

    @cached_property
    def digests(self) -> np.ndarray:
        names = (b"noise %d %d" % (self.seed, index) for index in range(len(self)))
        return np.array(list(map(digest, names)), DIGEST)

    def ready(
        self, indices: np.ndarray, preprocessing: Preprocessing, augmentation: Augmentation
    ) -> tuple[np.ndarray, np.ndarray]:
        return _noise(len(self), preprocessing.shape, self.seed)[indices], self.labels[indices]


def _digest(picture: Picture) -> int:
    if isinstance(picture, str | os.PathLike):
        return file_digest(picture)
    return digest(picture if isinstance(picture, bytes) else np.asarray(picture))


@cache
def _noise(count: int, shape: tuple[int, int, int], seed: int) -> np.ndarray:
    size = int(np.prod(shape))
    buffer = np.frombuffer(np.random.RandomState(seed).bytes(size + count - 1), np.uint8)
    return sliding_window_view(buffer, size).reshape(count, *shape)
