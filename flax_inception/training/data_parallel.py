"""Data parallelism: the steps on every device of every host. Only this file knows `jax.pmap`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..compiler.platforms import compile_step
from ..data.preprocessing import Preprocessing
from ..errors import UserError
from ..inference.scoring import ExampleScores, score_examples
from . import step
from .recipes import Recipe
from .state import TrainState, Tree

T = TypeVar("T")
AXIS = "batch"


class DataParallel:
    """Runs the steps on the first `devices` devices of every host, and by default on all.

    States and results are replicated, and batches are sharded. No call waits for the devices.

    Example:
        state = parallel.replicate(state)
        state, metrics, _ = parallel.train_step(state, parallel.shard((images, labels)))
    """

    def __init__(
        self,
        recipe: Recipe,
        preprocessing: Preprocessing,
        devices: int | None = None,
        schedule: optax.Schedule | None = None,
    ) -> None:
        self.recipe, self.preprocessing, self.schedule = recipe, preprocessing, schedule
        self.local_devices = jax.local_devices()[:devices]
        hosts = range(jax.process_count())
        self.devices = [device for host in hosts for device in jax.local_devices(host)[:devices]]
        self.norm_groups = norm_groups(recipe.norm_group, len(self.devices))
        mesh = Mesh(np.array(self.devices), AXIS)
        self._replicated = NamedSharding(mesh, PartitionSpec())
        self._sharded = NamedSharding(mesh, PartitionSpec(AXIS))
        self._programs: dict[str, Callable[..., Any]] = {}

    def train_step(
        self, state: TrainState, batch: Any, flags: Sequence[float] = (0, 0)
    ) -> tuple[TrainState, step.Metrics, Array]:
        """Use up `state` to learn from a sharded batch of uint8 images and labels.

        Two `flags` of this host's ride along, and each comes back as its largest over the hosts.
        """
        return self._run(self._train, state, (batch, self._shard_flags(flags)))

    def update_batch_stats(self, state: TrainState, images: Array) -> Tree:
        """The `batch_stats` after a forward pass over a sharded microbatch."""
        return self._run(self._update_batch_stats, state, images)

    def score(self, state: TrainState, batch: Any) -> ExampleScores:
        """Score a sharded microbatch of images, labels and indices. Each host gets all rows."""
        return self._run(self._score, state, batch)

    def compile(self, state: TrainState) -> None:
        """Compile all the steps ahead of their use, since no signal is heard while XLA compiles."""
        rows = self.recipe.batch_size // jax.process_count()
        images, labels = np.zeros((rows, *self.preprocessing.shape), np.uint8), np.zeros(rows, "i4")
        self._compiled(
            self._train, state, (self.shard((images, labels)), self._shard_flags((0, 0)))
        )
        microbatch = self.shard([x[:: self.recipe.accumulate] for x in (images, labels, labels)])
        self._compiled(self._score, state, tuple(microbatch))
        if state.train_batch_norm and "batch_stats" in state.model_state:
            self._compiled(self._update_batch_stats, state, microbatch[0])

    def replicate(self, tree: T) -> T:
        """A copy on each device of a tree that every host has."""

        def copy(x: Any) -> Array:
            return jax.make_array_from_callback(x.shape, self._replicated, lambda _: x)

        return jax.tree.map(copy, fetch(tree))

    def shard(self, rows: Any) -> Any:
        """This host's rows of a global batch, spread over its devices."""
        shares = jax.tree.map(lambda x: x.reshape(len(self.local_devices), -1, *x.shape[1:]), rows)
        return jax.make_array_from_process_local_data(self._sharded, shares)

    def pmap(self, function: Callable[[TrainState, Any], Any]) -> Any:
        """`function` of a replicated state and sharded data, whose results are replicated."""
        return jax.pmap(
            function,
            AXIS,
            in_axes=(None, 0),
            out_axes=None,
            devices=self.devices,
            axis_size=len(self.devices),
            donate_argnums=self._donated(function),
        )

    def _train(self, state: TrainState, data: Any) -> tuple[TrainState, step.Metrics, Array]:
        (images, labels), flags = data
        batch = self._normalise(images, self.recipe.precision), labels
        axis = AXIS if len(self.devices) > 1 else None  # one device's all-reduce is still a copy
        new_state, metrics = step.train_step(state, batch, axis, self.norm_groups)
        if self.schedule:
            metrics["learning_rate"] = jnp.asarray(self.schedule(state.step))
        return new_state, metrics, lax.pmax(flags, AXIS)

    def _update_batch_stats(self, state: TrainState, images: Array) -> Tree:
        images = self._normalise(images, self.recipe.precision)
        with step.data_parallel_layers(AXIS, self.norm_groups), step.matmul_precision(images.dtype):
            *_, model_state = step.forward(state, state.variables, images, step.step_key(state))
        if self.norm_groups:
            model_state = step.average_batch_stats(model_state, AXIS)
        return model_state["batch_stats"]

    def _score(self, state: TrainState, batch: Any) -> ExampleScores:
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

    def _shard_flags(self, flags: Sequence[float]) -> Array:
        return self.shard(np.tile(np.array(flags, np.float32), len(self.local_devices)))

    def _run(self, function: Callable[..., Any], state: TrainState, data: Any) -> Any:
        return self._compiled(function, state, data)(state, data)

    def _compiled(self, function: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
        """Across hosts, `pmap` itself rewraps each of the state's hundreds of arrays in Python at
        every call. Its compiled program takes global arrays as they are."""
        if (name := function.__name__) not in self._programs:
            self._programs[name] = compile_step(
                self.pmap(function), arguments, self._donated(function)
            )
        return self._programs[name]

    def _donated(self, function: Callable[..., Any]) -> tuple[int, ...]:
        return (0,) if function == self._train else ()


def fetch(tree: T) -> T:
    """A replicated tree on the host, in memory of its own: a CPU's would be the device's."""
    return jax.tree.map(lambda x: x.copy(), jax.device_get(tree))


def norm_groups(size: int | None, devices: int) -> step.Groups:
    """Neighbouring devices, `size` at a time; None where one group holds them all."""
    if size is None or size >= devices:
        return None
    if devices % size:
        raise UserError(f"{devices} devices cannot form groups of {size}. Choose a divisor.")
    return np.arange(devices).reshape(-1, size).tolist()
