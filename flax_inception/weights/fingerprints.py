"""Knowing the released ImageNet weights by their tensors, in whatever container they come."""

import hashlib
from contextlib import suppress
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from ..errors import UserError
from ..models import ARCHITECTURES
from .checksums import checksum
from .containers import read_container
from .pretrained import TORCHVISION_FILES, cached_torchvision_file, checksum_prefix
from .pytorch import state_dict_in
from .recognise import AUXILIARY, StateDict

PRECISIONS = (np.float32, np.float16, jnp.bfloat16)
# Of each timm tag's weights, rounded to each of these precisions.
FINGERPRINTS = {
    "inception_v3": ("efdfd2192e9051e1", "7be912797f8d7d30", "338a35d9c0c69e57"),
    "inception_v4": ("8fec1f433c30f4a3", "229e35b5ddc569be", "9a92288a7ac72820"),
    "inception_resnet_v2": ("54ec3c8d325149bd", "f561ce09feb0aae5", "b703c38a81358b33"),
    "vgg16": ("beb75c0409eaa0d3", "dfa93864604340ba", "c62916391acf3732"),
}


def fingerprint(architecture: str, state: StateDict, precision: type = np.float32) -> str:
    """Of the tensors that inference reads, so without auxiliary heads and counters."""
    head = f"{ARCHITECTURES[architecture].classifier}."
    with np.errstate(over="ignore"):
        tensors = {
            # TensorFlow's heads have an unused class before ImageNet's.
            key: (value[-1000:] if key.startswith(head) else value)
            .astype(precision, copy=False)
            .astype(np.float32, copy=False)
            for key, value in state.items()
            if not key.startswith(AUXILIARY) and not key.endswith("num_batches_tracked")
        }
    return checksum(tensors)[:16]


def is_released(architecture: str, state: StateDict, file: Path | None) -> bool:
    """Whether `state`, which may have come from `file`, is a tag's. Nothing is downloaded."""
    tag = f"{architecture}.tv_in1k"
    if tag in TORCHVISION_FILES and file and _has_checksum(file, tag):
        return True
    if len(state[f"{ARCHITECTURES[architecture].classifier}.weight"]) not in (1000, 1001):
        return False
    if tag not in TORCHVISION_FILES:
        known = FINGERPRINTS.get(architecture)
        return known is not None and fingerprint(architecture, state) in known
    with suppress(UserError, OSError):  # without PyTorch, or without the file in its cache
        if _has_checksum(cached := cached_torchvision_file(tag), tag):
            released = state_dict_in(read_container(cached)[0])
            ours = fingerprint(architecture, state)
            return any(ours == fingerprint(architecture, released, p) for p in PRECISIONS)
    return False


def _has_checksum(path: Path, tag: str) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().startswith(checksum_prefix(tag))
