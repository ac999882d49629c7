"""The pure functions that `compile` jits: calibrating, preparing kernels, and the forward pass."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..layers import Network, activations
from ..layers.preparing import PREPARED, RANGES
from ..models import describe
from ..ops import compiling_for
from ..ops.copying import convert
from . import stages
from .stages import Stage

Precision = Literal["float32", "bfloat16", "int8"]
Variables = Mapping[str, Any]

LAYERS_UP_TO = {"logits": slice(None), "embedding": slice(-1)}


class Inference:
    """One network at one precision, for one platform, up to the activation named `output`."""

    def __init__(self, module: nn.Module, precision: Precision, output: str, platform: str) -> None:
        self.module, self.output, self.platform = module, output, platform
        self.dtype = jnp.float32 if precision == "float32" else jnp.bfloat16  # between layers
        # A user's network stays whole: Flax may name its layers by the order in which they run.
        self.staged = platform == "cpu" and output in LAYERS_UP_TO and bool(describe(module)[0])

    def ranges(self, variables: Variables, images: np.ndarray) -> Any:
        """The collection of what these images bring to each layer, which int8 is scaled by."""

        @jax.jit
        def measure(variables: Variables, image: Array) -> Any:
            with self._tracing():
                return self.module.apply(variables, image[None], mutable=RANGES)[1]

        each = jax.device_get([measure(variables, image) for image in images])
        return jax.tree.map(lambda *ranges: np.concatenate(ranges), *each)

    def plan(self, variables: Variables, shape: tuple[int, ...]) -> list[Stage]:
        """The stages that a batch of `shape` goes through."""
        if not self.staged or shape[0] == 1:
            return [Stage(shape)]
        return stages.cut(cast(Network, self.module), variables, shape, LAYERS_UP_TO[self.output])

    def prepare(self, plan: Sequence[Stage], variables: Variables) -> Variables:
        """The collection of folded kernels, each in the form that suits its stage."""
        kernels: dict[str, Any] = {}
        for shape, layers in plan:
            part: dict[str, Any] = {"method": Network.trail, "layers": layers} if layers else {}
            with self._tracing():  # no kernel depends on the images, so XLA drops the network
                x = jnp.zeros(shape, self.dtype)
                _, filled = self.module.apply(variables, x, mutable=PREPARED, **part)
            kernels |= filled.get(PREPARED, {})
        return {PREPARED: kernels}

    def forward(self, plan: Sequence[Stage], variables: Variables, images: Array) -> Array:
        def apply(stage: Stage, x: Array) -> Any:
            x = convert(x, dtype=self.dtype)
            if stage.layers:
                return self.module.apply(variables, x, stage.layers, method=Network.trail)[-1]
            if self.output == "logits":
                return self.module.apply(variables, x)
            return activations(self.module, variables, x)[self.output]

        with self._tracing():
            return stages.run(apply, plan, images).astype(jnp.float32)

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        # Unless it is asked not to, a GPU or TPU rounds float32 products.
        exact = "highest" if self.dtype == jnp.float32 else None
        with compiling_for(self.platform), jax.default_matmul_precision(exact):
            yield
