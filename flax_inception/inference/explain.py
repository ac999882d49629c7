"""Class activation maps (Zhou et al., arXiv:1512.04150): where a network saw what it names."""

from collections.abc import Sequence
from functools import partial

import jax
import numpy as np

from ..errors import UserError
from ..layers import Network, activations
from ..ops import plain
from . import bulk
from .classifier import Classifier
from .inputs import Images, as_source
from .model import Model


def explainable(model: Classifier) -> Model:
    """`model`, if it has such maps."""
    if isinstance(model, Model) and isinstance(model.module, Network):
        batch = jax.ShapeDtypeStruct((1, *model.preprocessing.shape), np.float32)
        with plain():
            named = jax.eval_shape(partial(activations, model.module), model.variables, batch)
        if "feature_map" in named:
            return model
    raise UserError(
        "A class activation map needs a single network that ends in global average pooling: "
        "any Inception network, but not LeNet, AlexNet, VGG or an ensemble."
    )


def activation_maps(model: Model, images: Images, classes: Sequence[int]) -> np.ndarray:
    """For each picture, its class's logit at every cell of the last grid, as [N, h, w].

    The pool and the dense layer are linear, so they can swap places: a map's mean is the logit.
    """
    source = as_source(images)
    if not 0 < len(source) == len(classes) or not set(classes) <= set(range(len(model.labels))):
        raise UserError(f"Give each picture one class index from 0 to {len(model.labels) - 1}.")
    batches = explainable(model).stream("feature_map", source, watch=bulk.refuse)
    features = np.concatenate([outputs.values[:, 0] for outputs in batches])
    head = model.variables["params"][model.module.classifier]
    kernel, bias = np.asarray(head["kernel"]), np.asarray(head["bias"])
    if len(bias) == 1:  # the evidence for no is that against yes
        kernel, bias = np.c_[-kernel, kernel], np.r_[-bias, bias]
    kernel, bias = kernel[:, list(classes)], bias[list(classes)]
    return bulk.finite(np.einsum("nhwc,cn->nhw", features, kernel) + bias[:, None, None])
