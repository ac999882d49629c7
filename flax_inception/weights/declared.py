"""What a checkpoint, or the config beside it, declares about its classes and its images."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from ..errors import UserError
from . import imagenet
from .labels import labels_among
from .pytorch import to_numpy
from .recognise import RELEASED, unwrapped

Settings = dict[str, Any]

# The entries in which checkpoints keep their settings, and the names that settings go by.
SECTIONS = (
    *("hyper_parameters", "datamodule_hyper_parameters", "hparams", "args", "config", "cfg"),
    *("meta", "metadata", "data", "dataset", "model", "preprocessing"),
)
NAMES = {
    "size": ("input_size", "img_size", "image_size", "val_crop_size", "crop_size"),
    "mean": ("mean", "img_mean", "image_mean", "norm_mean"),
    "std": ("std", "img_std", "image_std", "norm_std"),
    "crop_fraction": ("crop_pct", "crop_fraction"),
    "interpolation": ("interpolation",),
    "crop_mode": ("crop_mode",),
}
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
    pretrained: bool = False  # whether training started from released weights


def declared_in(entries: Mapping[str, Any], architecture: str) -> Declared:
    """What a checkpoint's entries say, with what their library would assume for the rest."""
    settings: Settings = {}
    for section in _sections(entries):
        settings = {k: v for k, v in section.items() if v is not None and _is_set(v)} | settings
    fields = _preprocessing(settings)
    transform_input = settings.get("transform_input")
    args = _as_mapping(entries.get("args"))
    if config := _as_mapping(entries.get("pretrained_cfg")):
        settings, fields, transform_input = (
            config | settings,
            _preprocessing(config) | fields,
            False,
        )
    elif "crop_pct" in args or (entries.get("version") == 2 and "arch" in entries):  # timm's
        fields = _timm_defaults(str(args.get("model")), architecture) | fields
        transform_input = False if args else None
    elif {"val_crop_size", "val_resize_size"} <= args.keys():  # torchvision's reference script
        fields = IMAGENET | _crop(args["val_crop_size"], args["val_resize_size"]) | fields
        transform_input = bool(args.get("weights"))
    starts = (settings.get(name) for name in ("pretrained", "use_pretrained", "weights"))
    return Declared(
        labels_among(settings),
        fields,
        transform_input if isinstance(transform_input, bool) else None,
        any(start is True or isinstance(start, str) for start in starts),
    )


def config_beside(path: Path, architecture: str, classes: int) -> Settings:
    """The config in the file's folder, as checkpoint entries, if it is for these weights."""
    for name, described in CONFIGS.items():
        file = path.with_name(name)
        if not (re.fullmatch(described, path.name) and file.is_file()):
            continue
        try:
            config = dict(
                (json.loads if name.endswith("json") else yaml.safe_load)(file.read_bytes())
            )
        except (ValueError, TypeError, yaml.YAMLError) as error:
            raise UserError(f"Cannot read {file}, which describes {path.name}: {error}") from error
        named = _timm_name(str(config.get("architecture") or config.get("model") or architecture))
        if named.partition(".")[0] in (
            architecture,
            architecture.removesuffix("_torchvision"),
        ) and config.get("num_classes") in (None, classes):
            return config if name.endswith("json") else {"args": config}
    return {}


def _sections(entries: Mapping[str, Any], depth: int = 0) -> Iterator[Mapping[str, Any]]:
    """The entries, then the settings nested in them."""
    yield entries
    for name in SECTIONS if depth < 3 else ():
        yield from _sections(_as_mapping(entries.get(name)), depth + 1)
    if state := _as_mapping(entries.get("state_dict")):  # a wrapper's own normalisation
        yield {
            unwrapped(key): value for key, value in state.items() if key.endswith(("mean", "std"))
        }


def _as_mapping(value: Any) -> Settings:
    entries = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return {key: entry for key, entry in entries.items() if isinstance(key, str)}


def _is_set(value: Any) -> bool:
    return not isinstance(value, str) or bool(value)  # timm's scripts default to ""


def _preprocessing(settings: Mapping[str, Any]) -> Settings:
    fields: Settings = {}
    for name, aliases in NAMES.items():
        if (
            value := next((settings[a] for a in aliases if settings.get(a) is not None), None)
        ) is None:
            continue
        if name in ("interpolation", "crop_mode"):
            fields |= {name: value.lower()} if isinstance(value, str) and value else {}
        elif (numbers := np.ravel(to_numpy(value))).dtype.kind in "fiuV" and numbers.size:
            # By its shortest digits, so that a float32 tensor's 0.485 is 0.485.
            fields[name] = [float(str(number)) for number in numbers]
    if sides := fields.pop("size", None):  # N, (H, W), (C, H, W) or (H, W, C)
        sides = sides[:2] if len(sides) == 3 and sides[2] <= 4 else sides[-2:]
        fields |= {"size": int(sides[0]), "width": int(sides[-1])}
    if "crop_fraction" in fields:
        fields["crop_fraction"] = fields["crop_fraction"][0]
    if not {"mean", "std"} <= fields.keys() and "crop_pct" not in settings:
        return {name: value for name, value in fields.items() if name not in ("mean", "std")}
    # pretrainedmodels says which range its mean is for. Others' means above 1 speak for themselves.
    if max(fields.get("mean", [0])) > 1 or settings.get("input_range") in ([0, 255], (0, 255)):
        fields |= {k: [x / 255 for x in fields[k]] for k in fields.keys() & {"mean", "std"}}
    return fields | ({"bgr": True} if settings.get("input_space") == "BGR" else {})


def _timm_name(model: str) -> str:
    return re.sub(r"^hf[-_]hub:timm/", "", model)


def _timm_defaults(model: str, architecture: str) -> Settings:
    """What timm's train.py takes from the model's config for each flag that was left out."""
    if (name := _timm_name(model)).partition(".")[0] != architecture:
        return {}
    usual = asdict(RELEASED[architecture])
    return {key: usual[key] for key in usual.keys() & NAMES.keys()} | TIMM_VARIANTS.get(name, {})


def _crop(size: int, short_side: int) -> Settings:
    fraction = size / short_side
    if math.floor(size / fraction) < short_side:  # the division lost its last bit
        fraction = math.nextafter(fraction, 0)
    return {"size": size, "crop_fraction": fraction}
