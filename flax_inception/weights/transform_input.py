"""torchvision's pretrained Inceptions normalise again inside, which a state dict does not show."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from . import imagenet
from .declared import Declared
from .recognise import AUXILIARY, StateDict, stem

# Of neighbouring weights in the first filters: Inception-v3's is 0.51, and random ones' near 0.
LEARNED_CORRELATION = 0.2


def may_transform_input(architecture: str, state: StateDict, declared: Declared) -> bool:
    """Whether nothing rules out that training started from torchvision's pretrained module."""
    filters = stem(state).astype(np.float64)
    if filters.shape[1] != 3:
        return False
    numbers = {*declared.preprocessing.get("mean", ()), *declared.preprocessing.get("std", ())}
    if not numbers:  # the user is asked anyway
        return True
    headless = not any(key.startswith(AUXILIARY) for key in state)
    if architecture == "inception_v3" and headless and numbers == {0.5}:  # all as in timm
        return False
    if declared.pretrained is not None:
        return declared.pretrained
    return (filters[..., 1:] * filters[..., :-1]).mean() > LEARNED_CORRELATION * (filters**2).mean()


def cases(fields: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
    """The normalisation that `fields` declare or else ImageNet's, with and without the option."""
    own = all(len(fields.get(name, ())) in (1, 3) for name in ("mean", "std"))
    mean, std = (fields["mean"], fields["std"]) if own else (imagenet.MEAN, imagenet.STD)
    name = "the file's mean and std" if own else "ImageNet's mean and std"
    scale = np.divide(std, imagenet.STD)
    centre, spread = np.round([mean + (0.5 - np.array(imagenet.MEAN)) * scale, 0.5 * scale], 6)
    tuned = "fine-tuned from torchvision's pretrained weights, which have transform_input=True"
    tuned += "" if own else "; or [-1, 1] in timm or from scratch"
    return [
        (f"{name}, only if trained in timm or from scratch", mean, std),
        (f"{name}, {tuned}", centre.tolist(), spread.tolist()),
    ]
