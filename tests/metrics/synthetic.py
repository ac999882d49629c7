"""Features without a network."""

import numpy as np

import flax_inception as fi
from flax_inception.metrics.features import WIDTHS, Settings

SETTINGS = Settings("tensorflow", "abc", "float32")


def rows(count, width, seed=0, shift=0.0):
    """Correlated and not negative, as a ReLU's are."""
    mixing = np.random.default_rng(99).normal(size=(6, width))
    random = np.random.default_rng(seed)
    values = random.normal(shift, 1, (count, 6)) @ mixing + random.normal(0, 0.3, (count, width))
    return values.clip(0).astype(np.float32)


def features(count, seed=0):
    return {name: rows(count, width, seed) for name, width in WIDTHS.items()}


def statistics(batch, metrics="fid", settings=SETTINGS):
    result = fi.FIDStatistics(settings, metrics)
    result.update(batch)
    return result
