"""What a checkpoint, or the config beside it, declares about its classes and its images."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from ..errors import UserError
from . import imagenet
from .labels import labels_among
from .pytorch import to_numpy
from .recognise import RELEASED, StateDict

Settings = dict[str, Any]

# The entries in which checkpoints keep their settings, and the names that settings go by.
SECTIONS = (
    *("hyper_parameters", "datamodule_hyper_parameters", "hparams", "args", "config", "cfg"),
    *("meta", "metadata", "data", "dataset", "model", "preprocessing"),
    *("normalize", "normalization", "normalise", "normalisation", "transform", "transforms"),
)
SIZES = ("val_crop_size", "crop_size", "input_size", "img_size", "image_size")
MEANS = ("mean", "img_mean", "image_mean", "norm_mean")
STDS = ("std", "img_std", "image_std", "norm_std")
RESIZES = ("val_resize_size", "resize_size")
CROPS = ("crop_pct", "crop_fraction")
# The files that timm's config.json and its train.py's args.yaml describe.
CONFIGS = {
    "config.json": r"model\.safetensors|pytorch_model\.(bin|pth)|model\.pth",
    "args.yaml": r"(last|model_best|averaged|checkpoint-|recovery-).*",
}
IMAGENET = {"mean": imagenet.MEAN, "std": imagenet.STD}
# Where timm's own config for a name differs from that of the weights that we have a tag for.
TIMM_VARIANTS = {"inception_v3.gluon_in1k": IMAGENET}


@dataclass(frozen=True)
class Declared:
    """`preprocessing` holds the fields that were declared. None is for what was not."""

    labels: tuple[str, ...] | None = None
    preprocessing: Settings = field(default_factory=dict)
    transform_input: bool | None = None
    pretrained: bool | None = None  # whether training started from released weights


def declared_in(
    entries: Mapping[str, Any], architecture: str, classes: int, state: StateDict
) -> Declared:
    """What a checkpoint's entries say, with what their library would assume for the rest."""
    settings: Settings = {}
    for section in _sections(entries):
        settings = {name: value for name, value in section.items() if value is not None} | settings
    # Tutorials also give that name to the number of features that the head reads.
    features = [[value.shape[1]] for value in state.values() if value.ndim == 2]
    if _numbers(settings.get("input_size")) in features:
        del settings["input_size"]
    fields, labels = _preprocessing(settings), labels_among(settings, classes)
    transform_input = settings.get("transform_input")
    args = _as_mapping(entries.get("args"))
    if config := _as_mapping(entries.get("pretrained_cfg")):
        fields, transform_input = _preprocessing(config) | fields, False
        if config.get("num_classes", classes) == classes:  # or they name a head that is gone
            labels = labels or labels_among(config)
    elif args and ("crop_pct" in args or (entries.get("version") == 2 and "arch" in entries)):
        fields = _timm_defaults(str(args.get("model")), architecture) | fields
        transform_input = False
    elif {"val_crop_size", "val_resize_size"} <= args.keys():  # torchvision's reference script
        fields = IMAGENET | fields
        transform_input = bool(args.get("weights"))
    starts = [settings.get(name) for name in ("pretrained", "use_pretrained", "weights")]
    starts = [start for start in starts if isinstance(start, bool | str)]
    return Declared(
        labels,
        fields,
        transform_input if isinstance(transform_input, bool) else None,
        any(starts) if starts else None,
    )


def config_beside(path: Path, architecture: str, classes: int) -> Settings:
    """The config in the file's folder, as checkpoint entries, if it is for these weights."""
    for name, described in CONFIGS.items():
        file = path.with_name(name)
        if not (re.fullmatch(described, path.name) and file.is_file()):
            continue
        parse: Callable[[bytes], Any] = json.loads if file.suffix == ".json" else yaml.safe_load
        try:
            config = dict(parse(file.read_bytes()))
        except (ValueError, TypeError, yaml.YAMLError) as error:
            raise UserError(f"Cannot read {file}, which describes {path.name}: {error}") from error
        named = _timm_name(str(config.get("architecture") or config.get("model") or architecture))
        same = named.partition(".")[0] in (architecture, architecture.removesuffix("_torchvision"))
        if same and config.get("num_classes") in (None, classes):
            return config if file.suffix == ".json" else {"args": config}
    return {}


def _sections(entries: Mapping[str, Any]) -> Iterator[Settings]:
    """The entries, the settings nested in them, and then a wrapper's own `mean` and `std`."""
    # A lone number called mean, outside any settings, is as likely a score.
    yield {k: v for k, v in entries.items() if not (k in IMAGENET and isinstance(v, Real))}
    level = [entries]
    for _ in range(3):
        nested = [_as_mapping(section.get(name)) for section in level for name in SECTIONS]
        level = [section for section in nested if section]
        yield from map(dict, level)
    for state in (_as_mapping(entries), _as_mapping(entries.get("state_dict"))):
        leaves = {key.rpartition(".")[2]: value for key, value in state.items()}
        yield {name: leaves[name] for name in IMAGENET if getattr(leaves.get(name), "ndim", 0)}


def _as_mapping(value: Any) -> Settings:
    entries = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return {key: entry for key, entry in entries.items() if isinstance(key, str)}


def _preprocessing(settings: Mapping[str, Any]) -> Settings:
    """The fields of a `Preprocessing` among these settings."""
    fields: Settings = {
        name: value.lower()
        for name in ("interpolation", "crop_mode")
        if isinstance(value := settings.get(name), str) and value
    }
    sides, resized, mean, std, crop = (
        next(filter(None, (_numbers(settings.get(alias)) for alias in aliases)), [])
        for aliases in (SIZES, RESIZES, MEANS, STDS, CROPS)
    )
    if sides:  # N, (H, W), (C, H, W) or (H, W, C)
        sides = sides[:2] if len(sides) == 3 and sides[2] <= 4 else sides[-2:]
        fields |= {"size": int(sides[0]), "width": int(sides[-1])}
    if crop:
        fields["crop_fraction"] = crop[0]
    elif len(set(sides)) == len(resized) == 1 and 0 < sides[0] <= resized[0]:
        fields["crop_fraction"] = _crop_fraction(sides[0], resized[0])
    white = 255 if any(value > 1 for value in mean + std) else 1  # those are for pixels up to 255
    for name, values in {"mean": mean, "std": std}.items():
        fields |= {name: [value / white for value in values]} if values else {}
    return fields | ({"bgr": True} if settings.get("input_space") == "BGR" else {})


def _numbers(value: Any) -> list[float]:
    """By their shortest digits, so that a float32's 0.485 is 0.485. Anything else gives none."""
    with suppress(ValueError):
        numbers = [float(str(number)) for number in np.ravel(to_numpy(value))]
        return numbers if np.isfinite(numbers).all() else []
    return []


def _timm_name(model: str) -> str:
    return re.sub(r"^hf[-_]hub:timm/", "", model.lower())


def _timm_defaults(model: str, architecture: str) -> Settings:
    """What timm's train.py takes from the model's config for each flag that was left out."""
    if (name := _timm_name(model)).partition(".")[0] != architecture:
        return {}
    return asdict(RELEASED[architecture]) | TIMM_VARIANTS.get(name, {})


def _crop_fraction(size: float, short_side: float) -> float:
    fraction = size / short_side
    if math.floor(size / fraction) < short_side:  # the division lost its last bit
        fraction = math.nextafter(fraction, 0)
    return fraction
