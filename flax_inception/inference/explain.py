"""Where a network saw a class: Grad-CAM (arXiv:1610.02391), and CAM (arXiv:1512.04150)."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from numbers import Integral
from typing import Any
from weakref import WeakKeyDictionary

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from ..compiler.accelerate import accelerate
from ..data.batches import eval_batches
from ..errors import UserError
from ..layers import Network
from ..layers.recording import OFFSETS
from ..runtime import check_not_forked
from ..weights.unstated import require_stated
from . import bulk
from .classes import match_names
from .features import LayerOutput, check_layer, layer_outputs
from .inputs import Images, as_source
from .model import Model, check_model

Classes = int | str | Iterable[int | str] | None

MAX_BATCH = 8  # the backward pass keeps every later layer's output
LIKELIEST = -1

_programs = WeakKeyDictionary[Model, dict[str, Callable[..., Array]]]()


def grad_cam(
    model: Model, images: Images, classes: Classes = None, layer: str | None = None
) -> np.ndarray:
    """Grad-CAM: a layer's channels, each weighted by its mean gradient, summed, and cut at zero.

    Args:
        model: any `Model`, also of your own module.
        images: pictures, as `model.predict` takes them.
        classes: a label, a WordNet id or an index, or one for each picture. By default, each
            picture's likeliest. The gradient is that of the class's logit.
        layer: one of `model.layers` that has a grid. By default, the last such with weights.

    Returns:
        A map for each picture's centre crop, as float32 [N, h, w] on the layer's grid.

    Example:
        maps = fi.grad_cam(model, ["cat.jpg"], "tabby", layer="Mixed_6e")  # [1, 17, 17]
    """
    check_model(model, "grad_cam")
    check_not_forked()
    require_stated(model.preprocessing)
    name, source = grid_layer(model, layer), as_source(images, model.channels)
    targets = class_indices(model, classes, len(source))
    programs = _programs.setdefault(model, {})
    if name not in programs:
        programs[name] = jax.jit(partial(_grad_cam, model.module, name, model.layers[name]))
    maps = [np.zeros((0, *model.layers[name].shape[:2]), np.float32)]
    for batch in eval_batches(source, model.preprocessing, min(len(source), MAX_BATCH) or 1):
        bulk.refuse(0, len(source), batch.unreadable)
        crops = model.preprocessing.normalise(batch.images)
        found = programs[name](model.variables, crops, targets.take(batch.indices, mode="clip"))
        maps.append(np.asarray(found)[batch.mask])
    return bulk.finite(np.concatenate(maps))


def _grad_cam(
    module: nn.Module, name: str, layer: LayerOutput, variables: Any, images: Array, classes: Array
) -> Array:
    def score(offset: Array) -> tuple[Array, Array]:
        offsets = unflatten_dict({(OFFSETS, *layer.path): offset})
        outputs = layer_outputs(module, {**variables, **offsets}, images)
        logits = outputs["logits"]
        if logits.shape[1] == 1:  # the evidence for no is that against yes
            logits = jnp.concatenate([-logits, logits], 1)
        chosen = jnp.where(classes == LIKELIEST, logits.argmax(1), classes)
        return jnp.take_along_axis(logits, chosen[:, None], 1).sum(), outputs[name]

    with jax.default_matmul_precision("highest"):  # or a GPU or TPU rounds float32 products
        zeros = jnp.zeros((len(images), *layer.shape), layer.dtype)
        gradient, output = jax.grad(accelerate(score), has_aux=True)(zeros)
    weights = gradient.astype(jnp.float32).mean((1, 2), keepdims=True)
    return jax.nn.relu((weights * output).sum(-1))


def grid_layer(model: Model, layer: str | None) -> str:
    """`layer` if it has a grid, or by default the last layer that has weights and several cells."""
    grids = {name: each for name, each in model.layers.items() if len(each.shape) == 3}
    if not grids:
        raise UserError("Grad-CAM needs a layer whose output is a grid, and this network has none.")
    if layer is None:
        weights = flatten_dict(dict(model.variables.get("params", {})))
        owners = {path[:end] for path in weights for end in range(1, len(path))}
        return max(
            reversed(grids),
            key=lambda name: (max(grids[name].shape[:2]) > 1, grids[name].path[:-1] in owners),
        )
    check_layer(layer, model.layers)
    if layer not in grids:
        raise UserError(
            f"Grad-CAM needs a layer whose output is a grid, such as {grid_layer(model, None)}, "
            f"and that of {layer} has the shape {model.layers[layer].shape}."
        )
    return layer


def class_indices(model: Model, classes: Classes, pictures: int) -> np.ndarray:
    """Each picture's class, as an index or `LIKELIEST`."""
    if classes is None:
        return np.full(pictures, LIKELIEST, np.int32)
    given: Any = classes.tolist() if hasattr(classes, "tolist") else classes
    given = [*given] if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if len(given) not in (1, pictures):
        raise UserError(
            f"Give one class, or one for each of {pictures} pictures, not {len(given)}."
        )
    return np.resize(np.array([_class_index(model, each) for each in given], np.int32), pictures)


def _class_index(model: Model, given: Any) -> int:
    """Text is first a name, since classes may be called 1 to 10, and then a number."""
    count = len(model.labels)
    if isinstance(given, str):
        if (index := match_names([given], model.labels, model.wordnet_ids)[0]) is not None:
            return index
        if not given.isdecimal():
            near = difflib.get_close_matches(given, model.labels, cutoff=0)
            near = [label for label in model.labels if given.lower() in label.lower()][:8] or near
            raise UserError(
                f"The model has no single class called {given!r}. Its nearest labels are "
                f"{', '.join(map(repr, near))}. An index from 0 to {count - 1} will also do."
            )
        given = int(given)
    if isinstance(given, bool) or not isinstance(given, Integral) or not 0 <= int(given) < count:
        raise UserError(f"A class is a label or an index from 0 to {count - 1}, not {given!r}.")
    return int(given)


def activation_maps(model: Model, images: Images, classes: Sequence[int]) -> np.ndarray:
    """Class activation maps, for a network that ends in a global pool and one dense layer.

    Both are linear, so they can swap places: a map's mean is the class's logit.

    Args:
        model, images: as in `grad_cam`.
        classes: an index for each picture.

    Returns:
        The class's logit at every cell of the last grid, as [N, h, w].

    Example:
        maps = fi.activation_maps(model, ["cat.jpg"], [281])
    """
    if not (
        isinstance(model, Model)
        and isinstance(model.module, Network)
        and "feature_map" in model.layers
    ):
        raise UserError(
            "A class activation map needs a single network that ends in global average pooling, "
            "as the Inception networks do. grad_cam takes any network."
        )
    source = as_source(images, model.channels)
    if not 0 < len(source) == len(classes) or not set(classes) <= set(range(len(model.labels))):
        raise UserError(f"Give each picture one class index from 0 to {len(model.labels) - 1}.")
    features = model.features(source, "feature_map")["feature_map"]
    head = model.variables["params"][model.module.classifier]
    kernel, bias = np.asarray(head["kernel"]), np.asarray(head["bias"])
    if len(bias) == 1:  # the evidence for no is that against yes
        kernel, bias = np.c_[-kernel, kernel], np.r_[-bias, bias]
    kernel, bias = kernel[:, list(classes)], bias[list(classes)]
    return bulk.finite(np.einsum("nhwc,cn->nhw", features, kernel) + bias[:, None, None])
