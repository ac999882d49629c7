"""The learner on every device at once. This is the one file that knows about `jax.pmap`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..data.batches import Batch
from ..errors import UserError
from ..ops import compiling_for
from ..runtime import compiler_options, release_freed_memory
from .evaluation import PADDING, Scores, score, without_padding
from .step import AXIS, METRICS, Groups, Learner, State, Weights

T = TypeVar("T")
SECONDS_A_CALL = 4  # long enough to hide a call's overhead, short enough to heed a signal
MOST_STEPS_A_CALL = 16
# On a CPU, JAX 0.12 holds more memory with each step until the call ends. Unless steps are brief,
# this many hide nearly all of a call's page faults.
ENOUGH_CPU_STEPS, BRIEF_SECONDS = 8, 0.1
MOST_BYTES_A_CALL = 2**26  # of images, on each device


class Staged(NamedTuple):
    """The batches of one call, on the devices. Only the first `steps` are filled."""

    steps: Any
    images: Any
    labels: Any


def run_steps(
    learner: Learner, groups: Groups, state: State, staged: Staged
) -> tuple[State, Array]:
    """One device's part in several steps.

    The count is a run-time value, so one program serves calls of every length, and a run gives
    the same bits however it is cut into calls.
    """

    def step(i: Array, carried: tuple[State, Array]) -> tuple[State, Array]:
        state, history = carried
        state, metrics = learner.step(state, staged.images[i], staged.labels[i], groups)
        return state, history.at[i].set(metrics)

    history = jnp.zeros((len(staged.labels), len(METRICS)), learner.dtype)
    if learner.unrolled:
        return step(jnp.int32(0), (state, history))
    return lax.fori_loop(0, staged.steps, step, (state, history))


def statistics_groups(size: int | None, devices: int) -> Groups:
    """Neighbouring devices, `size` at a time; None where one group holds them all."""
    if size is None or size >= devices:
        return None
    if devices % size:
        raise UserError(f"{devices} devices cannot form groups of {size}. Choose a divisor.")
    return np.arange(devices).reshape(-1, size).tolist()


class Replicas:
    """Runs a learner on the first `devices` devices of every host (by default on all).

    ```
    state = replicas.replicate(learner.first_state(variables, seed))
    state, metrics = replicas.train(state, replicas.stage(batches))
    ```
    """

    def __init__(self, learner: Learner, devices: int | None = None) -> None:
        hosts = range(jax.process_count())
        everywhere = [device for host in hosts for device in jax.local_devices(host)[:devices]]
        local = jax.local_devices()[:devices]
        groups = statistics_groups(learner.recipe.norm_group, len(everywhere))
        self.learner, self._devices = learner, len(local)
        self._sharding = NamedSharding(Mesh(np.array(local), (AXIS,)), PartitionSpec(AXIS))

        def train(state: State, staged: Staged) -> tuple[State, Array]:
            with compiling_for(local[0].platform):
                return run_steps(learner, groups, state, staged)

        def evaluate(weights: Weights, images: Array, labels: Array, indices: Array) -> Scores:
            with compiling_for(local[0].platform):
                scores = score(learner.logits(weights, images), labels, indices)
            return lax.all_gather(scores, AXIS, tiled=True)

        spread: dict[str, Any] = {"devices": everywhere, "axis_size": len(everywhere)}
        self._train = jax.pmap(train, AXIS, donate_argnums=0, **spread)
        self._program: Callable[..., tuple[State, Array]] | None = None
        self._evaluate = jax.pmap(evaluate, AXIS, **spread)

        share = learner.recipe.batch_size // len(everywhere)
        self._batch_shape = (share, *learner.preprocessing.shape)
        fitting = MOST_BYTES_A_CALL // np.prod(self._batch_shape)
        self.capacity = 1 if learner.unrolled else int(np.clip(fitting, 1, MOST_STEPS_A_CALL))

    def pace(self, seconds_a_step: float) -> int:
        """How many such steps one call should make."""
        steps = SECONDS_A_CALL / seconds_a_step
        if jax.default_backend() == "cpu" and seconds_a_step > BRIEF_SECONDS:
            steps = min(steps, ENOUGH_CPU_STEPS)
        return int(np.clip(steps, 1, self.capacity))

    def stage(self, batches: Sequence[tuple[Any, ...]]) -> Staged:
        """Send up to `capacity` batches to the devices. Each starts with this host's uint8
        images and their labels."""
        images = np.empty((self._devices, self.capacity, *self._batch_shape), np.uint8)
        labels = np.zeros(images.shape[:3], np.int32)
        for i, batch in enumerate(batches):
            images[:, i], labels[:, i] = self._split(batch[0]), self._split(batch[1])
        count = np.full(self._devices, len(batches), np.int32)
        return jax.device_put(Staged(count, images, labels), self._sharding)

    def train(self, state: State, staged: Staged) -> tuple[State, Array]:
        """Start the staged steps, which use `state` up. Row `i` of the metrics is step `i`'s."""
        if self._program is None:
            self._program = self._compile(state, staged)
        return self._program(state, staged)

    def evaluate(self, variables: Mapping[str, Any], batches: Iterable[Batch]) -> Scores:
        """Score this host's padded batches. Every host gets the scores of all."""
        weights, scores = self.replicate(self.learner.pack(variables)), []
        for batch in batches:
            indices = np.where(batch.mask, batch.indices, PADDING).astype(np.int32)
            shares = [self._split(rows) for rows in (batch.images, batch.labels, indices)]
            scores.append(
                self.fetch(self._evaluate(weights, *jax.device_put(shares, self._sharding)))
            )
        return without_padding(scores)

    def compile_evaluation(self, state: State) -> None:
        """Ahead of its use, since no signal is heard while XLA compiles."""
        rows = self._batch_shape[0] // self.learner.recipe.accumulate
        images = np.zeros((self._devices, rows, *self._batch_shape[1:]), np.uint8)
        numbers = np.zeros((self._devices, rows), np.int32)
        shares = jax.device_put([images, numbers, numbers], self._sharding)
        jax.block_until_ready(self._evaluate(state.weights, *shares))

    def replicate(self, tree: T) -> T:
        """A copy of `tree` on each device."""
        stacked = jax.tree.map(lambda x: np.stack([x] * self._devices), tree)
        return jax.device_put(stacked, self._sharding)

    def fetch(self, tree: T) -> T:
        """One device's copy, on the host."""
        return jax.tree.map(lambda x: np.array(x.addressable_data(0))[0, ...], tree)

    def _compile(self, state: State, staged: Staged) -> Callable[..., tuple[State, Array]]:
        if jax.process_count() > 1:  # there, `pmap` cannot call a program compiled beforehand
            return self._train
        wide = self.learner.recipe.precision != "bfloat16"
        options = compiler_options(jax.default_backend(), self._devices, float32_step=wide)
        program = self._train.lower(state, staged).compile(options)
        release_freed_memory()
        return program

    def _split(self, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(self._devices, -1, *rows.shape[1:])
