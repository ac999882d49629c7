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


def fingerprint(architecture: str, state: StateDict, precision: type = np.float32) -> str:
    """Of the tensors that inference reads, so without auxiliary heads and counters."""
    head = f"{ARCHITECTURES[architecture].module.classifier}."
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
    if len(state[f"{ARCHITECTURES[architecture].module.classifier}.weight"]) not in (1000, 1001):
        return False
    if tag not in TORCHVISION_FILES:
        known = ARCHITECTURES[architecture].fingerprints
        return bool(known) and fingerprint(architecture, state) in known
    with suppress(UserError, OSError):  # without PyTorch, or without the file in its cache
        if _has_checksum(cached := cached_torchvision_file(tag), tag):
            released = state_dict_in(read_container(cached)[0])
            ours = fingerprint(architecture, state)
            return any(ours == fingerprint(architecture, released, p) for p in PRECISIONS)
    return False


def _has_checksum(path: Path, tag: str) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().startswith(checksum_prefix(tag))
