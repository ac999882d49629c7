"""Samples deeper than 8 bits: which values mean black and white, and the scaling between them."""

import math

import numpy as np

from .raster import Levels

SAMPLE = 2**20  # pixels
OUTLIERS = 0.005  # the share of values at each end that may be hot, dead or overshoot
OVERSHOOT = 0.25  # of the range, as sharpening and resampling leave
UNUSED_BITS = 2  # with this many, a 16-bit file could be a camera's 14 bits


def find_levels(values: np.ndarray, declared: Levels | None, white: float | None) -> Levels:
    """For [H, W, C] colours. No few pixels decide them, and nothing is stretched to fit."""
    if values.dtype.itemsize == 1:
        return declared or (0, 255)
    if white is not None:
        return 0, white
    sample = trimmed_sample(values)
    usual = (0.0, 1.0) if values.dtype.kind == "f" else (0, np.iinfo(values.dtype).max)
    if not sample.size:
        return declared or usual
    low, high = float(sample[0]), float(sample[-1])
    floats = values.dtype.kind == "f"
    unit = floats and _holds(usual, low, high) and high >= 1 / 255
    # ImageMagick stores 0 to 1, and declares the picture's own extremes, times 65535 or not.
    extremes = unit and declared and (declared[0] > 0 or declared[1] > 255 * high)
    if declared and not extremes and _holds(declared, low, high):
        return declared
    if unit:
        return usual
    if not floats:
        full = np.iinfo(values.dtype)
        fills = high > full.max >> UNUSED_BITS and low <= full.min >> UNUSED_BITS
        if full.min == 0:  # a dark picture that was widened from 8 bits shows by its steps
            fills = high > full.max >> UNUSED_BITS or not (sample % (full.max // 255)).any()
        if fills:
            return full.min, full.max
    raise ValueError(
        f"its {8 * values.dtype.itemsize}-bit values run from {low:g} to {high:g}, and its header "
        "does not say how many bits are used or which value is white. State that value, such as "
        "4095 for 12 bits or 65535 for 16, with --white or Preprocessing(white=)"
    )


def alpha_levels(alpha: np.ndarray, white: float) -> Levels:
    """Alpha has the colours' depth, unless it plainly has its type's."""
    sample = trimmed_sample(alpha)
    high = sample[-1] if sample.size else 0
    if alpha.dtype.kind == "f":
        return 0, 1 if high <= 1 + OVERSHOOT else white
    return 0, white if high <= white else np.iinfo(alpha.dtype).max


def trimmed_sample(values: np.ndarray) -> np.ndarray:
    """Sorted values, without the outliers, nor the zeros and NaNs of an empty background."""
    step = math.ceil(math.sqrt(values.shape[0] * values.shape[1] / SAMPLE))
    sample = values[::step, ::step].ravel()
    sample = np.sort(sample[np.isfinite(sample) & (sample != 0)])
    outliers = max(int(OUTLIERS * len(sample)), values.shape[2])
    return sample[outliers:-outliers]


def to_uint8(values: np.ndarray, levels: Levels) -> np.ndarray:
    black, white = levels
    if values.dtype == np.uint8 and levels == (0, 255):
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = (values.astype(np.result_type(values, np.float32)) - black) * (
            255 / (white - black)
        )
    return np.rint(np.fmin(np.fmax(scaled, 0), 255)).astype(np.uint8)  # fmax makes NaN black


def _holds(levels: Levels, low: float, high: float) -> bool:
    slack = OVERSHOOT * (levels[1] - levels[0])
    return levels[0] - slack <= low and high <= levels[1] + slack
