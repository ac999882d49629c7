"""Named activations: every network gives them out in the same way."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import flax.linen as nn
from flax.traverse_util import flatten_dict
from jax import Array

# Both are Flax collections, since only those pass through `nn.remat` and `nn.jit`.
COLLECTION = "activations"
OFFSETS = "activation_offsets"  # added where they are given: their gradient is the activation's

Path = tuple[str, ...]


def record(module: nn.Module, x: Array, name: str = "") -> Array:
    """Offer `x` under the module's dotted path (or `name`), and pass it on."""
    scope = module.scope
    # Only an `apply` that names this collection gets it: not `init`, nor `mutable=True`.
    if scope is None or not isinstance(scope.mutable, Collection):
        return x
    if not scope.is_mutable_collection(COLLECTION):
        return x
    calls = 0
    while scope.has_variable(COLLECTION, key := f"{name}:{calls + 1}"):
        calls += 1
    if scope.get_variable(COLLECTION, f"{name}:{calls}") is not x:
        if scope.has_variable(OFFSETS, key):
            x = x + scope.get_variable(OFFSETS, key)
        scope.put_variable(COLLECTION, key, x)
    return x


def recording_every_module() -> AbstractContextManager[None]:
    """Offer the output of any Flax module, and not only of this package's named layers."""

    def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        y, module = method(*args, **kwargs), context.module
        inner = context.method_name == "__call__" and module.scope and module.path
        return record(module, y) if inner and isinstance(y, Array) else y

    return nn.intercept_methods(intercept)


def recorded_paths(recorded: Mapping[str, Any]) -> dict[str, Path]:
    """Where each name lies in the collection. A shared layer's earlier calls are `name:1`, ..."""
    paths, names = flatten_dict(dict(recorded)), {}
    for *module, key in paths:
        given, _, call = key.rpartition(":")
        earlier = (*module, f"{given}:{int(call) + 1}") in paths
        names[(given or ".".join(module)) + (f":{call}" if earlier else "")] = (*module, key)
    return names


def by_name(recorded: Mapping[str, Any]) -> OrderedDict[str, Array]:
    """The collection's arrays in the order of the computation. `jit` would sort a plain dict."""
    values = flatten_dict(dict(recorded))
    return OrderedDict((name, values[path]) for name, path in recorded_paths(recorded).items())


def activations(
    module: nn.Module,
    variables: Mapping[str, Any],
    images: Array,
    *,
    mutable: Sequence[str] | None = None,
    **options: Any,
) -> Any:
    """Every named layer's output by its dotted path, in the order of the computation.

    A network adds `feature_map`, the input of its global pool where it has one, `embedding`, the
    input of its classifier, and `logits`.

    Args:
        module, variables, images: as for `module.apply`.
        mutable: collections to update, such as `["batch_stats"]`.
        **options: go to `module.apply`, such as `train=True` and `rngs`.

    Returns:
        The outputs by name. With `mutable`, a pair of those and the updated collections.

    Example:
        block = jax.jit(lambda v, x: fi.activations(net, v, x)["Mixed_6e"])(variables, images)
    """
    asked = [mutable] if isinstance(mutable, str) else mutable or ()
    state = dict(module.apply(variables, images, mutable=[COLLECTION, *asked], **options)[1])
    outputs = by_name(state.pop(COLLECTION, {}))
    return outputs if mutable is None else (outputs, state)
