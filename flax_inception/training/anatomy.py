"""What one trace tells of any Flax module: its variables, its layers' order, and its head."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from ..inference.features import check_layer
from ..layers import Auxiliary, Dense
from ..layers.foreign import adapt
from ..layers.recording import Path
from .state import Trainable, Tree


class Anatomy(NamedTuple):
    shapes: Tree  # of the variables
    layers: list[Path]  # in the order of their first calls
    auxiliary: list[Path]
    linear_head: bool  # the logits are the output of `classifier`, a plain dense layer

    def from_layer(self, name: str) -> Trainable:
        """The parameters of this layer and of all that run after it, and the auxiliary heads'."""
        names = [".".join(path) for path in self.layers]
        check_layer(name, names)
        learns = {path: place >= names.index(name) for place, path in enumerate(self.layers)}

        def trainable(path: Path) -> bool:
            owners = [path[:depth] for depth in range(len(path), 0, -1) if path[:depth] in learns]
            return not owners or learns[owners[0]] or any(o in self.auxiliary for o in owners)

        return trainable


def anatomy(module: nn.Module, shape: tuple[int, ...]) -> Anatomy:
    """For images of this shape. Nothing is computed."""
    layers: dict[Path, nn.Module] = {}
    head, head_outputs, linear_head = (getattr(module, "classifier", None),), [], False

    def note(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if context.method_name != "__call__" or not (layer.scope and layer.path):
            return call(*args, **kwargs)
        layers.setdefault(layer.path, layer)
        y = call(*args, **kwargs)
        if layer.path == head:
            head_outputs.append(y if args and _is_linear(layer) else None)
        return y

    def initialise() -> Tree:
        nonlocal linear_head
        images = jnp.zeros((1, *shape), jnp.float32)
        with nn.intercept_methods(note):
            y, variables = adapt(module).init_with_output(jax.random.key(0), images)
        linear_head = len(head_outputs) == 1 and head_outputs[0] is y
        return nn.unbox(variables)

    shapes = jax.eval_shape(initialise)
    auxiliary = [path for path, layer in layers.items() if isinstance(layer, Auxiliary)]
    return Anatomy(shapes, list(layers), auxiliary, linear_head)


def _is_linear(layer: Any) -> bool:
    return (type(layer) is Dense and not layer.relu) or (type(layer) is nn.Dense and layer.use_bias)
