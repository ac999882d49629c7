"""A run, fully decided: its module, recipe and data, and the state that it starts from."""

import math
import re
import zlib
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from .. import models
from ..data.dataset import Dataset
from ..data.preprocessing import Preprocessing
from ..inference.model import Model
from ..layers.foreign import adapt
from ..weights.run import FORMAT, Description
from .anatomy import Anatomy, anatomy
from .head import Head
from .holding_out import Splits
from .loss import classification_loss
from .optimisers import optimiser, state_structure
from .recipes import OPTIMISER_SETTINGS, Recipe
from .settings import RESOLVED
from .state import Trainable, TrainState, Tree, everything, select

CURVE_POINTS, QUICK_IMAGES = 6, 6000  # a fine-tune's evaluations, and the images that cost little
PROBE_POINTS = 10
# A linear probe's steps take a millisecond, and its checkpoints hold the whole network.
CHECKPOINT_STEPS, PROBE_CHECKPOINT_STEPS = 1000, 50_000


@dataclass(frozen=True)
class Plan:
    """A run, fully decided. `requested_batch` is the batch before it was fitted to the devices."""

    module: nn.Module
    recipe: Recipe
    splits: Splits
    preprocessing: Preprocessing
    pretrained: Model | None
    requested_batch: int
    format: int = FORMAT
    origin: dict[str, str | None] = field(default_factory=dict)  # of the data and the weights
    asked: dict[str, Any] = field(default_factory=dict)  # which settings were no defaults

    @property
    def dataset(self) -> Dataset:
        return self.splits.dataset

    @property
    def steps(self) -> int:
        return self.recipe.total_steps(len(self.dataset.train))

    @property
    def evaluation_interval(self) -> int:
        """Whole epochs that cut the run into parts of about 200 steps, so evaluating is cheap.

        A fine-tune is short, and gets a curve unless that would cost more than its training.
        """
        if self.is_linear_probe:
            return math.ceil(self.steps / PROBE_POINTS)
        epoch = len(self.dataset.train) / self.recipe.batch_size
        part = self.steps / math.ceil(self.steps / 200)
        interval = math.ceil(max(1, round(part / epoch)) * epoch)
        if not self.pretrained:
            return interval
        images = max(self.steps * self.recipe.batch_size, QUICK_IMAGES)
        points = min(max(images // len(self.dataset.held_out), 2), CURVE_POINTS)
        return min(interval, math.ceil(self.steps / points))

    @property
    def checkpoint_interval(self) -> int:
        return PROBE_CHECKPOINT_STEPS if self.is_linear_probe else CHECKPOINT_STEPS

    @property
    def head(self) -> str:
        """The name of the last layer, if the module states it."""
        return getattr(self.module, "classifier", "")

    @property
    def is_linear_probe(self) -> bool:
        """Whether the head learns alone, from cached embeddings. Format 1 never did that."""
        return self.recipe.fixes_embeddings and self.format > 1 and self.anatomy.linear_head

    @cached_property
    def anatomy(self) -> Anatomy:
        return anatomy(self.module, self.preprocessing.shape)

    @cached_property
    def initialise(self) -> Any:
        """A compiled function from a seed to new variables."""

        def initialise(seed: jax.Array) -> Tree:
            images = jnp.zeros((1, *self.preprocessing.shape), jnp.float32)
            return nn.unbox(adapt(self.module).init(jax.random.key(seed), images))

        once = {"xla_backend_optimization_level": 0}  # it runs once, so compiling is its cost
        return jax.jit(initialise, compiler_options=once)

    @cached_property
    def shapes(self) -> Tree:
        # A new network is traced anyway, to be initialised.
        return self.anatomy.shapes if self.pretrained else self.initialise.eval_shape(0)

    @cached_property
    def trainable(self) -> Trainable:
        if self.recipe.train_from:
            return self.anatomy.from_layer(self.recipe.train_from)
        return (lambda path: path[0] == self.head) if self.recipe.freeze else everything

    @cached_property
    def class_weights(self) -> np.ndarray | None:
        """scikit-learn's `balanced`: each class counts the same, and the mean example 1."""
        if not self.recipe.class_weights:
            return None
        counts = np.bincount(self.dataset.train.strata(), minlength=len(self.dataset.classes))
        mean = counts.sum() / np.count_nonzero(counts)
        return mean / np.where(counts, counts, mean)

    def cast(self, variables: Tree) -> Tree:
        dtype = self.recipe.param_dtype
        return jax.tree.map(
            lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, variables
        )

    def create_state(self, variables: Tree) -> TrainState:
        """A linear probe's `variables` are those of its `Head`."""
        recipe = self.recipe
        auxiliary = [path[0] for path in self.anatomy.auxiliary] if self.pretrained else []
        return TrainState.create(
            Head(len(self.dataset.classes), self.head) if self.is_linear_probe else self.module,
            self.cast(variables),
            optimiser(recipe, len(self.dataset.train), [self.head, *auxiliary]),
            seed=recipe.seed,
            loss_fn=partial(
                classification_loss,
                label_smoothing=recipe.label_smoothing,
                aux_weight=recipe.aux_weight,
                class_weights=self.class_weights,
            ),
            trainable=self.trainable,
            ema_decay=recipe.averaging,
            accumulate=recipe.accumulate,
            train_mode=recipe.updates_statistics or not recipe.freeze,
            train_batch_norm=recipe.updates_statistics,
        )

    def describe(self) -> Description:
        architecture, options = models.describe(self.module)
        settings = asdict(self.recipe) | {
            "requested_batch": self.requested_batch,
            "asked": self.asked,
            "data": self.splits.fingerprint,
            "weights": self.pretrained and _checksum(self.pretrained.variables),
        }
        for resolved in RESOLVED:
            del settings[resolved]
        if self.recipe.custom_optimiser:
            custom = optimiser(self.recipe, len(self.dataset.train))
            opt_state = jax.eval_shape(custom.init, select(self.shapes["params"], self.trainable))
            settings |= dict.fromkeys(OPTIMISER_SETTINGS)
            settings["optimiser"] = f"Optax ({state_structure(opt_state)})"
        if architecture is None:
            settings["module"] = " ".join(re.sub(r" at 0x\w+", "", repr(self.module)).split())
        parts = architecture, options, self.preprocessing, self.dataset.classes, settings
        return Description(*parts, self.splits.provenance, self.format, self.origin)


def _checksum(variables: Any) -> str:
    checksum = 0
    for leaf in jax.tree.leaves(variables):
        checksum = zlib.crc32(np.asarray(leaf).tobytes(), checksum)
    return f"{checksum:08x}"
