"""Models that compile in a moment."""

import jax
import numpy as np

from flax_inception.data.preprocessing import Preprocessing
from flax_inception.inference.model import Model
from flax_inception.layers import BatchNorm, Conv, GlobalAveragePool, Network

LABELS = ("cat", "dog", "sea lion", "owl", "=1+1", "café <b>[red]", "T-shirt/top")
WORDNET_IDS = tuple(f"n{number:08}" for number in range(len(LABELS)))


class Small(Network):
    def layers(self):
        yield Conv(8, 3, 2, name="conv1")
        yield Conv(16, 3, 2, norm=BatchNorm(), name="conv2")
        yield GlobalAveragePool()


def model_of(module, preprocessing, seed=0):
    rng = np.random.default_rng(seed)

    def values(path, leaf):
        if path[-1].key in ("var", "scale"):
            return rng.uniform(0.5, 1.5, leaf.shape).astype(np.float32)
        deviation = (2 / np.prod(leaf.shape[:-1])) ** 0.5 if leaf.ndim > 1 else 0.05
        return rng.normal(0, deviation, leaf.shape).astype(np.float32)

    images = np.zeros((1, *preprocessing.shape), np.float32)
    shapes = jax.eval_shape(module.init, jax.random.key(0), images)
    return Model(module, jax.tree.map_with_path(values, shapes), preprocessing, LABELS, WORDNET_IDS)


def small_model(size=16, seed=0):
    return model_of(Small(len(LABELS)), Preprocessing(size), seed)


def plain_logits(model, crops):
    """The reference: one `apply` on uint8 crops, without batching, threads or `compile`."""
    images = np.asarray(crops, np.float32) / 127.5 - 1
    return np.asarray(jax.jit(model.module.apply)(model.variables, images), np.float64)


def probabilities(model, crops):
    weights = np.exp(plain_logits(model, crops))
    return weights / weights.sum(-1, keepdims=True)
