"""Preprocessing that nobody has stated in full, and how a file or a user completes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np

from ..data.preprocessing import Preprocessing
from ..errors import UserError
from . import imagenet
from .timm_crop import TimmCrop

ESSENTIALS = {"size": "--image-size", "mean": "--mean", "std": "--std"}
USUAL = (
    ("ImageNet's mean and std", imagenet.MEAN, imagenet.STD),
    ("pixels in [-1, 1]", (0.5,) * 3, (0.5,) * 3),
)


@dataclass(frozen=True)
class Unstated(TimmCrop):
    """It gives the input's shape, and prepares no picture. Its `missing` fields are placeholders.

    The refusal offers `cases`, each a description with its mean and std, and then adds `advice`.
    """

    missing: tuple[str, ...] = tuple(ESSENTIALS)
    cases: Sequence[tuple[str, Any, Any]] = field(default=USUAL, compare=False)
    advice: str = ""

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        if self.missing == ("size",):
            lines = [
                "These weights state their normalisation, but not the size of their images. "
                f"Give the one that training used, such as --image-size {self.size}."
            ]
        else:
            lines = [
                "These weights do not say how their images were prepared "
                f"(not stated: {', '.join(ESSENTIALS[name] for name in self.missing)}). "
                "Give the size and the normalisation that training used. The usual cases:",
                *(f"  {self._flags(*values)}  ({case})" for case, *values in self.cases),
                self.advice,
            ]
        python = 'In Python: fi.load(path, preprocessing={"size": ..., "mean": ..., "std": ...}).'
        raise UserError("\n".join(filter(None, [*lines, python])))

    decode = crop = normalise = refuse

    def _flags(self, *normalisation: tuple[float, ...]) -> str:
        fitted = (_fitted(values, len(self.mean)) for values in normalisation)
        mean, std = (",".join(f"{value:.5g}" for value in values) for values in fitted)
        return f"--image-size {self.size} --mean {mean} --std {std}"


def require_stated(preprocessing: Preprocessing) -> None:
    if isinstance(preprocessing, Unstated):
        preprocessing.refuse()


def restated(old: Preprocessing, new: Preprocessing | Mapping[str, Any] | None) -> Preprocessing:
    """`new` for a network of `old`'s channels. A mapping changes only the fields that it names.

    As in torchvision's `Normalize`, a mapping's mean and std are R, G, B, or one number for all.
    """
    if new is None:
        return old
    channels = len(old.mean)
    if isinstance(new, Preprocessing):
        if channels == 1 and len(new.mean) == 3:
            return replace(new, mean=_fitted(new.mean, 1), std=_fitted(new.std, 1), bgr=False)
        return new
    if not isinstance(new, Mapping):
        raise UserError(f"preprocessing is a Preprocessing or a dict of its fields, not {new!r}.")
    if unknown := new.keys() - TimmCrop.__dataclass_fields__.keys():
        known = ", ".join(Preprocessing.__dataclass_fields__)
        raise UserError(f"preprocessing has no {unknown.pop()!r}. Its fields are {known}.")

    fields: dict[str, Any] = {**vars(old), **new}
    if "size" in new and new.get("width") in (None, new["size"]):
        fields["width"] = None  # a square
    for name in new.keys() & {"mean", "std"}:
        values = _per_channel(name, new[name], channels)
        fields[name] = values[::-1] if old.bgr and "bgr" not in new else values
    missing = tuple(name for name in fields.pop("missing", ()) if name not in new)
    refusal = {"cases": fields.pop("cases", USUAL), "advice": fields.pop("advice", "")}
    crop = {"crop_mode": fields.pop("crop_mode", "center"), "width": fields.pop("width", None)}
    if missing:
        return Unstated(**fields, **crop, **refusal, missing=missing)
    if crop["crop_mode"] == "center" and crop["width"] is None:
        return Preprocessing(**fields)
    return TimmCrop(**fields, **crop)


def _per_channel(name: str, given: Any, channels: int) -> tuple[float, ...]:
    values = np.ravel(given)
    if values.dtype.kind not in "fiu":
        raise UserError(f"{name} must be numbers, not {given!r}.")
    if len(values) not in (1, channels) and (len(values), channels) != (3, 1):
        raise UserError(
            f"The network takes {channels} input channels, so {name} needs one number or "
            f"{channels}, not {len(values)}."
        )
    return _fitted(tuple(values.tolist()), channels)


def _fitted(values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    """`values`, or their mean for each of another number of channels, as timm adapts them."""
    return values if len(values) == channels else (float(np.mean(values)),) * channels
