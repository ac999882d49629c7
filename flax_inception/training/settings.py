"""A run's recipe: what the user gave, over what the run has recorded, over the defaults."""

from dataclasses import fields, replace
from typing import Any

import flax.linen as nn

from ..data.augmentation import Augmentation
from ..inference.model import Model
from ..weights.run import Description
from .anatomy import anatomy
from .recipes import OPTIMISER_SETTINGS, RECIPES, Recipe

DEFAULTS = {each.name: getattr(Recipe(), each.name) for each in fields(Recipe)}
RESOLVED = ("model", "options", "image_size", "white")  # `run.json` has them as they came out
IMPLIED = {  # the settings that one changes with it
    "epochs": ["steps"],
    "steps": ["epochs"],
    "staircase": ["polynomial"],
    "polynomial": ["staircase"],
    "train_from": ["freeze"],
}


def asked_for(recipe: str | Recipe | None, settings: dict[str, Any]) -> dict[str, Any]:
    """What a command must repeat to resume its run: the recipe's name, and the settings given."""
    if isinstance(recipe, Recipe):
        return {"recipe": None, "settings": sorted(DEFAULTS)}
    given = {name for name, value in settings.items() if value is not None}
    implied = (other for name in given for other in IMPLIED.get(name, ()))
    return {"recipe": recipe, "settings": sorted(given.union(implied))}


def suits_linear_probe(model: object, weights: Model, settings: dict[str, Any]) -> bool:
    if not RECIPES["linear_probe"].override(**settings).fixes_embeddings:
        return False
    return (
        not isinstance(model, nn.Module) or anatomy(model, weights.preprocessing.shape).linear_head
    )


def as_recorded(recipe: Recipe, name: str | None, recorded: Description) -> Recipe:
    """`recipe`, asked for by `name`, with the defaults of the release that began the run."""
    settings = DEFAULTS | recorded.settings  # a setting that is newer than the run changes nothing
    asked = settings.get("asked", asked_for(None, {}))  # format 1 did not record this
    if asked["recipe"] != name:
        return recipe
    kept = DEFAULTS.keys() - {*asked["settings"], *RESOLVED}
    if settings["steps"]:  # then `epochs` was an unused default
        kept.add("epochs")
    if settings["learning_rate"] is None:  # the optimiser was the user's own
        kept -= {"optimiser", *OPTIMISER_SETTINGS}
    settings["batch_size"] = settings["requested_batch"]
    settings["augmentation"] = Augmentation(**settings["augmentation"])
    return replace(recipe, **{setting: settings[setting] for setting in kept})
