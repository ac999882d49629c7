"""`train`: a whole run, from names and settings to a model and a report."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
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
from ..weights.storage import locate, write_whole, writing_to
from . import hosts
from .folder import REPORT, claimed, recorded_run
from .loop import Intervals, Loop, evaluation_interval
from .plan import Plan, default_recipe, fit_to_devices, make_plan, most_cpu_devices
from .progress import Progress
from .recipes import Recipe, named_recipe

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
    **settings: Any,
) -> TrainingResult:
    """Train `model` on `data` in the run folder `out`, or resume the run that is there.

    `model` is an architecture's name or any Flax module from images to logits. `weights` is a
    model to fine-tune. `settings` override the fields of the recipe, which by default suits the
    data. After SIGTERM or Ctrl-C it saves, then raises `SystemExit` or `KeyboardInterrupt`.
    """
    intervals = {"log": log_every, "evaluate": evaluate_every, "checkpoint": checkpoint_every}
    for name, interval in intervals.items():
        if interval is not None and interval < 1:
            raise UserError(f"{name}_every must be at least 1, not {interval}.")
    chosen_batch = isinstance(recipe, Recipe) or settings.get("batch_size") is not None
    recipe = named_recipe(recipe) if isinstance(recipe, str) else recipe
    dataset = open_dataset(data)
    if weights is not None and not isinstance(weights, Model):
        weights = load(weights)
    recipe = recipe or default_recipe(model, data, dataset, weights)
    options = settings.pop("options", {})
    plan = make_plan(model, dataset, recipe.override(**settings), weights, options)

    name = models.describe(plan.module)[0] or type(plan.module).__name__
    folder = locate(_default_folder(name, data) if out is None else out)
    plan, devices = _on_devices(plan, folder, devices, chosen_batch)
    every = Intervals(log_every, evaluate_every or evaluation_interval(plan), checkpoint_every)
    progress = Progress(plan.steps, quiet or not hosts.is_first())
    description = plan.describe()

    with claimed(folder, description), _within_memory(plan):
        progress.say(
            f"Training {name} on {len(plan.dataset.train):,} images of "
            f"{len(dataset.classes):,} classes, at {plan.preprocessing.size} pixels: "
            f"{plan.steps:,} steps of {plan.recipe.batch_size} on "
            f"{devices * jax.process_count()} x {jax.default_backend()}."
        )
        loop = Loop(plan, devices, folder, every, progress)
        variables, scores = loop.finish()
        if loop.journal:
            from ..reports.run import run_report  # matplotlib is slow to import

            page = run_report(
                name, description, loop.journal.records, scores, plan.dataset.held_out
            )
            with writing_to(folder):
                write_whole(folder / REPORT, page.encode(errors="replace"))
        hosts.wait_for_all()

    own_module = None if description.architecture else plan.module
    trained = Model.from_stored(description.with_variables(variables), own_module)
    unreadable = tuple(sorted(loop.unreadable))
    return TrainingResult(trained, folder, **scores.summary(), unreadable=unreadable)


def _on_devices(
    plan: Plan, folder: epath.Path, devices: int | None, chosen_batch: bool
) -> tuple[Plan, int]:
    """Fit the batch to the devices. A run keeps the batch that it started with."""
    recipe, recorded = plan.recipe, recorded_run(folder)
    if recorded and not chosen_batch and recorded.settings["requested_batch"] == recipe.batch_size:
        recipe, chosen_batch = replace(recipe, batch_size=recorded.settings["batch_size"]), True
    most = most_cpu_devices(plan.module, plan.preprocessing.shape, recipe)
    batch, devices = fit_to_devices(recipe, devices, chosen=chosen_batch, most_cpus=most)
    return replace(plan, recipe=replace(recipe, batch_size=batch)), devices


@contextmanager
def _within_memory(plan: Plan) -> Iterator[None]:
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not (isinstance(error, MemoryError) or "out of memory" in str(error).lower()):
            raise
        raise UserError(
            f"There is not enough memory for batches of {plan.recipe.batch_size:,} at "
            f"{plan.preprocessing.size:,} pixels. Lower --batch-size or --image-size, "
            "or run each batch in parts with --accumulate."
        ) from error


def _default_folder(model: str, data: Location | Dataset) -> Path:
    source = "data" if isinstance(data, Dataset) else Path(data).resolve().name
    return Path("runs", re.sub(r"[^\w.-]+", "_", f"{model}-{source}"))
