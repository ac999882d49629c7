"""A recipe's schedule and optimiser, from Optax."""

import optax

from .packing import KERNELS, Buffers
from .recipes import Recipe


def schedule(recipe: Recipe, examples: int) -> optax.Schedule:
    """The learning rate at each step of a run over a training split of `examples` images."""
    rate, steps = recipe.learning_rate, recipe.total_steps(examples)
    warmup = int(recipe.warmup * steps)
    if recipe.staircase:
        factor, epochs = recipe.staircase
        interval = max(1, round(epochs * examples / recipe.batch_size))
        decay = optax.exponential_decay(rate, interval, factor, staircase=True)
    else:
        decay = optax.cosine_decay_schedule(rate, steps - warmup)
    if not warmup:
        return decay
    rise = optax.linear_schedule(rate / (warmup + 1), rate, warmup)
    return optax.join_schedules([rise, decay], [warmup])


def optimiser(recipe: Recipe, rate: optax.Schedule) -> optax.GradientTransformation:
    def kernels(buffers: Buffers) -> dict[str, bool]:
        return {name: name == KERNELS for name in buffers}

    clip = optax.clip_by_global_norm(recipe.clip) if recipe.clip else optax.identity()
    if recipe.optimiser == "adamw":
        return optax.chain(clip, optax.adamw(rate, weight_decay=recipe.weight_decay, mask=kernels))
    if recipe.optimiser == "sgd":
        update = optax.sgd(rate, momentum=0.9)
    else:  # as Inception-v3 was trained
        update = optax.rmsprop(rate, 0.9, eps=1.0, initial_scale=1.0, momentum=0.9)
    return optax.chain(clip, optax.add_decayed_weights(recipe.weight_decay, kernels), update)
