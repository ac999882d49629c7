"""Data parallelism: the steps on every device of every host. Only this file knows `jax.pmap`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..compiler.platforms import compile_step
from ..data.preprocessing import Preprocessing
from ..errors import UserError
from ..inference.scoring import ExampleScores
from . import step
from .recipes import Recipe
from .replica import AXIS, Replica
from .state import TrainState, Tree

T = TypeVar("T")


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
        self.recipe, self.preprocessing = recipe, preprocessing
        self.local_devices = jax.local_devices()[:devices]
        hosts = range(jax.process_count())
        self.devices = [device for host in hosts for device in jax.local_devices(host)[:devices]]
        groups = norm_groups(recipe.norm_group, len(self.devices))
        self._replica = Replica(recipe, preprocessing, schedule, len(self.devices), groups)
        mesh = Mesh(np.array(self.devices), AXIS)
        self._replicated = NamedSharding(mesh, PartitionSpec())
        self._sharded = NamedSharding(mesh, PartitionSpec(AXIS))
        self._programs: dict[Callable[..., Any], Callable[..., Any]] = {}

    def train_step(
        self, state: TrainState, batch: Any, flags: Sequence[float] = (0, 0)
    ) -> tuple[TrainState, step.Metrics, Array]:
        """Use up `state` to learn from a sharded batch of uint8 images and labels.

        Two `flags` of this host's ride along, and each comes back as its largest over the hosts.
        """
        return self._run(self._replica.train, state, (batch, self._shard_flags(flags)))

    def update_batch_stats(self, state: TrainState, images: Array) -> Tree:
        """The `batch_stats` after a forward pass over a sharded microbatch."""
        return self._run(self._replica.update_batch_stats, state, images)

    def score(self, state: TrainState, batch: Any) -> ExampleScores:
        """Score a sharded microbatch of images, labels and indices. Each host gets all rows."""
        return self._run(self._replica.score, state, batch)

    def compile(self, state: TrainState) -> None:
        """Compile all the steps ahead of their use, since no signal is heard while XLA compiles."""
        rows = self.recipe.batch_size // jax.process_count()
        images, labels = np.zeros((rows, *self.preprocessing.shape), np.uint8), np.zeros(rows, "i4")
        self._compiled(
            self._replica.train, state, (self.shard((images, labels)), self._shard_flags((0, 0)))
        )
        microbatch = self.shard([x[:: self.recipe.accumulate] for x in (images, labels, labels)])
        self._compiled(self._replica.score, state, tuple(microbatch))
        if state.train_batch_norm and "batch_stats" in state.model_state:
            self._compiled(self._replica.update_batch_stats, state, microbatch[0])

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

    def _shard_flags(self, flags: Sequence[float]) -> Array:
        return self.shard(np.tile(np.array(flags, np.float32), len(self.local_devices)))

    def _run(self, function: Callable[..., Any], state: TrainState, data: Any) -> Any:
        return self._compiled(function, state, data)(state, data)

    def _compiled(self, function: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
        """Across hosts, `pmap` itself rewraps each of the state's hundreds of arrays in Python at
        every call. Its compiled program takes global arrays as they are."""
        if function not in self._programs:
            self._programs[function] = compile_step(
                self.pmap(function), arguments, self._donated(function)
            )
        return self._programs[function]

    def _donated(self, function: Callable[..., Any]) -> tuple[int, ...]:
        return (0,) if function == self._replica.train else ()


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
