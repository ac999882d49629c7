"""From what the user asked for to a module, a recipe and data that fit each other."""

import re
import zlib
from dataclasses import asdict, dataclass, replace
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from .. import models
from ..cost import count
from ..data.dataset import SMALL, Dataset
from ..data.preprocessing import Preprocessing
from ..errors import UserError
from ..inference.model import Model
from ..layers.foreign import adapt
from ..ops import plain
from ..weights.run import Description
from .recipes import RECIPES, Recipe

TRAINING_OPTIONS = ("aux_heads", "dropout", "aux_dropout")  # pretrained weights fix the others
MOST_STEPS = 2**31 - 1  # the devices count them in int32
MOST_CPU_DEVICES = 16  # by default, since each has its own copy of the weights and the optimiser
# Each CPU device exchanges and updates all the weights. Once they outgrow the cache, it must have
# this many of the forward pass's multiply-adds for each weight to be worth that.
CACHED_WEIGHTS, LEAST_MACS_A_WEIGHT = 2**24, 160


@dataclass(frozen=True)
class Plan:
    """A run, fully decided. `requested_batch` is the batch before it was fitted to the devices."""

    module: nn.Module
    recipe: Recipe
    dataset: Dataset
    preprocessing: Preprocessing
    pretrained: Model | None
    requested_batch: int

    @property
    def steps(self) -> int:
        return self.recipe.total_steps(len(self.dataset.train))

    def describe(self) -> Description:
        architecture, options = models.describe(self.module)
        settings = asdict(self.recipe) | {
            "requested_batch": self.requested_batch,
            "data": self.dataset.fingerprint,
            "weights": self.pretrained and _checksum(self.pretrained.variables),
        }
        for resolved in ("model", "options", "image_size"):  # these are stored as they came out
            del settings[resolved]
        if architecture is None:
            settings["module"] = " ".join(re.sub(r" at 0x\w+", "", repr(self.module)).split())
        return Description(
            architecture, options, self.preprocessing, self.dataset.classes, settings
        )


def default_recipe(
    model: object, data: object, dataset: Dataset, pretrained: Model | None
) -> Recipe:
    scratch = RECIPES["small_images" if _is_small(dataset.image_size) else "modern"]
    if pretrained and _is_small(dataset.image_size):  # they may be writing, which flips spoil
        return RECIPES["fine_tune"].override(augmentation=scratch.augmentation)
    if pretrained:
        return RECIPES["fine_tune"]
    if data == "digits" and model in (None, RECIPES["digits"].model):  # its rate needs batch norm
        return RECIPES["digits"]
    return scratch


def make_plan(
    model: str | nn.Module | None,
    dataset: Dataset,
    recipe: Recipe,
    pretrained: Model | None,
    options: dict[str, Any],
) -> Plan:
    """`options` are the user's own for the architecture. Unlike the recipe's, each must apply."""
    if recipe.hold_out:
        dataset = dataset.for_tuning(recipe.hold_out)
    if len(dataset.classes) < 2:
        raise UserError("The data has one class, and a classifier needs at least two.")
    if not len(dataset.held_out):
        raise UserError("No image is left to hold out. Give each class at least two images.")
    if recipe.total_steps(len(dataset.train)) > MOST_STEPS:
        raise UserError(f"A run has at most {MOST_STEPS:,} steps. Lower --epochs or --steps.")
    size = recipe.image_size or dataset.image_size
    if recipe.freeze and (idle := [name for name in TRAINING_OPTIONS if options.get(name)]):
        raise UserError(f"{idle[0]} does nothing while the backbone is frozen. Add --no-freeze.")

    if isinstance(model, nn.Module):
        if options:
            raise UserError(f"Set {min(options)} on the module that you pass, not beside it.")
        module = model
    else:
        name = model or recipe.model
        wishes = {"small_images": _is_small(size)} | recipe.options
        if pretrained:
            name, wishes = _pretrained_architecture(pretrained, model)
            wishes |= {key: wish for key, wish in recipe.options.items() if key in TRAINING_OPTIONS}
        accepted = models.describe(models.create(name))[1]
        options = {key: wishes[key] for key in wishes.keys() & accepted.keys()} | options
        module = models.create(name, **options | {"num_classes": len(dataset.classes)})

    if pretrained:
        preprocessing = pretrained.preprocessing
        preprocessing = replace(preprocessing, size=recipe.image_size or preprocessing.size)
    else:
        preprocessing = _new_preprocessing(module, dataset, recipe.image_size)
    if recipe.freeze and not (pretrained and hasattr(module, "classifier")):
        raise UserError(
            "A frozen backbone needs pretrained --weights, and a module whose `classifier` names "
            "its last layer. Give those, or train every layer with --no-freeze."
        )
    if isinstance(model, nn.Module):
        _check_output(module, preprocessing, len(dataset.classes))
    else:
        module.check_input((1, *preprocessing.shape))
    return Plan(module, recipe, dataset, preprocessing, pretrained, recipe.batch_size)


