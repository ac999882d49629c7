"""The released ImageNet weights, by tag."""

from http.client import HTTPException
from pathlib import Path

import platformdirs

from ..errors import UserError
from .file import read_arrays
from .pytorch import require
from .state_dict import from_state_dict
from .stored import StoredModel

# Repositories under huggingface.co/timm.
TIMM_TAGS = (
    "inception_v3.tv_in1k",
    "inception_v4.tf_in1k",
    "inception_resnet_v2.tf_in1k",
    "vgg16.tv_in1k",
)
# Each file's name ends with the start of its SHA-256.
TORCHVISION_FILES = {
    "googlenet_torchvision.tv_in1k": "googlenet-1378be20.pth",
    "alexnet.tv_in1k": "alexnet-owt-7be5be79.pth",
}
TORCHVISION_SITE = "https://download.pytorch.org/models"
TAGS = (*TIMM_TAGS, *TORCHVISION_FILES)


def read_tag(tag: str) -> StoredModel:
    """The model that `tag` names. Only its first use needs the network."""
    state, _ = read_arrays(_timm_file(tag) if tag in TIMM_TAGS else _torchvision_file(tag))
    # GoogLeNet's auxiliary heads were released untrained. torchvision drops them too.
    return from_state_dict({k: v for k, v in state.items() if not k.startswith(("aux1.", "aux2."))})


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
        raise _unavailable(tag, address, by_hand, error) from error


def _torchvision_file(tag: str) -> Path:
    """The file in PyTorch's own cache, so that it is shared with torchvision."""
    hub = require("torch", f"{tag}, which is released as a .pth file,").hub
    path = Path(hub.get_dir(), "checkpoints", TORCHVISION_FILES[tag])
    if not path.is_file():
        address = f"{TORCHVISION_SITE}/{path.name}"
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            hub.download_url_to_file(address, str(path), hash_prefix=path.stem.rpartition("-")[2])
        except (OSError, HTTPException, RuntimeError) as error:  # the last is a wrong checksum
            raise _unavailable(tag, address, path, error) from error
    return path


def _unavailable(tag: str, address: str, path: Path, error: BaseException) -> UserError:
    cause = str(error.__cause__ or error).partition("\n")[0].rstrip(".")
    return UserError(
        f"{tag} is not in the cache, and its download failed ({cause}). "
        f"Try again with a connection, or fetch {address} and save it as {path}"
    )
