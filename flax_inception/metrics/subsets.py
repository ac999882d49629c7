"""KID and the Inception Score: means and deviations over subsets, drawn as torch-fidelity does."""

import numpy as np
from scipy.special import entr, softmax

SEED = 2020
KID_SUBSETS, KID_SUBSET_SIZE = 100, 1000
SPLITS = 10


def kernel_distance(samples: np.ndarray, reference: np.ndarray) -> tuple[float, float]:
    """The unbiased squared MMD under the kernel (x·y / d + 1)³. Smaller sets shrink the subsets."""
    size = min(KID_SUBSET_SIZE, len(samples), len(reference))
    random, estimates = np.random.RandomState(SEED), []
    for _ in range(KID_SUBSETS):
        x, y = (
            rows[random.choice(len(rows), size, replace=False)] for rows in (samples, reference)
        )
        within = sum(k.sum() - k.trace() for k in (_kernel(x, x), _kernel(y, y)))
        estimates.append(within / (size * (size - 1)) - 2 * _kernel(x, y).mean())
    return float(np.mean(estimates)), float(np.std(estimates))


def inception_score(logits: np.ndarray) -> tuple[float, float]:
    """exp of the mean KL divergence from a split's marginal. Samples often come sorted by class."""
    order, scores = np.random.RandomState(SEED).permutation(len(logits)), []
    for split in np.split(order, np.arange(1, SPLITS) * len(logits) // SPLITS):
        p = softmax(logits[split].astype(np.float64), axis=1)
        scores.append(np.exp(entr(p.mean(0)).sum() - entr(p).sum(1).mean()))
    return float(np.mean(scores)), float(np.std(scores))


def _kernel(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    base = (x @ y.T).astype(np.float64) / x.shape[1] + 1
    return base * base * base  # `** 3` calls `pow`
