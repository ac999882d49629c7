"""The files of the released ImageNet weights, by tag."""

from http.client import HTTPException
from pathlib import Path

import platformdirs

from ..errors import UserError
from ..models import ARCHITECTURES
from .pytorch import require

TIMM_TAGS = tuple(each.timm_tag for each in ARCHITECTURES.values() if each.timm_tag)
TORCHVISION_FILES = {
    f"{name}.tv_in1k": each.torchvision_file
    for name, each in ARCHITECTURES.items()
    if each.torchvision_file
}
TORCHVISION_SITE = "https://download.pytorch.org/models"
TAGS = (*TIMM_TAGS, *TORCHVISION_FILES)


def tag_file(tag: str) -> Path:
    """The file that `tag` names. Only its first use needs the network."""
    return _timm_file(tag) if tag in TIMM_TAGS else _torchvision_file(tag)


def cached_torchvision_file(tag: str) -> Path:
    """Its place in PyTorch's own cache, so that it is shared with torchvision."""
    hub = require("torch", f"{tag}, which is kept in PyTorch's cache,").hub
    return Path(hub.get_dir(), "checkpoints", TORCHVISION_FILES[tag])


def checksum_prefix(tag: str) -> str:
    return Path(TORCHVISION_FILES[tag]).stem.rpartition("-")[2]


def _timm_file(tag: str) -> Path:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    by_hand = platformdirs.user_cache_path("flax-inception") / "weights" / f"{tag}.safetensors"
    if by_hand.is_file():
        return by_hand
    repository, name = f"timm/{tag}", "model.safetensors"
    cached = try_to_load_from_cache(repository, name)
    try:
        return Path(cached if isinstance(cached, str) else hf_hub_download(repository, name))
    except (OSError, errors.HTTPError) as error:
        address = f"https://huggingface.co/{repository}/resolve/main/{name}"
        raise unavailable(tag, address, by_hand, error) from error


def _torchvision_file(tag: str) -> Path:
    path = cached_torchvision_file(tag)
    if not path.is_file():
        hub = require("torch", tag).hub
        address = f"{TORCHVISION_SITE}/{path.name}"
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            hub.download_url_to_file(address, str(path), hash_prefix=checksum_prefix(tag))
        except (OSError, HTTPException, RuntimeError) as error:  # the last is a wrong checksum
            raise unavailable(tag, address, path, error) from error
    return path


def unavailable(tag: str, address: str, path: Path, error: BaseException) -> UserError:
    cause = str(error.__cause__ or error).partition("\n")[0].rstrip(".")
    return UserError(
        f"{tag} is not in the cache, and its download failed ({cause}). "
        f"Try again with a connection, or fetch {address} and save it as {path}"
    )
