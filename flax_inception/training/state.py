"""`TrainState`: all that one train step hands to the next."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct
from flax.core import unfreeze
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from ..layers import AUX_LOGITS
from ..layers.dtypes import wide
from ..layers.foreign import adapt
from .loss import classification_loss

Tree = dict[str, Any]
Trainable = Callable[[tuple[str, ...]], bool]  # of a parameter's path, such as ("fc", "kernel")


def everything(path: tuple[str, ...]) -> bool:
    return True


def select(params: Tree, trainable: Trainable) -> Tree:
    """The parameters whose paths are trainable, in their places in the tree."""
    return unflatten_dict({path: x for path, x in flatten_dict(params).items() if trainable(path)})


def merge(tree: Tree, changes: Tree) -> Tree:
    return unflatten_dict(flatten_dict(tree) | flatten_dict(changes))


class TrainState(struct.PyTreeNode):
    """A network's variables and its optimiser's state, as a pytree. `create` makes one.

    Attributes:
        step: the number of train steps so far.
        seed: with `step`, it decides dropout's masks.
        params: the module's parameter tree, frozen parameters included.
        model_state: its other collections, such as `batch_stats`.
        opt_state: the optimiser's state, over the trainable parameters.
        ema: their exponential moving average (EMA), or None.

    Example:
        state = fi.TrainState.create(net, variables, optax.adamw(1e-3))
        logits = net.apply(state.variables, images)
    """

    step: Array
    seed: Array
    params: Tree
    model_state: Tree
    opt_state: optax.OptState
    ema: Tree | None

    apply_fn: Callable[..., Any] = struct.field(pytree_node=False)
    optimiser: optax.GradientTransformationExtraArgs = struct.field(pytree_node=False)
    loss_fn: Callable[[Array, Array, Any], Array] = struct.field(pytree_node=False)
    trainable: Trainable = struct.field(pytree_node=False)
    ema_decay: float | None = struct.field(pytree_node=False)
    accumulate: int = struct.field(pytree_node=False)
    train_mode: bool = struct.field(pytree_node=False)
    train_batch_norm: bool = struct.field(pytree_node=False)

    @classmethod
    def create(
        cls,
        module: nn.Module,
        variables: Mapping[str, Any],
        optimiser: optax.GradientTransformation,
        *,
        seed: int = 0,
        loss_fn: Callable[[Array, Array, Any], Array] = classification_loss,
        trainable: Trainable = everything,
        ema_decay: float | None = None,
        accumulate: int = 1,
        train_mode: bool = True,
        train_batch_norm: bool = True,
    ) -> "TrainState":
        """The state before the first step.

        Args:
            module: a Flax module from `[N, H, W, C]` images to `[N, classes]` logits.
            variables: its variables, from `module.init` or a loaded model. They are copied.
            optimiser: any Optax transformation. It sees the trainable parameters alone.
            seed: decides dropout's masks.
            loss_fn: from logits, labels and the auxiliary heads' logits to the batch's mean loss.
            trainable: whether the parameter at a path, such as `("fc", "kernel")`, learns.
            ema_decay: keep an EMA, whose decay at step t is at most (1 + t) / (10 + t).
            accumulate: gradient accumulation: the number of microbatches in each batch.
            train_mode: False runs the module as in inference, without dropout or auxiliary heads.
            train_batch_norm: False normalises by the stored batch statistics, and keeps them.

        Example:
            state = fi.TrainState.create(net, net.init(key, images), optax.lamb(1e-3))
        """
        copy = partial(jax.device_put, may_alias=False)  # donating a state deletes its arrays
        model_state = copy(unfreeze(nn.unbox(dict(variables))))
        model_state.pop(AUX_LOGITS, None)  # what `init` sowed would count in every step's loss
        params = model_state.pop("params")
        learned = select(params, trainable)
        return cls(
            step=jnp.int32(0),
            seed=jnp.int32(seed),
            params=params,
            model_state=model_state,
            opt_state=copy(optimiser.init(learned)),
            ema=copy(learned) if ema_decay else None,
            apply_fn=adapt(module).apply,
            optimiser=optax.with_extra_args_support(optimiser),
            loss_fn=loss_fn,
            trainable=trainable,
            ema_decay=ema_decay,
            accumulate=accumulate,
            train_mode=train_mode,
            train_batch_norm=train_batch_norm,
        )

    @property
    def variables(self) -> Tree:
        """The newest variables, as `module.apply` takes them."""
        return {"params": self.params, **self.model_state}

    @property
    def ema_variables(self) -> Tree:
        """`variables`, with the EMA in place of the trainable parameters if there is one."""
        return self.variables | {"params": merge(self.params, self.ema or {})}

    def apply_gradients(self, grads: Tree, loss: Array) -> "TrainState":
        """The state after one update, for a train step of your own.

        Args:
            grads: the gradients of the trainable parameters.
            loss: for optimisers that read it, such as `reduce_on_plateau`.

        Example:
            def loss_of(params):
                logits = net.apply({**state.variables, "params": params}, images)
                return fi.classification_loss(logits, labels)

            loss, grads = jax.jit(jax.value_and_grad(loss_of))(state.params)
            state = state.apply_gradients(grads, loss)
        """
        params = select(self.params, self.trainable)
        updates, opt_state = self.optimiser.update(grads, self.opt_state, params, value=loss)
        params, ema = optax.apply_updates(params, updates), self.ema
        if self.ema_decay:
            # The decay starts low, or a short run's EMA would be mostly its initial weights.
            age = self.step.astype(wide(loss.dtype))  # bfloat16 would round 0.999 to 1
            decay = jnp.minimum(self.ema_decay, (1 + age) / (10 + age))
            ema = optax.incremental_update(params, ema, 1 - decay)
        params = merge(self.params, params)
        return self.replace(step=self.step + 1, params=params, opt_state=opt_state, ema=ema)
