"""`train`: a whole run, from names and settings to a model and a report."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
from etils import epath

from .. import models
from ..data.datasets import Data, open_dataset
from ..errors import UserError
from ..inference.load import load
from ..inference.model import Model
from ..inference.scoring import Score, summarise
from ..layers.foreign import adapt
from ..runtime import check_not_forked
from ..weights.checkpoints import newest_step
from ..weights.run import Description
from ..weights.storage import locate, write_whole, writing_to
from . import hosts
from .devices import fit_to_devices
from .folder import LENGTH, REPORT, claimed, recorded_run
from .loop import Intervals, Loop
from .metric_writer import Record
from .plan import Plan
from .planning import default_recipe, make_plan
from .progress import Progress
from .recipes import OPTIMISER_SETTINGS, RECIPES, Recipe, named_recipe
from .settings import as_recorded, asked_for, suits_linear_probe
from .state import Tree

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class TrainingResult(Score):
    """What `train` returns: the final model's held-out scores, as `evaluate` gives them, and more.

    Attributes:
        model: the final model.
        folder: the run folder.
        history: the records of `metrics.jsonl`, one for each logged step. Of several processes,
            the first has them.

    Example:
        [(row["step"], row["loss"]) for row in fi.train("lenet", "digits").history]
    """

    model: Model
    folder: epath.Path
    history: tuple[Record, ...] = field(repr=False)


def train(
    model: str | nn.Module | None = None,
    data: Data = "digits",
    out: Location | None = None,
    *,
    recipe: str | Recipe | None = None,
    weights: Location | Model | None = None,
    devices: int | None = None,
    log_every: int = 10,
    evaluate_every: int | None = None,
    checkpoint_every: int | None = None,
    quiet: bool = False,
    profile: bool = False,
    weights_origin: Location | None = None,
    **settings: Any,
) -> TrainingResult:
    """Train `model` on `data` in the run folder `out`, or resume the run that is there.

    A finished run goes on if it is given more `epochs` or `steps`.
    After SIGTERM or Ctrl-C it saves, then raises `SystemExit` or `KeyboardInterrupt`.

    Args:
        model: an architecture's name, or any Flax module from images to logits.
        data: `digits`, `synthetic`, `tfds:NAME`, a folder, a CSV file, a pair of uint8 images and
            their labels, or a `Dataset`.
        out: the run folder; by default `runs/MODEL-DATA`.
        recipe: a recipe or its name; by default one that suits the data.
        weights: a tag, run, weights file or `Model` to fine-tune.
        devices: how many of this host's devices to use.
        log_every: steps between logged metrics.
        evaluate_every: steps between evaluations; by default as suits the run's length.
        checkpoint_every: steps between checkpoints, besides those at evaluations; by default 1,000.
            A linear probe saves only this often, by default 50,000, and at its end.
        quiet: show no progress.
        profile: write a JAX trace of a few steps to the run's `tensorboard` folder.
        weights_origin: where a `Model` given as `weights` came from, for `run.json` to record.
        **settings: fields of the recipe to override, such as `epochs`, `train_from="Mixed_7a"` or
            `class_weights="balanced"`. `optimiser` may be any Optax transformation, which is used
            without the recipe's rates, schedule, weight decay and clipping.

    Returns:
        The final model, its held-out scores and the run's history.

    Example:
        fi.train("googlenet_bn", "digits", "runs/lamb", optimiser=optax.lamb(1e-2)).top1
    """
    check_not_forked()
    _check_counts(log_every=log_every)
    _check_counts(optional=True, checkpoint_every=checkpoint_every)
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
    asked = asked_for(recipe, settings)
    dataset = open_dataset(data)
    origin = {"data": _origin(data), "weights": _origin(weights_origin or weights)}
    if weights is not None and not isinstance(weights, Model):
        weights = load(weights)
    options = Recipe().override(options=settings.pop("options", None)).options
    base = named_recipe(recipe) if isinstance(recipe, str) else recipe
    base = base or default_recipe(model, data, dataset, weights)

    name = _name(model or (weights.module if weights else base.model))
    folder = locate(_default_folder(name, data) if out is None else out)
    recorded = recorded_run(folder)
    format_1 = recorded if recorded and recorded.format == 1 else None
    if weights and recipe is None and suits_linear_probe(model, weights, settings):
        base = RECIPES["linear_probe"]
    if recorded and not isinstance(recipe, Recipe) and bool(weights) == _was_tuned(recorded):
        base = as_recorded(base, recipe, recorded)
    plan = make_plan(model, dataset, base.override(**settings), weights, options, format_1)
    plan = replace(plan, origin=origin, asked=asked)
    plan, devices = _on_devices(plan, recorded, devices, chosen_batch)
    _check_layers(plan, settings)
    every = Intervals(
        log_every,
        evaluate_every or plan.evaluation_interval,
        checkpoint_every or plan.checkpoint_interval,
    )
    progress = Progress(plan.steps, quiet or not hosts.is_first())
    description = plan.describe()

    with claimed(folder, description, partial(_extends, plan, folder)), _within_memory(plan):
        progress.say(
            f"Training {name} on {len(plan.dataset.train):,} images of "
            f"{len(dataset.classes):,} classes, at {plan.preprocessing.size} pixels: "
            f"{plan.steps:,} steps of {plan.recipe.batch_size} on "
            f"{devices * jax.process_count()} x {jax.default_backend()}."
        )
        unused = [name for name in OPTIMISER_SETTINGS if settings.get(name) is not None]
        if unused and plan.recipe.custom_optimiser:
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

    trained = _model(plan, description, variables)
    score = summarise(scores, dataset.classes, sorted(loop.inputs.unreadable), left_out)
    history = tuple(loop.metrics.records if loop.metrics else ())
    return TrainingResult(**vars(score), model=trained, folder=folder, history=history)


def _model(plan: Plan, description: Description, variables: Tree) -> Model:
    """What `load` would give, without its check of the variables, which traces the network."""
    name = description.architecture
    module = adapt(models.create(name, **description.options) if name else plan.module)
    parts = variables, description.preprocessing, description.labels
    return Model(module, *parts, trained_on=description.trained_on)


def _was_tuned(recorded: Description) -> bool:
    return bool(recorded.settings.get("weights"))


def _extends(plan: Plan, folder: epath.Path, recorded: Description) -> bool:
    """Whether the recorded run has finished, and the user has asked for a longer one."""
    length = {name: recorded.settings[name] for name in LENGTH}
    steps = replace(plan.recipe, **length).total_steps(len(plan.dataset.train))
    return "epochs" in plan.asked["settings"] and newest_step(folder) == steps < plan.steps


def _check_layers(plan: Plan, settings: dict[str, Any]) -> None:
    """Before the run folder is made."""
    if plan.recipe.train_from:
        plan.anatomy.from_layer(plan.recipe.train_from)
    if settings.get("backbone_factor") not in (None, plan.recipe.backbone_factor):
        raise UserError("--backbone-factor needs --weights, with --no-freeze or --train-from.")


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


def _default_folder(model: str, data: Data) -> Path:
    source = Path(data).resolve().name if isinstance(data, str | os.PathLike) else "data"
    return Path("runs", re.sub(r"[^\w.-]+", "_", f"{model}-{source}"))
