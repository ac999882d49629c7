"""The train step and the forward passes: pure functions of one device's share of a batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from ..compiler.accelerate import accelerate
from ..errors import UserError
from ..layers import AUX_LOGITS, batch_axis
from ..layers.batch_axis import across_devices
from ..layers.conv import frozen_statistics
from ..layers.dtypes import widen
from ..layers.foreign import flax_layers_across_devices
from .all_reduce import all_reduce_mean
from .state import TrainState, Tree, merge, select

Groups = Sequence[Sequence[int]] | None
Metrics = dict[str, Array]


def train_step(
    state: TrainState,
    batch: tuple[Array, Array],
    axis_name: str | None = None,
    norm_groups: Groups = None,
) -> tuple[TrainState, Metrics]:
    """Learn from one batch.

    Args:
        state: from `TrainState.create`, or from the step before.
        batch: normalised images and their labels. bfloat16 images train in mixed precision.
        axis_name: the axis of `pmap` or `shard_map` that splits the batch. None under `jit`.
        norm_groups: lists of device indices along it, each with batch statistics of its own.

    Returns:
        The next state, and the global batch's `loss` and `accuracy`.

    Example:
        state, metrics = jax.jit(fi.train_step)(state, (images, labels))
    """

    def loss_fn(params: Tree, model_state: Tree, batch: Any, key: Array) -> tuple[Array, Any]:
        images, labels = batch
        variables = {"params": merge(state.params, params), **model_state}
        logits, aux_logits, model_state = forward(state, variables, images, key)
        loss = widen(state.loss_fn(logits, labels, aux_logits))
        accuracy = (logits.argmax(-1) == labels).mean(dtype=loss.dtype)
        return loss, (model_state, {"loss": loss, "accuracy": accuracy})

    params = select(state.params, state.trainable)
    if axis_name:  # or `shard_map` would sum the gradients before they are averaged
        params = lax.pcast(params, axis_name, to="varying")
    with data_parallel_layers(axis_name, norm_groups), matmul_precision(batch[0].dtype):
        grads, model_state, metrics = _accumulate(loss_fn, params, state, batch)
    if axis_name:
        grads, metrics = all_reduce_mean((grads, metrics), axis_name)
        if norm_groups:
            model_state = average_batch_stats(model_state, axis_name)
    return state.apply_gradients(grads, metrics["loss"]).replace(model_state=model_state), metrics


def forward(
    state: TrainState, variables: Tree, images: Array, key: Array
) -> tuple[Array, Any, Tree]:
    """A training pass: the logits, the auxiliary heads' logits, and the new `model_state`."""
    # Flax serves any other stream that a module asks for from `params`.
    rngs = {"dropout": key, "params": jax.random.fold_in(key, batch_axis.current().index())}
    with nullcontext() if state.train_batch_norm else frozen_statistics():
        logits, changed = accelerate(state.apply_fn)(
            variables,
            images,
            train=state.train_mode,
            rngs=rngs,
            mutable=["batch_stats", AUX_LOGITS],
        )
    model_state = {name: variables[name] for name in state.model_state}
    if state.train_batch_norm and "batch_stats" in model_state:
        old, new = model_state["batch_stats"], changed["batch_stats"]
        model_state["batch_stats"] = jax.tree.map(lambda x, y: y.astype(x.dtype), old, new)
    return logits, changed.get(AUX_LOGITS, ()), model_state


def eval_step(state: TrainState, images: Array) -> Array:
    """The log-probabilities that `state.variables` give in inference."""
    with matmul_precision(images.dtype):
        return jax.nn.log_softmax(widen(accelerate(state.apply_fn)(state.variables, images)))


def step_key(state: TrainState) -> Array:
    return jax.random.fold_in(jax.random.key(state.seed), state.step)


def average_batch_stats(model_state: Tree, axis_name: str) -> Tree:
    """One set of running averages, where each group of devices has seen its own batch."""
    return {
        name: all_reduce_mean(tree, axis_name) if name == "batch_stats" else tree
        for name, tree in model_state.items()
    }


@contextmanager
def data_parallel_layers(axis_name: str | None, norm_groups: Groups) -> Iterator[None]:
    with across_devices(axis_name, norm_groups), flax_layers_across_devices():
        yield


def matmul_precision(dtype: Any) -> AbstractContextManager[None]:
    """Unless it is asked not to, a GPU or TPU rounds the factors of float32 products."""
    return nullcontext() if dtype == jnp.bfloat16 else jax.default_matmul_precision("highest")


def _accumulate(
    loss_fn: Callable[..., Any], params: Tree, state: TrainState, batch: tuple[Array, Array]
) -> tuple[Tree, Tree, Metrics]:
    """Gradient accumulation: the microbatches' mean gradient and metrics, and `model_state`."""
    grad_fn, count, key = jax.grad(loss_fn, has_aux=True), state.accumulate, step_key(state)
    if count == 1:
        grads, (model_state, metrics) = grad_fn(params, state.model_state, batch, key)
        return grads, model_state, metrics
    if count < 1 or len(batch[0]) % count:
        raise UserError(
            f"accumulate must divide a device's {len(batch[0])} images, not be {count}."
        )

    def add(carry: tuple[Tree, Tree], index: Array) -> tuple[tuple[Tree, Tree], Metrics]:
        total, model_state = carry
        # Every `count`-th example, so that a microbatch is the same on any number of devices.
        microbatch = [jnp.reshape(x, (-1, count, *x.shape[1:]))[:, index] for x in batch]
        grads, (model_state, metrics) = grad_fn(
            params, model_state, microbatch, jax.random.fold_in(key, index)
        )
        return (optax.tree.add_scale(total, 1 / count, grads), model_state), metrics

    start = optax.tree.zeros_like(params), state.model_state
    (grads, model_state), metrics = lax.scan(add, start, jnp.arange(count))
    return grads, model_state, jax.tree.map(jnp.mean, metrics)
