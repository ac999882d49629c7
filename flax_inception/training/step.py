"""The loss and the train step: pure functions of one device's share of the batch."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array, lax

from ..data.preprocessing import Preprocessing
from ..errors import UserError
from ..layers import AUX_LOGITS
from ..layers.conv import frozen_statistics
from ..layers.foreign import adapt, convolves_plainly, flax_layers_across_devices
from ..models import describe
from ..ops import across_devices, plain
from ..ops.dtypes import widen
from .optimisers import optimiser, schedule
from .packing import Buffers, Packing, Tree
from .recipes import Recipe

AXIS = "batch"
METRICS = ("loss", "accuracy", "learning_rate")
Groups = list[list[int]] | None


class Weights(NamedTuple):
    """A module's variables, packed, by what training does to them."""

    learned: Buffers
    statistics: Buffers
    fixed: Buffers


class State(NamedTuple):
    """All that one step hands to the next."""

    step: Any
    seed: Any
    weights: Weights
    optimiser: optax.OptState
    average: Buffers | None


def classification_loss(logits: Array, aux_logits: Any, labels: Array, recipe: Recipe) -> Array:
    """The smoothed cross-entropy of the classifier, plus a share of each auxiliary head's."""
    targets = jax.nn.one_hot(labels, logits.shape[-1], dtype=widen(logits).dtype)
    targets = optax.smooth_labels(targets, recipe.label_smoothing)
    main, *auxiliary = (
        optax.softmax_cross_entropy(widen(head), targets).mean()
        for head in (logits, *jax.tree.leaves(aux_logits))
    )
    return main + recipe.aux_weight * sum(auxiliary)


