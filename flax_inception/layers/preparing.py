"""The unsaved collections that `compile` fills: input ranges for int8, then prepared kernels.

A layer fills one only in an `apply` that makes that collection, and no other, mutable.
"""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from ..ops.arranged import Arranged
from ..ops.quantised import Quantised, Seen, suits_int8
from ..ops.window import Window
from .recording import is_filling

RANGES = "ranges"
PREPARED = "prepared"


class Prepared(NamedTuple):
    kernel: Arranged | Quantised
    bias: Array


def prepared(
    layer: nn.Module, x: Array, window: Window, fold: Callable[[], tuple[Array, Array]]
) -> Prepared | None:
    """The layer's prepared kernel, if this is a compiled network. `fold` gives kernel and bias."""
    if is_filling(layer, RANGES) and suits_int8(x, window):
        layer.sow(RANGES, "input", Seen.of(x))
    if is_filling(layer, PREPARED):
        kernel, bias = fold()
        calls: tuple[Seen, ...] = layer.get_variable(RANGES, "input", ())
        if calls:
            seen = Seen(*map(jnp.concatenate, zip(*calls, strict=True)))
            ready = Prepared(Quantised.of(kernel, window.stride, seen), bias)
        else:
            ready = Prepared(Arranged.of(kernel, x, window), bias)
        layer.put_variable(PREPARED, "weights", ready)
    return layer.get_variable(PREPARED, "weights")
