"""Where each variable of a network sits in a PyTorch state dict, and in what shape."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import flatten_dict

from ..layers import Dense, Network
from ..models import ARCHITECTURES

LEAF_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}


class Slot(NamedTuple):
    """One variable: its path from the collection down, and its shape in Flax.

    `flat` marks a dense layer's kernel, whose inputs PyTorch flattens with the channels first.
    """

    path: tuple[str, ...]
    shape: tuple[int, ...]
    flat: bool

    @property
    def axes(self) -> tuple[int, ...]:
        """PyTorch's order of the axes: outputs, then input channels, then rows and columns."""
        return (3, 2, 0, 1) if len(self.shape) == 4 else tuple(reversed(range(len(self.shape))))

    @property
    def torch_shape(self) -> tuple[int, ...]:
        outputs, *inputs = (self.shape[axis] for axis in self.axes)
        return (outputs, math.prod(inputs)) if self.flat else (outputs, *inputs)

    def to_torch(self, value: np.ndarray) -> np.ndarray:
        return value.transpose(self.axes).reshape(self.torch_shape)

    def from_torch(self, value: np.ndarray) -> np.ndarray:
        unflattened = value.reshape([self.shape[axis] for axis in self.axes])
        return unflattened.transpose(np.argsort(self.axes))


def torch_name(architecture: str | None, path: Sequence[str]) -> str:
    """The name in PyTorch of the layer at `path`."""
    if architecture and ARCHITECTURES[architecture].flat_names:
        return "_".join(name for name in path if name != "conv")
    return ".".join(path)


def slots(
    architecture: str | None, module: nn.Module, image_shape: Sequence[int]
) -> dict[str, Slot]:
    """Every variable of `module` by its state-dict key. Nothing is computed, only traced."""
    dense_layers = set()

    def note_dense(method: Callable, args: Any, kwargs: Any, context: Any) -> Any:
        if isinstance(context.module, Dense):
            dense_layers.add(context.module.path)
        return method(*args, **kwargs)

    images = jax.ShapeDtypeStruct((1, *image_shape), np.float32)
    with nn.intercept_methods(note_dense):
        variables = nn.unbox(jax.eval_shape(lambda x: module.init(jax.random.key(0), x), images))
    return {
        f"{torch_name(architecture, path[1:-1])}.{LEAF_NAMES.get(path[-1], path[-1])}": Slot(
            path, leaf.shape, flat=path[-1] == "kernel" and path[1:-1] in dense_layers
        )
        for path, leaf in flatten_dict(variables).items()
    }


@lru_cache(maxsize=16)
def architecture_slots(
    architecture: str, network: Network, shape: tuple[int, ...]
) -> dict[str, Slot]:
    """`slots`, traced once for a port and for the check of its parts."""
    return slots(architecture, network, shape)
