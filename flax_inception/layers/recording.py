"""Named activations: every network gives them out in the same way."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
from jax import Array

COLLECTION = "activations"


def record(module: nn.Module, x: Array, name: str | None = None) -> Array:
    """Offer `x` under the module's dotted path (or `name`), and pass it on."""
    # Only an `apply` that asks for just this collection gets it: not `init`, nor `mutable=True`.
    if module.scope is not None and module.scope.mutable == COLLECTION:
        # One flat table at the root keeps the order in which the layers ran.
        module.scope.root.put_variable(COLLECTION, name or ".".join(module.path), x)
    return x


def activations(
    module: nn.Module, variables: Mapping[str, Any], images: Array, **options: Any
) -> OrderedDict[str, Array]:
    """Every named layer's output by its dotted path, in the order of the computation.

    A network adds `feature_map`, the input of its global pool where it has one, `embedding`, the
    input of its classifier, and `logits`. `options` go to `module.apply`.
    """
    _, recorded = module.apply(variables, images, mutable=COLLECTION, **options)
    return OrderedDict(recorded.get(COLLECTION, {}))  # jit would sort a plain dict
