"""The three ways in which FID's tools bring an image to 299x299: in floats, and never rounded.

Each is one matrix for the rows and one for the columns, which the host and `jit` share.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Literal, NamedTuple

import cv2
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from ..errors import UserError

Resize = Literal["tensorflow", "pytorch", "clean"]
SIZE = 299


def _bilinear(length: int, positions: np.ndarray) -> np.ndarray:
    return np.maximum(1 - abs(positions.clip(0, length - 1)[:, None] - np.arange(length)), 0)


def _tensorflow(length: int) -> np.ndarray:
    """TensorFlow 1 lines up the first pixels, and not the pictures' edges."""
    return _bilinear(length, np.arange(SIZE, dtype=np.float32) * np.float32(length / SIZE))


def _pytorch(length: int) -> np.ndarray:
    positions = (np.arange(SIZE) + 0.5) * np.float32(length / SIZE) - 0.5
    return _bilinear(length, positions.astype(np.float32))


def _clean(length: int) -> np.ndarray:
    """Pillow's bicubic: Keys' kernel for a = -0.5, widened to antialias when it shrinks."""
    scale = length / SIZE
    centres = (np.arange(SIZE)[:, None] + 0.5) * scale - 0.5
    x = np.minimum(abs(centres - np.arange(length)) / max(scale, 1), 2)
    weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (x - 1) * (x - 2) ** 2)
    return weights / weights.sum(1, keepdims=True)


class Method(NamedTuple):
    matrix: Callable[[int], np.ndarray]  # [299, length]
    grey: float  # the pixel value that becomes 0


METHODS = {
    "tensorflow": Method(_tensorflow, 128),
    "pytorch": Method(_pytorch, 127.5),
    "clean": Method(_clean, 128),
}


def check_resize(resize: str) -> None:
    if not (isinstance(resize, str) and resize in METHODS):
        raise UserError(f"resize is one of {', '.join(METHODS)}, not {resize!r}.")


def resize_batch(pixels: Array, resize: Resize) -> Array:
    """The network's input for [N, H, W, 3] pixels from 0 to 255."""
    rows, columns = (_matrix(resize, length).toarray() for length in pixels.shape[1:3])
    x = jnp.einsum(
        "ih,nhwc,jw->nijc", rows, pixels.astype(jnp.float32), columns, precision="highest"
    )
    return x.clip(0, 255) / METHODS[resize].grey - 1


def resize_into(out: np.ndarray, pixels: np.ndarray, resize: Resize) -> None:
    """The same for one [H, W, 3] image on the host, where a new size compiles nothing."""
    x = pixels
    for _ in ("columns", "rows"):
        x = cv2.transpose(x)  # NumPy is five times slower at moving three channels
        x = (_matrix(resize, len(x)) @ x.reshape(len(x), -1)).reshape(SIZE, -1, 3)
    np.clip(x, 0, 255, out=out)
    out /= METHODS[resize].grey
    out -= 1


@lru_cache(1024)
def _matrix(resize: Resize, length: int) -> sparse.csr_array:
    return sparse.csr_array(METHODS[resize].matrix(length).astype(np.float32))
