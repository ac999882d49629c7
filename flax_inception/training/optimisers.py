"""A recipe's schedule and optimiser, from Optax."""

from collections.abc import Collection
from itertools import groupby

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from ..errors import UserError
from .recipes import Recipe


def schedule(recipe: Recipe, examples: int) -> optax.Schedule | None:
    """The learning rate at each step of a run over a training split of `examples` images.

    A user's own optimiser keeps its rate to itself."""
    if recipe.custom_optimiser:
        return None
    rate, steps = recipe.learning_rate, recipe.total_steps(examples)
    warmup = int(recipe.warmup * steps)
    if recipe.staircase:
        factor, epochs = recipe.staircase
        interval = max(1, round(epochs * examples / recipe.batch_size))
        decay = optax.exponential_decay(rate, interval, factor, staircase=True)
    elif recipe.polynomial:
        decay = optax.polynomial_schedule(rate, 0.0, recipe.polynomial, steps - warmup)
    else:
        decay = optax.cosine_decay_schedule(rate, steps - warmup)
    if not warmup:
        return decay
    rise = optax.linear_schedule(rate / (warmup + 1), rate, warmup)
    return optax.join_schedules([rise, decay], [warmup])


def optimiser(
    recipe: Recipe, examples: int, new_layers: Collection[str] = ()
) -> optax.GradientTransformation:
    """All but the `new_layers` are the backbone.

    Checkpoints name an optimiser's state by its place in these chains, so they must stay."""
    if not isinstance(recipe.optimiser, str):
        return _with_fixed_types(recipe.optimiser, recipe.param_dtype)
    rate, decay = schedule(recipe, examples), recipe.weight_decay
    l2 = optax.add_decayed_weights(decay, _kernels)
    updates = {
        "sgd": [l2, optax.sgd(rate, momentum=0.9)],
        # As Inception-v3 was trained.
        "rmsprop": [l2, optax.rmsprop(rate, 0.9, eps=1.0, initial_scale=1.0, momentum=0.9)],
        "adamw": [optax.adamw(rate, weight_decay=decay, mask=_kernels)],
        "lamb": [optax.lamb(rate, weight_decay=decay, mask=_kernels)],
        "lars": [optax.lars(rate, decay, weight_decay_mask=_kernels, trust_ratio_mask=_kernels)],
    }
    clip = optax.clip_by_global_norm(recipe.clip) if recipe.clip else optax.identity()
    slower = optax.masked(
        optax.scale(recipe.backbone_factor), lambda params: {n: n not in new_layers for n in params}
    )
    return optax.chain(clip, *updates[recipe.optimiser], *[slower] * (recipe.backbone_factor != 1))


def state_structure(opt_state: optax.OptState) -> str:
    """The types of an optimiser's state, outermost first, such as `ScaleByAdamState EmptyState`."""

    def names(node: jax.tree_util.PyTreeDef) -> list[str]:
        kind = (node.node_data() or (tuple,))[0]
        own = [] if kind in (tuple, list, dict, type(None)) else [kind.__name__]
        return own + [name for child in node.children() for name in names(child)]

    return " ".join(name for name, _ in groupby(names(jax.tree.structure(opt_state))))


def _with_fixed_types(
    custom: optax.GradientTransformation, dtype: DTypeLike
) -> optax.GradientTransformation:
    """Its first state has the types that an update gives it, since the step is compiled once."""
    update = optax.with_extra_args_support(custom).update

    def init(params: optax.Params) -> optax.OptState:
        first, loss = custom.init(params), jax.ShapeDtypeStruct((), dtype)
        try:
            _, later = jax.eval_shape(update, params, first, params, value=loss)
            return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), first, later)
        except (TypeError, ValueError, AttributeError) as error:
            raise UserError(
                f"This optimiser cannot be used: {str(error).rstrip('.')}. Its update is given "
                "the gradients, its state, the parameters and the loss as `value`, and must "
                "return a state of the same structure."
            ) from error

    return optax.GradientTransformationExtraArgs(init, update)


def _kernels(params: optax.Params) -> optax.Params:
    """Weight decay leaves biases and scales alone."""
    return jax.tree.map(lambda x: x.ndim > 1, params)