class Learner:
    """A module and a recipe, as pure functions. `examples` is the size of the training split."""

    def __init__(
        self, module: nn.Module, recipe: Recipe, preprocessing: Preprocessing, examples: int
    ) -> None:
        if recipe.precision == "float64" and jnp.result_type(float) != np.float64:
            raise UserError("Training in float64 needs JAX_ENABLE_X64=1 in the environment.")
        self.module, self.recipe, self.preprocessing = adapt(module), recipe, preprocessing
        self.dtype = np.dtype(np.float64 if recipe.precision == "float64" else np.float32)
        self.classifier = getattr(module, "classifier", None)
        self.rate = schedule(recipe, examples)
        self.optimiser = optimiser(recipe, self.rate)
        once = {"xla_backend_optimization_level": 0}  # it runs once, so compiling is its cost
        self.initialise = jax.jit(self._initialise, compiler_options=once)
        self.shapes = self.initialise.eval_shape(0)
        roles: dict[str, dict[tuple[str, ...], Any]] = {role: {} for role in Weights._fields}
        for path, leaf in flatten_dict(self.shapes).items():
            roles[self._role(path)][path] = leaf
        self.learned, self.statistics, self.fixed = (
            Packing(unflatten_dict(leaves), self.dtype) for leaves in roles.values()
        )
        # Inside a loop, a CPU takes over ten times as long for the gradient of XLA's convolution.
        # This package's networks never ask for it, but a user's module may.
        learns_windows = any(leaf.ndim > 2 for leaf in roles["learned"].values())
        at_risk = learns_windows and not describe(module)[0] and jax.default_backend() == "cpu"
        part = recipe.batch_size // recipe.accumulate
        images = jax.ShapeDtypeStruct((part, *preprocessing.shape), jnp.float32)
        self.unrolled = at_risk and convolves_plainly(self.module, self.shapes, images, AXIS)

    def step(
        self, state: State, images: Array, labels: Array, groups: Groups = None
    ) -> tuple[State, Array]:
        """Learn from one batch of uint8 images. Gives the new state, and the `METRICS`."""
        key = jax.random.fold_in(jax.random.key(state.seed), state.step)
        with (
            across_devices(AXIS, groups),
            flax_layers_across_devices(),
            nullcontext() if self.recipe.updates_statistics else frozen_statistics(),
            nullcontext() if self.recipe.precision == "bfloat16" else _full_precision(),
        ):
            gradient, statistics, scores = self._accumulate(state.weights, images, labels, key)
        gradient, scores = lax.pmean((gradient, scores), AXIS)
        if groups:  # each group has seen its own batch statistics
            statistics = lax.pmean(statistics, AXIS)

        learned = state.weights.learned
        updates, optimiser = self.optimiser.update(gradient, state.optimiser, learned)
        learned = optax.apply_updates(learned, updates)
        average = state.average
        if self.recipe.averaging:
            # The decay starts low, or a short run's average would be mostly its initial weights.
            age = state.step.astype(self.dtype)
            decay = jnp.minimum(self.recipe.averaging, (1 + age) / (10 + age))
            average = optax.incremental_update(learned, average, 1 - decay)

        weights = Weights(learned, statistics, state.weights.fixed)
        metrics = jnp.append(scores, self.rate(state.step)).astype(self.dtype)
        return State(state.step + 1, state.seed, weights, optimiser, average), metrics

    def logits(self, weights: Weights, images: Array) -> Array:
        """Inference on uint8 images, at the precision of the stored weights."""
        inputs = self._normalise(images).astype(self.dtype)
        with _full_precision():
            return widen(cast(Array, self.module.apply(self.unpack(weights), inputs)))

    def first_state(self, variables: Mapping[str, Any], seed: int) -> State:
        weights = self.pack(variables)
        average = weights.learned if self.recipe.averaging else None
        optimiser = self.optimiser.init(weights.learned)
        return State(np.int32(0), np.int32(seed), weights, optimiser, average)

    def pack(self, variables: Mapping[str, Any]) -> Weights:
        variables = jax.device_get(variables)
        return Weights(*(p.pack(variables) for p in (self.learned, self.statistics, self.fixed)))

    def unpack(self, weights: Weights) -> Tree:
        packings = (self.learned, self.statistics, self.fixed)
        return merge(*(p.unpack(buffers) for p, buffers in zip(packings, weights, strict=True)))

    def _gradient(
        self, weights: Weights, images: Array, labels: Array, key: Array
    ) -> tuple[Buffers, Buffers, Array]:
        """The packed gradient, the new batch statistics, and the loss and accuracy."""
        inputs = self._normalise(images).astype(self.recipe.precision)
        others = self.statistics.unpack(weights.statistics), self.fixed.unpack(weights.fixed)
        # Flax serves any other stream that a module asks for from `params`.
        rngs = {"dropout": key, "params": jax.random.fold_in(key, lax.axis_index(AXIS))}

        def loss_of(learned: Tree) -> tuple[Array, Any]:
            logits, changed = self.module.apply(
                merge(learned, *others),
                inputs,
                train=self.recipe.updates_statistics or not self.recipe.freeze,
                rngs=rngs,
                mutable=["batch_stats", AUX_LOGITS],
            )
            loss = classification_loss(logits, changed.get(AUX_LOGITS), labels, self.recipe)
            return loss, ((logits.argmax(-1) == labels).mean(dtype=loss.dtype), changed)

        differentiated = jax.value_and_grad(loss_of, has_aux=True)
        (loss, (accuracy, changed)), gradient = differentiated(self.learned.unpack(weights.learned))
        scores = jnp.stack([loss, accuracy]).astype(self.dtype)
        return self.learned.pack(gradient), self.statistics.pack(changed), scores

    def _accumulate(
        self, weights: Weights, images: Array, labels: Array, key: Array
    ) -> tuple[Buffers, Buffers, Array]:
        """`_gradient`, averaged over the parts of the batch."""
        parts = self.recipe.accumulate
        if parts == 1:
            return self._gradient(weights, images, labels, key)

        def add_part(part: Array, totals: Any) -> Any:
            # Every `parts`-th example, so that a part holds the same ones on any number of devices.
            batch = (x.reshape(-1, parts, *x.shape[1:])[:, part] for x in (images, labels))
            current = weights._replace(statistics=totals[1])
            gradient, statistics, scores = self._gradient(
                current, next(batch), next(batch), jax.random.fold_in(key, part)
            )
            gradient = optax.tree.add_scale(totals[0], 1 / parts, gradient)
            return gradient, statistics, totals[2] + scores / parts

        zeros = optax.tree.zeros_like(weights.learned)
        totals = zeros, weights.statistics, jnp.zeros(2, self.dtype)
        return lax.fori_loop(0, parts, add_part, totals, unroll=self.unrolled)

    def _normalise(self, images: Array) -> Array:
        if self.dtype != np.float64:
            return self.preprocessing.normalise(images)
        # How XLA rounds that float32 arithmetic depends on the batch's shape, which would show in
        # float64. A table of the 256 levels is the same everywhere.
        channels = np.arange(images.shape[-1])
        ramp = np.arange(256, dtype=np.uint8)[:, None].repeat(len(channels), 1)
        levels = jnp.asarray(self.preprocessing.normalise(ramp))
        return levels[images[..., ::-1] if self.preprocessing.bgr else images, channels]

    def _initialise(self, seed: Array) -> Tree:
        images = jnp.zeros((1, *self.preprocessing.shape), jnp.float32)
        with plain():  # quicker to trace, and the variables are the same
            return nn.unbox(self.module.init(jax.random.key(seed), images))

    def _role(self, path: tuple[str, ...]) -> str:
        if path[0] == "batch_stats" and self.recipe.updates_statistics:
            return "statistics"
        if path[0] == "params" and (path[1] == self.classifier or not self.recipe.freeze):
            return "learned"
        return "fixed"


def _full_precision() -> AbstractContextManager[None]:
    """Unless it is asked not to, a GPU or TPU rounds the factors of float32 products."""
    return jax.default_matmul_precision("highest")


def merge(*trees: Tree) -> Tree:
    return unflatten_dict({k: leaf for tree in trees for k, leaf in flatten_dict(tree).items()})
