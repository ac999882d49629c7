"""The two kinds of file that hold weights. Their first bytes tell them apart, whatever the name."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ..errors import UserError
from .pth import read_pth


def read_container(path: Path) -> tuple[Any, dict[str, str]]:
    """A safetensors file's arrays and metadata, or whatever `torch.save` wrote and no metadata."""
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] == b"{":
        try:
            with safe_open(path, "numpy") as tensors:
                arrays = {key: tensors.get_tensor(key) for key in tensors.offset_keys()}
                return arrays, tensors.metadata() or {}
        except (SafetensorError, TypeError, AttributeError) as error:
            raise UserError(
                f"Cannot read {path}: {error}. If it is incomplete, copy or download it again."
            ) from error
    if start.startswith((b"PK", b"\x80")):  # a zip archive, or the bare pickle of older versions
        return read_pth(path), {}
    raise UserError(
        f"{path} is not a weights file: it starts with {start!r}. "
        "Give a safetensors file, or a state dict that torch.save wrote."
    )
