"""How many devices a run takes, and a batch that divides among them."""

import jax

from ..compiler.platforms import training_devices
from ..errors import UserError
from .recipes import Recipe

MAX_ROUNDING = 0.1  # of a recipe's batch; any more would call for another learning rate


def fit_to_devices(recipe: Recipe, devices: int | None, *, chosen: bool) -> tuple[int, int]:
    """The global batch and the number of local devices. A `chosen` batch is never changed."""
    batch, available = recipe.batch_size, jax.local_device_count()
    if devices is not None and not 1 <= devices <= available:
        raise UserError(f"devices must be from 1 to {available}, the number here, not {devices}.")
    # Groups of devices decide the batch statistics, so a run that asks for them takes all.
    devices = devices or (available if recipe.norm_group else training_devices())
    unit = devices * jax.process_count() * recipe.accumulate
    if batch % unit == 0:
        return batch, devices
    nearest = [size for size in (batch // unit * unit, batch // unit * unit + unit) if size]
    fitted = min(nearest, key=lambda size: abs(size - batch))
    close = abs(fitted - batch) <= MAX_ROUNDING * batch
    if close and not chosen:
        return fitted, devices
    # SGD's and LARS's rates scale with the batch, and the others' with its square root.
    power = 1 if recipe.optimiser in ("sgd", "lars") else 0.5
    rate = f" --learning-rate {recipe.learning_rate * (fitted / batch) ** power:.2g}"
    sizes = " or ".join(map(str, nearest)) if chosen else fitted
    parts = f" in {recipe.accumulate} microbatches" if recipe.accumulate > 1 else ""
    raise UserError(
        f"A batch of {batch} does not divide among {devices * jax.process_count()} devices{parts}. "
        f"Use --batch-size {sizes}{'' if chosen or recipe.custom_optimiser else rate}, "
        "or other devices."
    )
