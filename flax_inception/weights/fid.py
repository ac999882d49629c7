"""The weights of the 2015 Inception network, on which FID and its relatives are defined."""

import hashlib
import os
import shutil
import sys
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import platformdirs

from ..errors import UserError
from .atomic import replacing
from .file import read_file
from .pretrained import unavailable
from .recognise import FID_CLASSES

SHA256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"
# One file, as torch-fidelity and pytorch-fid publish it.
ADDRESSES = (
    "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/"
    "weights-inception-2015-12-05-6726825d.pth",
    "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/"
    "pt_inception-2015-12-05-6726825d.pth",
)
TIMEOUT = 30  # seconds without a byte


def read_variables(path: Path) -> dict[str, Any]:
    """The variables in a file that has the 2015 network's shapes."""
    stored = read_file(path)
    found = stored.architecture, stored.options.get("num_classes"), stored.preprocessing.shape[-1]
    if found != ("inception_v3", FID_CLASSES, 3):
        raise UserError(
            f"{path} holds {stored.architecture or 'a network'} with {len(stored.labels):,} "
            f"classes, whose scores would compare with nobody's. Give the 2015 Inception-v3, which "
            f"has {FID_CLASSES:,} classes and takes RGB, or leave the weights out to download it."
        )
    return stored.variables


def default_file() -> Path:
    """From our cache or PyTorch's, and else downloaded into ours."""
    names = [address.rpartition("/")[2] for address in ADDRESSES]
    ours = platformdirs.user_cache_path("flax-inception") / "weights" / names[0]
    for path in ours, *(_torch_cache() / name for name in names):
        if path.is_file() and _is_genuine(path):
            return path
    if ours.exists():
        raise UserError(
            f"{ours} is damaged, or is another file: its SHA-256 is not {SHA256}. "
            "Delete it, and it will be downloaded again."
        )
    failures = []
    for address in ADDRESSES:
        try:
            return _download(address, ours)
        except (OSError, HTTPException) as error:
            failures.append(error)
    raise unavailable("The 2015 Inception network", ADDRESSES[0], ours, failures[0])


def _download(address: str, path: Path) -> Path:
    with urlopen(address, timeout=TIMEOUT) as response, replacing(path) as draft:
        print(f"Downloading {address} to {path}", file=sys.stderr)
        with draft.open("wb") as file:
            shutil.copyfileobj(response, file)
        if not _is_genuine(draft):
            raise OSError("what came has the wrong SHA-256")
    return path


def _is_genuine(path: Path) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == SHA256


def _torch_cache() -> Path:
    """Where `torch.hub` keeps files. To ask PyTorch would need it, and take seconds."""
    home = os.getenv("TORCH_HOME") or Path(os.getenv("XDG_CACHE_HOME") or "~/.cache", "torch")
    return Path(home, "hub", "checkpoints").expanduser()
