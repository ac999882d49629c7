"""A small convolution with a known answer, through LLVM, XLA's interface and its threads."""

import jax
import numpy as np

from ...layers.window import POINT
from ..graph import FLOAT32, Conv, Tensor
from .backend import call
from .operations import add
from .region import Region
from .target import current


def self_test() -> None:
    """Its numbers are small and whole, so the answer is exact."""
    random = np.random.default_rng(0)
    images, kernel = (
        random.integers(-9, 9, s).astype(FLOAT32) for s in [(3, 64, 1, 200), (200, 130)]
    )
    x, out = Tensor(images.shape, FLOAT32), Tensor((3, 64, 1, 130), FLOAT32)
    region = Region(current(), set(), [x], [out])
    add(
        region,
        [Conv(x=x, out=out, kernel=kernel[None, None], window=POINT, dtype=FLOAT32, relu=True)],
    )
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        (result,) = call(region, [images], threads=2)
    if not np.array_equal(result, np.maximum(images @ kernel, 0)):
        raise ArithmeticError("a convolution gave the wrong answer")
