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
from .frechet import Moments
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
        moments, rows = self.stored.moments, self.stored.rows
        missing = []
        for name in metrics:
            need = METRICS[name]
            if need.feature in rows or (need.moments and need.feature in moments):
                self.check_size(
                    name, len(rows[need.feature]) if need.feature in rows else self.stored.images
                )
                continue
            self.check_size(name, self.images.total if self.images else self.stored.images)
            # Beside ADM's statistics lies only a part of their images.
            if not self.images or (need.moments and moments):
                raise UserError(
                    f"The statistics of {self.name} do not serve {name}. Give the images, "
                    f"or compute the statistics again with {name} among the metrics."
                )
            missing.append(name)
        return missing

    def summarise(
        self, metrics: Sequence[str], features: FIDFeatures | None, progress: Progress
    ) -> Summary:
        """With all that `metrics` need."""
        settings, count, moments, rows = self.stored
        if missing := self.missing(metrics):
            assert features and self.images
            statistics = FIDStatistics(features, missing)
            for batch in features.stream(self.images.readers):
                statistics.update(batch)
                progress(statistics.count, self.images.total)
            for name in missing:
                self.check_size(name, statistics.count)
            new = statistics.summary()
            if moments or rows:  # they may be of other images, and with unknown weights
                return Summary(settings, count, moments | new.moments, rows | new.rows)
            return new
        return Summary(settings, count, moments, rows)

    def check_size(self, metric: str, count: int | None) -> None:
        if count is not None and count < (least := METRICS[metric].min_images):
            raise UserError(f"{metric} needs at least {least} images, and {self.name} has {count}.")


def moments_of(summary: Summary, feature: str) -> Moments:
    return summary.moments.get(feature) or Moments.of(summary.rows[feature])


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
            members = archive.namelist()
        if members and all(member.endswith(".npy") for member in members):
            return _open_npz(path, members, value_range)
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
