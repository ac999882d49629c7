"""From what the user asked for to a module, a recipe and data that fit each other."""

from dataclasses import replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from .. import models
from ..data.dataset import SMALL, Dataset
from ..data.preprocessing import Preprocessing
from ..data.provenance import Provenance
from ..errors import UserError
from ..inference.model import Model
from ..layers.foreign import adapt
from ..weights.run import FORMAT, Description
from ..weights.unstated import require_stated, restated
from .holding_out import choose_splits
from .plan import Plan
from .recipes import RECIPES, Recipe

TRAINING_OPTIONS = ("aux_heads", "dropout", "aux_dropout")  # pretrained weights fix the others
MAX_STEPS = 2**31 - 1  # the devices count them in int32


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
    format_1: Description | None = None,
) -> Plan:
    """`options` are the user's own for the architecture. Unlike the recipe's, each must apply.

    `format_1` is a run of that format to resume, under the rules that it started with.
    """
    if recipe.precision == "float64" and jnp.result_type(float) != np.float64:
        raise UserError("Training in float64 needs JAX_ENABLE_X64=1 in the environment.")
    if len(dataset.classes) < 2:
        raise UserError("The data has one class, and a classifier needs at least two.")
    recipe = _with_batch_norm(recipe, pretrained is not None, format_1 is not None)
    if recipe.train_from and not pretrained:
        raise UserError(
            "--train-from keeps the earlier layers of pretrained --weights. Give those."
        )
    if not pretrained or recipe.freeze or format_1:  # no backbone learns, or none did so slowly
        recipe = replace(recipe, backbone_factor=1.0)
    if pretrained and format_1:  # that format guessed a port's preprocessing
        pretrained = replace(pretrained, preprocessing=format_1.preprocessing)
    splits = choose_splits(
        dataset.for_tuning(recipe.hold_out) if recipe.hold_out else dataset,
        pretrained.trained_on if pretrained else Provenance(),
        format_1.settings["data"] if format_1 else None,
    )
    dataset = splits.dataset
    if recipe.total_steps(len(dataset.train)) > MAX_STEPS:
        raise UserError(f"A run has at most {MAX_STEPS:,} steps. Lower --epochs or --steps.")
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
        size = recipe.image_size or pretrained.preprocessing.size
        preprocessing = restated(pretrained.preprocessing, {"size": size})  # a square
        require_stated(preprocessing if recipe.image_size else pretrained.preprocessing)
    else:
        preprocessing = _new_preprocessing(module, dataset, recipe.image_size)
    preprocessing = replace(preprocessing, white=recipe.white or preprocessing.white)
    if recipe.freeze and not (pretrained and hasattr(module, "classifier")):
        raise UserError(
            "A frozen backbone needs pretrained --weights, and a module whose `classifier` names "
            "its last layer. Give those, or train every layer with --no-freeze."
        )
    if isinstance(model, nn.Module):
        _check_output(module, preprocessing, len(dataset.classes))
    else:
        module.check_input((1, *preprocessing.shape))
    version = 1 if format_1 else FORMAT
    return Plan(module, recipe, splits, preprocessing, pretrained, recipe.batch_size, version)


def _with_batch_norm(recipe: Recipe, pretrained: bool, format_1: bool) -> Recipe:
    """New statistics under a trained head would undo much of what it has learned."""
    if recipe.train_batch_norm is False and not pretrained:
        raise UserError("Without --weights there are no batch statistics to keep.")
    if pretrained and not format_1:
        return replace(recipe, train_batch_norm=bool(recipe.train_batch_norm))
    usual = recipe.updates_statistics != recipe.freeze
    return replace(recipe, train_batch_norm=None) if usual else recipe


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
    output, _ = jax.eval_shape(adapt(module).init_with_output, jax.random.key(0), images)
    if (shape := jax.tree.map(np.shape, output)) != (1, classes):
        raise UserError(
            f"The data has {classes} classes, so the module must return one [batch, {classes}] "
            f"array of logits. For one image it returns {shape}."
        )
