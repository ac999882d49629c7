"""`train`: a whole run, from names and settings to a model and a report."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
from etils import epath

from .. import models
from ..data.dataset import Dataset
from ..data.datasets import open_dataset
from ..errors import UserError
from ..inference.load import load
from ..inference.model import Model
from ..runtime import check_not_forked
from ..weights.run import Description
from ..weights.storage import locate, write_whole, writing_to
from . import hosts
from .devices import fit_to_devices
from .folder import REPORT, claimed, recorded_run
from .loop import Intervals, Loop
from .plan import Plan
from .planning import default_recipe, make_plan
from .progress import Progress
from .recipes import BACKBONE_RATE, OPTIMISER_SETTINGS, Recipe, named_recipe

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class TrainingResult:
    """The final model, and its scores on `count` held-out images."""

    model: Model
    folder: epath.Path
    count: int
    top1: float
    top5: float
    loss: float
    unreadable: tuple[str, ...]  # the files that this process left out, each with the cause
    left_out: int = 0  # held-out images that were not scored, because training had them too


def train(
    model: str | nn.Module | None = None,
    data: Location | Dataset = "digits",
    out: Location | None = None,
    *,
    recipe: str | Recipe | None = None,
    weights: Location | Model | None = None,
    devices: int | None = None,
    log_every: int = 10,
    evaluate_every: int | None = None,
    checkpoint_every: int = 1000,
    quiet: bool = False,
    profile: bool = False,
    weights_origin: Location | None = None,
    **settings: Any,
) -> TrainingResult:
    """Train `model` on `data` in the run folder `out`, or resume the run that is there.

    After SIGTERM or Ctrl-C it saves, then raises `SystemExit` or `KeyboardInterrupt`.

    Args:
        model: An architecture's name, or any Flax module from images to logits.
        data: `digits`, `synthetic`, `tfds:NAME`, a folder or a `Dataset`.
        out: The run folder; by default `runs/MODEL-DATA`.
        recipe: A recipe or its name; by default one that suits the data.
        weights: A tag, run, weights file or `Model` to fine-tune.
        devices: How many of this host's devices to use.
        log_every: Steps between logged metrics.
        evaluate_every: Steps between evaluations; by default as suits the run's length.
        checkpoint_every: Steps between checkpoints, besides those at evaluations.
        quiet: Show no progress.
        profile: Write a JAX trace of a few steps to the run's `tensorboard` folder.
        weights_origin: Where a `Model` given as `weights` came from, for `run.json` to record.
        **settings: Fields of the recipe to override. `optimiser` may be any Optax transformation,
            which is used without the recipe's rate, schedule, weight decay and clipping.

    Returns:
        The final model and its held-out scores.

    Example:
        >>> fi.train("googlenet_bn", "digits", "runs/lamb", optimiser=optax.lamb(1e-2)).top1
    """
    check_not_forked()
    _check_counts(log_every=log_every, checkpoint_every=checkpoint_every)
    _check_counts(optional=True, devices=devices, evaluate_every=evaluate_every)
    if not isinstance(profile, bool):
        raise UserError(f"profile must be True or False, not {profile!r}.")
    if any(kind.__module__.startswith("flax.nnx") for kind in type(model).__mro__):
        raise UserError(
            f"train takes Flax Linen modules, and {type(model).__name__} is an NNX module. "
            "Train it in a loop of your own: docs/models.md has one, with a pretrained backbone."
        )
    if not isinstance(model, str | nn.Module | None):
        raise UserError(f"model must be an architecture's name or a Flax module, not {model!r}.")
    if not isinstance(recipe, str | Recipe | None):
        raise UserError(f"recipe must be a recipe's name or a Recipe, not {recipe!r}.")
    chosen_batch = isinstance(recipe, Recipe) or settings.get("batch_size") is not None
    chosen_rate = isinstance(recipe, Recipe) or settings.get("learning_rate") is not None
    tuning = weights is not None and recipe in (None, "fine_tune")
    recipe = named_recipe(recipe) if isinstance(recipe, str) else recipe
    dataset = open_dataset(data)
    origin = {"data": _origin(data), "weights": _origin(weights_origin or weights)}
    if weights is not None and not isinstance(weights, Model):
        weights = load(weights)
    recipe = recipe or default_recipe(model, data, dataset, weights)
    options = Recipe().override(options=settings.pop("options", None)).options
    recipe = recipe.override(**settings)

    name = _name(model or (weights.module if weights else recipe.model))
    folder = locate(_default_folder(name, data) if out is None else out)
    recorded = recorded_run(folder)
    format_1 = recorded if recorded and recorded.format == 1 else None
    if tuning and not (chosen_rate or recipe.freeze or recipe.train_batch_norm or format_1):
        recipe = replace(recipe, learning_rate=BACKBONE_RATE)
    plan = make_plan(model, dataset, recipe, weights, options, format_1)
    plan, devices = _on_devices(replace(plan, origin=origin), recorded, devices, chosen_batch)
    every = Intervals(log_every, evaluate_every or plan.evaluation_interval, checkpoint_every)
    progress = Progress(plan.steps, quiet or not hosts.is_first())
    description = plan.describe()

    with claimed(folder, description), _within_memory(plan):
        progress.say(
            f"Training {name} on {len(plan.dataset.train):,} images of "
            f"{len(dataset.classes):,} classes, at {plan.preprocessing.size} pixels: "
            f"{plan.steps:,} steps of {plan.recipe.batch_size} on "
            f"{devices * jax.process_count()} x {jax.default_backend()}."
        )
        unused = [name for name in OPTIMISER_SETTINGS if settings.get(name) is not None]
        if unused and recipe.custom_optimiser:
            progress.warn(f"The optimiser is used as it is, without {', '.join(unused)}.")
        if left_out := plan.splits.left_out:
            progress.say(f"Held-out images left out, since training has them too: {left_out:,}.")
        loop = Loop(plan, devices, folder, every, progress)
        variables, scores = loop.finish(profile)
        if loop.metrics:
            from ..reports.run import run_report  # matplotlib is slow to import

            page = run_report(
                name, description, loop.metrics.records, scores, plan.dataset.held_out
            )
            with writing_to(folder):
                write_whole(folder / REPORT, page.encode(errors="replace"))
        hosts.wait_for_all()

    own_module = None if description.architecture else plan.module
    trained = Model.from_stored(description.with_variables(variables), own_module)
    unreadable = tuple(sorted(loop.inputs.unreadable))
    return TrainingResult(
        trained, folder, **scores.summary(), unreadable=unreadable, left_out=left_out
    )


def _check_counts(*, optional: bool = False, **counts: int | None) -> None:
    for name, value in counts.items():
        count = isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1
        if not (count or (optional and value is None)):
            raise UserError(f"{name} must be a whole number of at least 1, not {value!r}.")


def _name(model: str | nn.Module) -> str:
    return model if isinstance(model, str) else models.describe(model)[0] or type(model).__name__


def _origin(source: Any) -> str | None:
    """A name or an absolute path. An object that was made in Python has neither."""
    if not isinstance(source, str | os.PathLike):
        return None if source is None else f"a {type(source).__name__} in Python"
    path = Path(source).expanduser()
    is_name = source in ("digits", "synthetic") or not os.path.exists(path)  # noqa: PTH110
    return os.fspath(source) if is_name else str(path.resolve())


def _on_devices(
    plan: Plan, recorded: Description | None, devices: int | None, chosen_batch: bool
) -> tuple[Plan, int]:
    """Fit the batch to the devices. A run keeps the batch that it started with."""
    recipe = plan.recipe
    if recorded and not chosen_batch and recorded.settings["requested_batch"] == recipe.batch_size:
        recipe, chosen_batch = replace(recipe, batch_size=recorded.settings["batch_size"]), True
    batch, devices = fit_to_devices(recipe, devices, chosen=chosen_batch)
    return replace(plan, recipe=replace(recipe, batch_size=batch)), devices


@contextmanager
def _within_memory(plan: Plan) -> Iterator[None]:
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises either
        exhausted = re.search("(?i)out of memory|RESOURCE_EXHAUSTED", str(error))
        if isinstance(error, UserError) or not (exhausted or isinstance(error, MemoryError)):
            raise
        raise UserError(
            f"There is not enough memory for batches of {plan.recipe.batch_size:,} at "
            f"{plan.preprocessing.size:,} pixels. Lower --batch-size or --image-size, "
            "or use gradient accumulation with --accumulate."
        ) from error


def _default_folder(model: str, data: Location | Dataset) -> Path:
    source = "data" if isinstance(data, Dataset) else Path(data).resolve().name
    return Path("runs", re.sub(r"[^\w.-]+", "_", f"{model}-{source}"))
