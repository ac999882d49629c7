"""Users' own Flax modules, made to behave as this package's networks do."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import flax.linen as nn
import jax
from jax import Array

from . import batch_axis
from .conv import statistics_are_frozen

# The usual names of a module's mode argument, each with the value that means training.
MODE_ARGUMENTS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


class Adapted(nn.Module):
    """`module`, with its variables unchanged, called as `(x, train=False)`."""

    module: nn.Module

    def setup(self) -> None:
        nn.share_scope(self, self.module)

    def __call__(self, x: Array, train: bool = False) -> Array:
        accepted = inspect.signature(self.module.__call__).parameters
        modes = {name: train == on for name, on in MODE_ARGUMENTS.items() if name in accepted}
        return self.module(x, **modes)


def adapt(module: nn.Module) -> nn.Module:
    """A module that takes `train=`, and does inference without it. Ours come back as they are."""
    train = inspect.signature(module.__call__).parameters.get("train")
    return module if train is not None and train.default is False else Adapted(module)


def flax_layers_across_devices() -> AbstractContextManager[None]:
    """Make `nn.BatchNorm` and `nn.Dropout` follow `across_devices` and `frozen_statistics`.

    Left alone, each device would take its own batch statistics, and all would draw the same mask.
    """

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer, axis = context.module, batch_axis.current()
        if isinstance(layer, nn.BatchNorm) and context.method_name == "__call__":
            # The layer is `apply`'s own copy, so the user's module does not change.
            object.__setattr__(layer, "axis_name", axis.name)
            object.__setattr__(layer, "axis_index_groups", axis.groups)
            if statistics_are_frozen():
                object.__setattr__(layer, "use_running_average", True)
                args = args[:1]
                kwargs = {key: x for key, x in kwargs.items() if key != "use_running_average"}
        if isinstance(layer, nn.Dropout) and context.method_name == "__call__" and len(args) < 3:
            key = jax.random.fold_in(layer.make_rng(layer.rng_collection), axis.index())
            kwargs = {"rng": key, **kwargs}
        return call(*args, **kwargs)

    return nn.intercept_methods(intercept)
