"""What each device runs under `pmap`, from its share of the pixels to results that all have."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from ..data.preprocessing import Preprocessing
from ..inference.scoring import ExampleScores, score_examples
from . import step
from .recipes import Recipe
from .state import TrainState, Tree

AXIS = "batch"


@dataclass(frozen=True, eq=False)
class Replica:
    """It holds only settings, since `pmap` keeps each function that it has mapped for good."""

    recipe: Recipe
    preprocessing: Preprocessing
    schedule: optax.Schedule | None
    devices: int
    norm_groups: step.Groups

    def train(self, state: TrainState, data: Any) -> tuple[TrainState, step.Metrics, Array]:
        (images, labels), flags = data
        batch = self._normalise(images, self.recipe.precision), labels
        axis = AXIS if self.devices > 1 else None  # one device's all-reduce is still a copy
        new_state, metrics = step.train_step(state, batch, axis, self.norm_groups)
        if self.schedule:
            metrics["learning_rate"] = jnp.asarray(self.schedule(state.step))
        return new_state, metrics, lax.pmax(flags, AXIS)

    def update_batch_stats(self, state: TrainState, images: Array) -> Tree:
        images = self._normalise(images, self.recipe.precision)
        with step.data_parallel_layers(AXIS, self.norm_groups), step.matmul_precision(images.dtype):
            *_, model_state = step.forward(state, state.variables, images, step.step_key(state))
        if self.norm_groups:
            model_state = step.average_batch_stats(model_state, AXIS)
        return model_state["batch_stats"]

    def score(self, state: TrainState, batch: Any) -> ExampleScores:
        images, labels, indices = batch
        log_probabilities = step.eval_step(state, self._normalise(images, self.recipe.param_dtype))
        return lax.all_gather(score_examples(log_probabilities, labels, indices), AXIS, tiled=True)

    def _normalise(self, images: Array, dtype: Any) -> Array:
        if images.dtype != np.uint8:  # a linear probe's embeddings
            return images.astype(dtype)
        if self.recipe.precision != "float64":
            return self.preprocessing.normalise(images).astype(dtype)
        # How XLA rounds that float32 arithmetic depends on the batch's shape, which would show in
        # float64. A table of the 256 levels is the same everywhere.
        channels = np.arange(images.shape[-1])
        ramp = np.arange(256, dtype=np.uint8)[:, None].repeat(len(channels), 1)
        levels = jnp.asarray(self.preprocessing.normalise(ramp), dtype)
        return levels[images[..., ::-1] if self.preprocessing.bgr else images, channels]
