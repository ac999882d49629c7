"""A model from PyTorch's weights, with all that is known about them and nothing guessed."""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..data.preprocessing import Preprocessing
from ..errors import UserError
from ..models import ARCHITECTURES
from . import imagenet
from .containers import read_container
from .declared import IMAGENET, config_beside, declared_in
from .fingerprints import is_released
from .pretrained import TORCHVISION_FILES, tag_file
from .pytorch import state_dict_in
from .recognise import (
    AUXILIARY,
    RELEASED,
    StateDict,
    infer_options,
    is_fid_network,
    recognise,
    stem,
)
from .state_dict import filled
from .stored import StoredModel
from .timm_crop import TimmCrop
from .transform_input import cases, may_transform_input
from .unstated import Unstated, restated

BGR = (
    "If the images were BGR from 0 to 255, as pretrainedmodels prepares them, say so in Python: "
    "fi.Preprocessing(224, mean=(104/255, 117/255, 128/255), std=(1/255,) * 3, bgr=True)."
)
FID_PREPROCESSING = TimmCrop(
    299, 1.0, "bilinear", mean=(128 / 255,) * 3, std=(128 / 255,) * 3, crop_mode="squash"
)


def from_tag(tag: str) -> StoredModel:
    architecture, state = recognise(state_dict_in(read_container(tag_file(tag))[0]))
    # GoogLeNet's auxiliary heads were released untrained. torchvision drops them too.
    state = {key: value for key, value in state.items() if not key.startswith(AUXILIARY)}
    return _model(architecture, infer_options(architecture, state), state, RELEASED[architecture])


def from_checkpoint(
    checkpoint: Any, file: Path | None = None, transform_input: bool = False
) -> StoredModel:
    """The model in a state dict or a checkpoint, which was read from `file` if there is one."""
    architecture, state = recognise(state_dict_in(checkpoint))
    options = infer_options(architecture, state)
    entries: Mapping[str, Any] = checkpoint
    if not isinstance(checkpoint, Mapping):
        entries = ChainMap(*(part for part in checkpoint if isinstance(part, MutableMapping)))
    if file:
        entries = {**config_beside(file, architecture, options["num_classes"]), **entries}
    declared = declared_in(entries, architecture, options["num_classes"], state)
    transformable = hasattr(ARCHITECTURES[architecture].module, "transform_input")
    if transform_input or (transformable and declared.transform_input):
        options["transform_input"] = True

    fields = declared.preprocessing
    unknown = (
        transformable and "transform_input" not in options and declared.transform_input is None
    )
    usual: Preprocessing
    trained_in_pytorch = declared.labels or declared.transform_input is not None or transform_input
    if is_fid_network(architecture, state) and not trained_in_pytorch:
        options["fid_pools"], usual = True, FID_PREPROCESSING
    elif is_released(architecture, state, file):
        usual = restated(RELEASED[architecture], IMAGENET if "transform_input" in options else {})
        if unknown and _has_imagenets_mean(fields):  # for these weights, that is before the option
            fields = _without_normalisation(fields)
    else:
        usual = _unstated(architecture, options, stem(state).shape[1])
        if unknown and may_transform_input(architecture, state, declared):
            usual, fields = replace(usual, cases=cases(fields)), _without_normalisation(fields)
    stored = _model(architecture, options, state, _with_declared(usual, fields))
    if declared.labels in (None, stored.labels, stored.wordnet_ids) and stored.wordnet_ids:
        return stored
    return replace(stored, labels=declared.labels or stored.labels, wordnet_ids=None)


def _model(
    architecture: str, options: dict[str, Any], state: StateDict, preprocessing: Preprocessing
) -> StoredModel:
    classes = imagenet.default_classes(options["num_classes"])
    return filled(StoredModel(architecture, options, {}, preprocessing, *classes), state)


def _unstated(architecture: str, options: dict[str, Any], channels: int) -> Unstated:
    """With the architecture's size, crop and filter, and advice on its own traps."""
    usual = RELEASED["lenet" if options.get("small_images") else architecture]
    advice = [BGR] if usual.bgr else []
    if (tag := f"{architecture}.tv_in1k") in TORCHVISION_FILES and options["num_classes"] == 1000:
        advice.append(f"torchvision's released weights are known once {tag} has been downloaded.")
    half = (0.5,) * channels
    return Unstated(
        usual.size, usual.crop_fraction, usual.interpolation, half, half, advice="\n".join(advice)
    )


def _has_imagenets_mean(fields: Mapping[str, Any]) -> bool:
    mean = fields.get("mean", ())
    return len(mean) == 3 and np.allclose(mean, imagenet.MEAN, atol=1e-2)


def _without_normalisation(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in IMAGENET}


def _with_declared(usual: Preprocessing, fields: Mapping[str, Any]) -> Preprocessing:
    """Settings that cannot be followed leave it unstated, so that flags can still replace them."""
    channels = len(usual.mean)
    fields = {  # timm gives every channel the mean of a config that is for other channels
        name: np.mean(value) if name in IMAGENET and len(value) == 3 != channels else value
        for name, value in fields.items()
    }
    try:
        return restated(usual, fields)
    except UserError as error:
        advice = f"What the checkpoint declares cannot be followed: {error}"
        return replace(Unstated(**asdict(usual)), advice=advice)
