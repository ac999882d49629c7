"""XLA's own convolution, for few channels, with its operands in the shapes that it is quick at."""

import jax.numpy as jnp
from jax import Array, lax

from ..dtypes import widen
from ..window import LAYOUT, Window
from .copying import convert
from .sizes import largest_divisor

FEWEST_CHANNELS = 8
FEWEST_FEATURES = 32  # with fewer, XLA leaves its quick convolution for a slow one


def convolve(x: Array, kernel: Array, window: Window) -> Array:
    """The wide sums of `x` and a wide kernel."""
    channels, features = kernel.shape[2:]
    if channels >= FEWEST_CHANNELS:
        return window.convolve(widen(x), _filled(kernel))[..., :features]
    # The channels pass for columns, and the outputs of neighbouring pixels for more features.
    (height, width), stride = window.output(x.shape), window.stride
    abreast = largest_divisor(width, FEWEST_FEATURES // features)
    shifts = [(i * stride, (abreast - 1 - i) * stride) for i in range(abreast)]
    kernel = jnp.concatenate([jnp.pad(kernel, [(0, 0), s, (0, 0), (0, 0)]) for s in shifts], -1)
    rows, (left, right) = window.padding
    sums = lax.conv_general_dilated(
        convert(x, dtype=kernel.dtype).reshape(*x.shape[:2], -1, 1),
        _filled(kernel).reshape(len(kernel), kernel.shape[1] * channels, 1, -1),
        (stride, stride * channels * abreast),
        (rows, (left * channels, right * channels)),
        dimension_numbers=LAYOUT,
    )
    return sums[..., : abreast * features].reshape(len(x), height, width, features)


def _filled(kernel: Array) -> Array:
    return jnp.pad(kernel, [(0, 0)] * 3 + [(0, max(FEWEST_FEATURES - kernel.shape[-1], 0))])
