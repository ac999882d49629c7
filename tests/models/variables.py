"""Seeded variables for any module, without the cost of compiling its `init`."""

import jax
import numpy as np


def random_variables(module, input_shape):
    """Kernels that keep the activations' size, and biases and statistics that are not trivial."""
    rng = np.random.default_rng(0)

    def fill(path, leaf):
        noise = rng.random(leaf.shape, np.float32) - np.float32(0.5)
        if path[-1].key == "kernel":
            return noise * np.float32(np.sqrt(18 / np.prod(leaf.shape[:-1])))
        return noise / 4 + np.float32(path[-1].key in ("scale", "var"))

    images = jax.ShapeDtypeStruct((1, *input_shape), np.float32)
    return jax.tree.map_with_path(fill, jax.eval_shape(module.init, jax.random.key(0), images))
