"""A trained network under a new head, or behind a stem for other channels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from ..data.preprocessing import Preprocessing
from ..errors import UserError
from ..layers.foreign import Adapted
from ..layers.recording import Path
from ..weights import imagenet
from ..weights.labels import ClassNumbers
from .model import Model

Tree = Mapping[str, Any]


def with_classes(model: Model, num_classes: int) -> Model:
    """With a seeded random head and numbers for labels, unless it has so many classes already."""
    _check_count("num_classes", num_classes, " model.embed gives the features without a head.")
    inner = model.module.module if isinstance(model.module, Adapted) else model.module
    if not hasattr(inner, "num_classes"):
        raise UserError(f"A new head needs a num_classes field in {type(inner).__name__}.")
    if inner.num_classes == num_classes:
        return model
    module = inner.clone(num_classes=int(num_classes))
    module = module if inner is model.module else Adapted(module)
    initialise = _initialiser(module, model.preprocessing.shape, model.variables)

    def draw(paths: Sequence[Path]) -> dict[Path, Any]:  # XLA drops the work for all the others
        return jax.device_get(jax.jit(lambda: _chosen(initialise(), paths))())

    variables = carried_over(model.variables, jax.eval_shape(initialise), draw)
    labels = ClassNumbers.up_to(max(num_classes, 2))
    return replace(model, module=module, variables=variables, labels=labels, wordnet_ids=None)


def carried_over(
    old: Tree, shapes: Tree, draw: Callable[[Sequence[Path]], Mapping[Path, Any]]
) -> dict[str, Any]:
    """Variables of these `shapes`: the `old` ones where they fit, and elsewhere `draw`'s."""
    known, wanted = flatten_dict(nn.unbox(dict(old))), flatten_dict(dict(shapes))
    new = [path for path in wanted if path not in known or known[path].shape != wanted[path].shape]
    drawn = draw(new) if new else {}
    return unflatten_dict({path: (drawn if path in new else known)[path] for path in wanted})


def with_channels(model: Model, channels: int) -> Model:
    """For pictures of so many channels, each normalised as the one whose filters it takes."""
    _check_count("channels", channels)
    module, preprocessing = model.module, model.preprocessing
    before = preprocessing.shape[2]
    if channels == before:
        return model
    if getattr(module, "transform_input", False):  # it knows only three channels
        module, preprocessing = module.clone(transform_input=False), _transforming(preprocessing)
    order = np.arange(before)[:: -1 if preprocessing.bgr else 1]
    sources = np.resize(order, channels)

    def per_channel(values: Sequence[float]) -> tuple[float, ...]:
        return (float(np.mean(values)),) if channels == 1 else tuple(np.take(values, sources))

    mean, std = per_channel(preprocessing.mean), per_channel(preprocessing.std)
    preprocessing = replace(preprocessing, mean=mean, std=std, bgr=False)

    def draw(paths: Sequence[Path]) -> dict[Path, Any]:
        kernels = _chosen(nn.unbox(model.variables), paths)
        for path, kernel in kernels.items():
            if path[-1] != "kernel" or kernel.shape[2:-1] != (before,):
                raise UserError(
                    f"Only a convolution can take other channels, and {'.'.join(path[1:])} "
                    "depends on them too."
                )
        return {path: _stem(np.asarray(kernel), sources) for path, kernel in kernels.items()}

    shapes = jax.eval_shape(_initialiser(module, preprocessing.shape, model.variables))
    variables = carried_over(model.variables, shapes, draw)
    return replace(model, module=module, variables=variables, preprocessing=preprocessing)


def _stem(kernel: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """As timm: grey sums the filters, and other channels repeat them at the same total gain."""
    if len(sources) == 1:
        return kernel.sum(2, keepdims=True)
    return kernel[:, :, sources] * (kernel.shape[2] / len(sources))


def _transforming(preprocessing: Preprocessing) -> Preprocessing:
    """The normalisation that also does the work of torchvision's `transform_input`."""
    std = np.divide(preprocessing.std, 2 * np.array(imagenet.STD))
    mean = preprocessing.mean - (2 * np.array(imagenet.MEAN) - 1) * std
    return replace(preprocessing, mean=tuple(mean), std=tuple(std))


def _initialiser(module: nn.Module, shape: tuple[int, ...], like: Tree) -> Callable[[], Tree]:
    def initialise() -> Tree:
        made = nn.unbox(module.init(jax.random.key(0), jnp.zeros((1, *shape))))
        return {collection: made[collection] for collection in like if collection in made}

    return initialise


def _chosen(variables: Tree, paths: Sequence[Path]) -> dict[Path, Any]:
    flat = flatten_dict(dict(variables))
    return {path: flat[path] for path in paths}


def _check_count(name: str, count: Any, advice: str = "") -> None:
    if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
        raise UserError(f"{name} must be a whole number of at least 1, not {count!r}.{advice}")
