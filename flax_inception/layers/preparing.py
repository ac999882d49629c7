"""The unsaved collections that `compile` fills: input ranges for int8, then prepared kernels.

A layer fills one only in an `apply` that makes that collection, and no other, mutable.
"""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from ..ops.prepared import Arranged, Quantised
from ..ops.window import Window
from .recording import is_filling

RANGES = "ranges"
PREPARED = "prepared"
FEWEST_INT8_CHANNELS = 16  # so the image's own layer, which is slow in int8, stays in floats


class Prepared(NamedTuple):
    kernel: Arranged | Quantised
    bias: Array


def prepared(
    layer: nn.Module, x: Array, window: Window, fold: Callable[[], tuple[Array, Array]]
) -> Prepared | None:
    """The layer's prepared kernel, if this is a compiled network. `fold` gives kernel and bias."""
    if is_filling(layer, RANGES) and x.shape[-1] >= FEWEST_INT8_CHANNELS:
        layer.sow(RANGES, "input", jnp.stack([x.min((1, 2, 3)), x.max((1, 2, 3))]))
    if is_filling(layer, PREPARED):
        kernel, bias = fold()
        if seen := layer.get_variable(RANGES, "input"):
            lows, highs = jnp.concatenate(seen, axis=1)
            ready = Prepared(Quantised.of(kernel, lows.min(), highs.max()), bias)
        else:
            ready = Prepared(Arranged.of(kernel, x, window), bias)
        layer.put_variable(PREPARED, "weights", ready)
    return layer.get_variable(PREPARED, "weights")
