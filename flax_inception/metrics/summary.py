"""A set of images as its moments and features, and the .npz files of ours and of other tools."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import UserError
from ..weights.atomic import check_replaceable, replacing
from .features import WIDTHS, Settings
from .frechet import Moments

VERSION_KEY, VERSION = "flax_inception_statistics", 1
# The keys of pytorch-fid, ADM and MeanFlow for a mean and a covariance. We write the first.
MOMENT_KEYS = {"pool": [("mu", "sigma"), ("ref_mu", "ref_sigma")], "spatial": [("mu_s", "sigma_s")]}
ROW_KEYS = {"pool": "feats", "logits": "logits"}  # the first is clean-fid's
# clean-fid puts the resize in a file's name: cifar10_legacy_pytorch_train_32.npz.
CLEAN_FID_NAME = re.compile(r".+_(clean|legacy_(?:pytorch|tensorflow))_[a-z0-9]+_(\d+|na)(_kid)?")


class Summary(NamedTuple):
    settings: Settings
    images: int | None  # other tools' files do not say
    moments: dict[str, Moments]
    rows: dict[str, np.ndarray]

    def moments_of(self, feature: str) -> Moments:
        return self.moments.get(feature) or Moments.of(self.rows[feature])


def check_match(sets: Mapping[str, Settings]) -> Settings:
    """All that is known of the settings of these named sets, unless they are known to differ."""
    common = {}
    for field in Settings._fields:
        known = {value: name for name, s in sets.items() if (value := getattr(s, field))}
        if len(known) > 1:
            each = ", ".join(f"{value:.16} for {name}" for value, name in known.items())
            raise UserError(
                f"Features do not compare if their {field} differs: {each}. "
                f"Use the same {field} throughout, or compute the statistics again."
            )
        common[field] = next(iter(known), None)
    return Settings(**common)


def to_arrays(summary: Summary) -> dict[str, Any]:
    arrays = {VERSION_KEY: VERSION, "count": summary.images, **summary.settings._asdict()}
    for name, moments in summary.moments.items():
        arrays.update(zip(MOMENT_KEYS[name][0], moments[:2], strict=True))
    arrays |= {ROW_KEYS[name]: rows for name, rows in summary.rows.items()}
    return {key: value for key, value in arrays.items() if value is not None}


def from_arrays(arrays: Mapping[str, np.ndarray], path: Path) -> Summary:
    """The statistics among an .npz file's arrays, if any. Its images are left unread."""
    ours = VERSION_KEY in arrays
    if ours and int(arrays[VERSION_KEY]) > VERSION:
        raise UserError(f"{path} is in a newer format. Upgrade flax-inception.")

    def read(key: str, *shape: int, dtype: type) -> np.ndarray:
        array = arrays[key]
        if (
            array.ndim != len(shape)
            or array.shape[-1] != shape[-1]
            or shape[0] not in (-1, len(array))
        ):
            raise UserError(
                f"{key} in {path} has shape {array.shape}, so it is not of the 2015 Inception "
                f"network's {shape[-1]:,} features. Compute the statistics again."
            )
        if array.dtype.kind not in "fiu" or not np.isfinite(array).all():
            raise UserError(f"{key} in {path} is not all finite numbers. Compute it again.")
        return array.astype(dtype, copy=False)

    rows = {
        name: read(key, -1, WIDTHS[name], dtype=np.float32)
        for name, key in ROW_KEYS.items()
        if key in arrays and (ours or name == "pool")  # others' logits may have the bias
    }
    count = int(arrays["count"]) if ours and "count" in arrays else None
    moments = {
        name: Moments(
            read(mean, WIDTHS[name], dtype=np.float64),
            read(covariance, WIDTHS[name], WIDTHS[name], dtype=np.float64),
            count,
        )
        for name, spellings in MOMENT_KEYS.items()
        for mean, covariance in spellings
        if mean in arrays and covariance in arrays
    }
    if ours:
        known = {field: str(arrays[field]) for field in Settings._fields if field in arrays}
        return Summary(Settings(**known), count, moments, rows)
    resize = "tensorflow" if "spatial" in moments else None  # only ADM's evaluator writes those
    if named := CLEAN_FID_NAME.fullmatch(path.stem):
        resize = named[1].removeprefix("legacy_")
    count = len(rows["pool"]) if rows and not moments else None
    return Summary(Settings(resize), count, moments, rows)


def check_writable(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() != ".npz":
        raise UserError(f"Cannot write {path}: end its name with .npz.")
    check_replaceable(path, _is_ours)
    folder = next(each for each in Path(path).expanduser().absolute().parents if each.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UserError(f"Cannot write {path}: {folder} is not a writable folder.")


def write_summary(path: str | os.PathLike[str], summary: Summary) -> None:
    check_writable(path)
    if "pool" in summary.rows:  # pytorch-fid reads only the moments
        summary = summary._replace(moments=summary.moments | {"pool": summary.moments_of("pool")})
    with replacing(path, _is_ours) as draft, draft.open("wb") as file:
        np.savez(file, **to_arrays(summary))


def _is_ours(path: Path) -> bool:
    """Not if a user has added arrays to it, such as the images."""
    written = {VERSION_KEY, "count", *Settings._fields, *ROW_KEYS.values()}
    written.update(*(spellings[0] for spellings in MOMENT_KEYS.values()))
    with np.load(path) as arrays:
        return VERSION_KEY in arrays and written.issuperset(arrays)
