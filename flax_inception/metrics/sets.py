"""One side of a comparison: what is stored of it, and the images that can supply the rest."""

import os
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import UserError
from ..weights.recognise import listed
from . import inputs
from .features import FIDFeatures, Settings
from .inputs import Images
from .pixels import ValueRange
from .statistics import METRICS, FIDStatistics
from .summary import Summary, from_arrays

Progress = Callable[[int, int | None], None]  # told how many images are done, and of how many

NOTHING = Summary(Settings(), None, {}, {})


class ImageSet(NamedTuple):
    name: str
    stored: Summary = NOTHING
    images: Images | None = None

    def missing(self, metrics: Sequence[str]) -> list[str]:
        """The metrics that need a pass over the images. What cannot be served is refused now."""
        missing, (_, count, moments, rows) = [], self.stored
        for name in metrics:
            need = METRICS[name]
            if need.feature in rows:
                self.check_size(name, len(rows[need.feature]))
            elif need.moments and need.feature in moments:
                self.check_size(name, count)
            # The images beside ADM's statistics are only a part of their set.
            elif self.images and not (need.moments and moments):
                self.check_size(name, self.images.total)
                missing.append(name)
            else:
                self.check_size(name, count)
                raise UserError(
                    f"The statistics of {self.name} do not serve {name}. Give the images, "
                    f"or compute the statistics again with {name} among the metrics."
                )
        return missing

    def summarise(
        self, metrics: Sequence[str], features: FIDFeatures | None, progress: Progress
    ) -> Summary:
        """With all that `metrics` need. `features` is needed only if something is missing."""
        if not (missing := self.missing(metrics)):
            return self.stored
        assert features and self.images
        statistics = FIDStatistics(features, missing)
        for batch in features.stream(self.images.readers):
            statistics.update(batch)
            progress(statistics.count, self.images.total)
        for name in missing:
            self.check_size(name, statistics.count)
        old, new = self.stored, statistics.summary()
        count = old.images if old.moments else new.images
        return Summary(new.settings, count, old.moments | new.moments, old.rows | new.rows)

    def check_size(self, metric: str, count: int | None) -> None:
        if count is not None and count < (least := METRICS[metric].min_images):
            raise UserError(f"{metric} needs at least {least} images, and {self.name} has {count}.")


def open_set(source: Any, role: str, value_range: ValueRange | None) -> ImageSet:
    """No image is read yet, so that a mistake on either side shows at once."""
    if isinstance(source, FIDStatistics):
        return ImageSet(role, source.summary())
    if not isinstance(source, str | os.PathLike):
        return ImageSet(role, images=inputs.in_memory(source, value_range))
    path = Path(source).expanduser()
    if os.fspath(source) and path.is_dir():
        return ImageSet(str(path), images=inputs.in_folder(path))
    if not path.is_file():
        raise UserError(f"There is no file or folder named {os.fspath(source)!r}.")
    with inputs.reading(path):
        if path.suffix.lower() == ".npy":
            return ImageSet(str(path), images=inputs.in_npy(path, None, value_range))
        if path.suffix.lower() not in (".zip", ".npz") and not zipfile.is_zipfile(path):
            raise UserError(
                f"{path} is no set of images. Give a folder, a zip file, or an .npz or .npy file."
            )
        with zipfile.ZipFile(path) as archive:
            names, members = archive.namelist(), archive.infolist()
        if names and all(name.endswith(".npy") for name in names):
            return _open_npz(path, names, value_range)
        return ImageSet(str(path), images=inputs.in_zip(path, members))


def _open_npz(path: Path, members: list[str], value_range: ValueRange | None) -> ImageSet:
    with np.load(path) as arrays:
        stored = from_arrays(arrays, path)
    batches = [member for member in members if len(inputs.array_shape(path, member)) > 2]
    batches = ["arr_0.npy"] if "arr_0.npy" in batches else batches
    if len(batches) == 1:
        return ImageSet(str(path), stored, inputs.in_npy(path, batches[0], value_range))
    if stored.moments or stored.rows:
        return ImageSet(str(path), stored)
    raise UserError(
        f"{path} holds {listed([member.removesuffix('.npy') for member in members])}. It needs "
        "statistics under mu and sigma, or [N, H, W, 3] images under arr_0."
    )
