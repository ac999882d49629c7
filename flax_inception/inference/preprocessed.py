"""The check that a batch of floats is fit for a network."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..compiler.platforms import shares_host_memory
from ..data.preprocessing import Preprocessing
from ..errors import UserError
from ..weights.unstated import Unstated

# How far outside the range of normalised pixels a batch may lie: Gaussian noise, as in timings and
# tests, must pass, and unnormalised 0 to 255 must not.
SLACK = 8


def check_batch(batch: Any, preprocessing: Preprocessing) -> Any:
    """`batch` as float32, if it could have come from `model.preprocess`, at any image size."""
    if not hasattr(batch, "__array__") and not isinstance(batch, jax.Array):
        raise UserError(f"Expected the array of model.preprocess, not a {type(batch).__name__}.")
    batch = batch if isinstance(batch, jax.Array) else np.asarray(batch)
    channels = preprocessing.shape[2]
    if not jnp.issubdtype(batch.dtype, jnp.floating):
        raise UserError(f"Expected normalised floats, not {batch.dtype}: use model.preprocess.")
    if batch.ndim == 4 and batch.shape[1] == channels != batch.shape[3]:
        raise UserError(
            f"A batch of shape {batch.shape} is channels-first (NCHW). "
            "Pass [N, H, W, C]: batch.transpose(0, 2, 3, 1)."
        )
    if batch.ndim != 4 or batch.shape[3] != channels or 0 in batch.shape[1:]:
        raise UserError(f"Expected a batch of shape [N, H, W, {channels}], not {batch.shape}.")
    batch = batch.astype(np.float32, copy=False)
    if batch.size and not isinstance(batch, jax.core.Tracer):
        _check_range(batch, *pixel_range(preprocessing))
    return batch


def pixel_range(preprocessing: Preprocessing) -> tuple[float, float]:
    """From black to white, once they are normalised."""
    if isinstance(preprocessing, Unstated):
        return -np.inf, np.inf
    channels = list(zip(preprocessing.mean, preprocessing.std, strict=True))
    return min(-mean / std for mean, std in channels), max(
        (1 - mean) / std for mean, std in channels
    )


def _check_range(batch: Any, black: float, white: float) -> None:
    on_host = isinstance(batch, np.ndarray) or shares_host_memory()
    low, high = map(float, _ends(np.asarray(batch)) if on_host else _extremes(batch))
    if not black - SLACK <= low <= high <= white + SLACK:
        raise UserError(
            f"The batch's values run from {low:g} to {high:g}, but this model's normalised pixels "
            f"from {black:.3g} to {white:.3g}. For pixels of 0 to 255, pass them as "
            "uint8 to model.preprocess."
        )


def _ends(batch: Any) -> tuple[Any, Any]:
    return batch.min(), batch.max()


_extremes = jax.jit(_ends)
