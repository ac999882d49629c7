"""How many devices a run takes, and a batch that divides among them."""

import flax.linen as nn
import jax

from .. import models
from ..cost import count
from ..errors import UserError
from .recipes import Recipe

MAX_CPU_DEVICES = 16  # by default, since each has its own copy of the weights and the optimiser
# Each CPU device exchanges and updates all the weights. Once they outgrow the cache, it must have
# this many of the forward pass's multiply-adds for each weight to be worth that.
CACHED_WEIGHTS, MIN_MACS_A_WEIGHT = 2**24, 160
MAX_ROUNDING = 0.1  # of a recipe's batch; any more would call for another learning rate


def most_cpu_devices(module: nn.Module, shape: tuple[int, ...], recipe: Recipe) -> int:
    """How many CPU devices pay. AlexNet on a small batch is quickest on one, with all the cores."""
    on_cpu = jax.default_backend() == "cpu"
    if not on_cpu or recipe.freeze or recipe.norm_group or not models.describe(module)[0]:
        return MAX_CPU_DEVICES
    cost = count(module, shape)
    if cost.params <= CACHED_WEIGHTS:
        return MAX_CPU_DEVICES
    worth = (
        cost.macs * recipe.batch_size // jax.process_count() // (cost.params * MIN_MACS_A_WEIGHT)
    )
    return min(max(worth, 1), MAX_CPU_DEVICES)


def fit_to_devices(
    recipe: Recipe, devices: int | None, *, chosen: bool, most_cpus: int = MAX_CPU_DEVICES
) -> tuple[int, int]:
    """The global batch and the number of local devices. A `chosen` batch is never changed."""
    batch, available = recipe.batch_size, jax.local_device_count()
    if devices is not None and not 1 <= devices <= available:
        raise UserError(f"devices must be from 1 to {available}, the number here, not {devices}.")
    unit = jax.process_count() * recipe.accumulate
    if devices is None and jax.default_backend() == "cpu":
        counts = range(1, min(available, most_cpus) + 1)
        devices = max((n for n in counts if batch % (n * unit) == 0), default=1)
    devices = devices or available
    unit *= devices
    if batch % unit == 0:
        return batch, devices
    nearest = [size for size in (batch // unit * unit, batch // unit * unit + unit) if size]
    fitted = min(nearest, key=lambda size: abs(size - batch))
    close = abs(fitted - batch) <= MAX_ROUNDING * batch
    if close and not chosen:
        return fitted, devices
    # SGD's rate scales with the batch, and an adaptive optimiser's with its square root.
    rate = recipe.learning_rate * (fitted / batch) ** (1 if recipe.optimiser == "sgd" else 0.5)
    sizes = " or ".join(map(str, nearest)) if chosen else fitted
    parts = f" in {recipe.accumulate} parts" if recipe.accumulate > 1 else ""
    raise UserError(
        f"A batch of {batch} does not divide among {devices * jax.process_count()} devices{parts}. "
        f"Use --batch-size {sizes}{'' if chosen else f' --learning-rate {rate:.2g}'}, "
        "or other devices."
    )