def most_cpu_devices(module: nn.Module, shape: tuple[int, ...], recipe: Recipe) -> int:
    """How many CPU devices pay. AlexNet on a small batch is quickest on one, with all the cores."""
    on_cpu = jax.default_backend() == "cpu"
    if not on_cpu or recipe.freeze or recipe.norm_group or not models.describe(module)[0]:
        return MOST_CPU_DEVICES
    cost = count(module, shape)
    if cost.params <= CACHED_WEIGHTS:
        return MOST_CPU_DEVICES
    worth = (
        cost.macs * recipe.batch_size // jax.process_count() // (cost.params * LEAST_MACS_A_WEIGHT)
    )
    return min(max(worth, 1), MOST_CPU_DEVICES)


def fit_to_devices(
    recipe: Recipe, devices: int | None, *, chosen: bool, most_cpus: int = MOST_CPU_DEVICES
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
    if chosen:
        parts = f" in {recipe.accumulate} parts" if recipe.accumulate > 1 else ""
        raise UserError(
            f"A batch of {batch} does not divide among {devices * jax.process_count()} "
            f"devices{parts}. Use --batch-size {' or '.join(map(str, nearest))}, or other devices."
        )
    return min(nearest, key=lambda size: abs(size - batch)), devices


def _is_small(size: int | None) -> bool:
    return size is not None and size <= SMALL


def _pretrained_architecture(pretrained: Model, asked: str | None) -> tuple[str, dict[str, Any]]:
    name, options = models.describe(pretrained.module)
    if name is None:
        raise UserError("These weights belong to a module of your own. Pass it as the model too.")
    if asked not in (None, name):
        raise UserError(f"The weights are for {name}, not {asked}. Leave --model out.")
    return name, options | {"aux_heads": False}


def _new_preprocessing(module: nn.Module, dataset: Dataset, size: int | None) -> Preprocessing:
    half = (0.5,) * dataset.channels
    paper = getattr(module, "image_size", 224)
    if dataset.image_size is None:
        return Preprocessing(size or paper, mean=half, std=half)
    smallest = getattr(module, "smallest_input", 1)
    enlarged = min(paper, 2 * smallest)  # enlarging adds no detail, so more would only cost time
    size = size or (enlarged if dataset.image_size < smallest else dataset.image_size)
    return Preprocessing(size, crop_fraction=1.0, mean=half, std=half)


def _check_output(module: nn.Module, preprocessing: Preprocessing, classes: int) -> None:
    images = jax.ShapeDtypeStruct((1, *preprocessing.shape), np.float32)
    with plain():
        output, _ = jax.eval_shape(adapt(module).init_with_output, jax.random.key(0), images)
    if (shape := jax.tree.map(np.shape, output)) != (1, classes):
        raise UserError(
            f"The data has {classes} classes, so the module must return one [batch, {classes}] "
            f"array of logits. For one image it returns {shape}."
        )


def _checksum(variables: Any) -> str:
    checksum = 0
    for leaf in jax.tree.leaves(variables):
        checksum = zlib.crc32(np.asarray(leaf).tobytes(), checksum)
    return f"{checksum:08x}"
