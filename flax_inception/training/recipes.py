"""Recipes: everything that decides what a run learns, as one typed value."""

import math
from collections.abc import Callable
from dataclasses import Field, dataclass, field, fields, replace
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import numpy as np
import optax

from ..data.augmentation import PAPER, Augmentation
from ..errors import UserError
from ..models import OPTIONS

OptimiserName = Literal["sgd", "rmsprop", "adamw", "lamb", "lars"]
# What a user's own optimiser does without.
OPTIMISER_SETTINGS = (
    *("learning_rate", "backbone_factor", "warmup", "staircase", "polynomial"),
    *("weight_decay", "clip"),
)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Everything that decides what a run learns. The defaults are `RECIPES["modern"]`.

    Args:
        model, options: the architecture, and its options for `create`.
        image_size: the input's side; by default small images' own, else the network's.
        white: the value of white in images of over 8 bits.
        augmentation: an `Augmentation`.
        hold_out: validate on this share of the training split, to choose settings.
        epochs, steps: the length of the run. `steps` takes the place of `epochs`.
        batch_size: the global batch, over all devices and hosts.
        seed: decides the initial weights and all random draws.
        optimiser: "sgd", "rmsprop", "adamw", "lamb" or "lars", or any Optax transformation.
        learning_rate: the schedule's highest.
        backbone_factor: pretrained layers' rate, as a share of the head's.
        warmup: the share of the run over which the rate rises.
        staircase, polynomial: step decay as (factor, every so many epochs), or the power of a
            decay to zero. Without either, the rate follows a cosine.
        weight_decay: of kernels only.
        clip: the largest global norm of the gradient.
        label_smoothing: the share of each target that is spread over all classes.
        class_weights: "balanced" makes each class count the same in the loss.
        aux_weight: what each auxiliary head's loss counts.
        averaging: the decay of an EMA of the weights.
        precision: "float32", "bfloat16" for mixed precision, or "float64".
        accumulate: gradient accumulation: the microbatches in each batch.
        norm_group: so many devices share batch statistics; by default all.
        freeze, train_from: train the classifier alone, or this layer and those after it.
        train_batch_norm: update the batch statistics, which pretrained weights by default keep.

    Example:
        fi.train("lenet", "digits", recipe=fi.Recipe(optimiser="sgd", learning_rate=0.1, epochs=5))
    """

    model: str = "googlenet_bn"
    options: dict[str, Any] = field(default_factory=dict)
    image_size: int | None = None
    white: float | None = None
    augmentation: Augmentation = PAPER
    hold_out: float = 0.0

    epochs: float = 90
    steps: int | None = None
    batch_size: int = 64
    seed: int = 0

    optimiser: OptimiserName | optax.GradientTransformation = "adamw"
    learning_rate: float = 1e-3
    backbone_factor: float = 1.0
    warmup: float = 0.05
    staircase: tuple[float, float] | None = None
    polynomial: float | None = None
    weight_decay: float = 0.05
    clip: float | None = None
    label_smoothing: float = 0.1
    class_weights: Literal["balanced"] | None = None
    aux_weight: float = 0.3
    averaging: float | None = None

    precision: Literal["float32", "bfloat16", "float64"] = "float32"
    accumulate: int = 1
    norm_group: int | None = None
    freeze: bool = False
    train_from: str | None = None
    train_batch_norm: bool | None = None

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, choices = getattr(self, setting.name), get_args(setting.type)
            if isinstance(value, np.generic):  # as a sweep gives them; `run.json` needs Python's
                object.__setattr__(self, setting.name, value := value.item())
            if get_origin(setting.type) is Literal and value not in choices:
                raise UserError(f"{setting.name} must be one of {', '.join(choices)}, not {value}.")
            holds, wording = _LIMITS.get(setting.name, (lambda _: True, None))
            if not _is_valid(value, setting, holds):
                raise UserError(f"{setting.name} must be {wording}, not {value!r}.")
        if self.staircase and self.polynomial:
            raise UserError("Give the rate a staircase or a polynomial, not both.")
        if self.freeze and self.train_from:
            raise UserError("--freeze trains the head alone, and --train-from more. Give one.")
        object.__setattr__(self, "options", dict(self.options))
        object.__setattr__(self, "staircase", self.staircase and tuple(self.staircase))

    @property
    def updates_statistics(self) -> bool:
        return not self.freeze if self.train_batch_norm is None else self.train_batch_norm

    @property
    def fixes_embeddings(self) -> bool:
        """Whether the head meets each image, or its mirror image, as the same float32 embedding."""
        fixed_crop = replace(self.augmentation, flip=False) == Augmentation()
        frozen = self.freeze and not self.updates_statistics
        return frozen and fixed_crop and self.precision != "float64"

    @property
    def custom_optimiser(self) -> bool:
        """Whether the optimiser is an Optax transformation, which is used as it is."""
        return not isinstance(self.optimiser, str)

    @property
    def param_dtype(self) -> np.dtype:
        return np.dtype(np.float64 if self.precision == "float64" else np.float32)

    def total_steps(self, examples: int) -> int:
        return self.steps or math.ceil(self.epochs * examples / self.batch_size)

    def override(self, **changes: Any) -> "Recipe":
        """A copy with some settings changed.

        Args:
            **changes: fields of the recipe. `None` changes nothing.

        Example:
            recipe = fi.RECIPES["modern"].override(epochs=30, averaging=0.999)
        """
        changes = {name: value for name, value in changes.items() if value is not None}
        known = [setting.name for setting in fields(self)]
        if unknown := changes.keys() - known:
            raise UserError(f"Unknown setting {min(unknown)}. A recipe has: {', '.join(known)}.")
        if {"epochs", "steps"} <= changes.keys():
            raise UserError("Give the run's length in epochs or in steps, not both.")
        if "epochs" in changes:
            changes["steps"] = None
        if "train_from" in changes:
            changes.setdefault("freeze", False)
        if changes.keys() & {"staircase", "polynomial"}:
            changes = {"staircase": None, "polynomial": None} | changes
        changed = replace(self, **changes)
        return replace(changed, options=self.options | changed.options)


def _is_valid(value: Any, setting: Field[Any], holds: Callable[[Any], bool]) -> bool:
    if setting.name == "optimiser":  # known by its methods, as `optax.MultiSteps` has no base class
        return holds(value)
    return _has_type(value, setting.type) and (value is None or holds(value))


def _has_type(value: Any, annotation: Any) -> bool:
    """An int is a float and a list a tuple, but a bool is no number."""
    if get_origin(annotation) in (Union, UnionType):
        return any(_has_type(value, option) for option in get_args(annotation))
    kind = get_origin(annotation) or annotation
    allowed = {float: int | float, tuple: tuple | list, Literal: str}.get(kind, kind)
    return isinstance(value, allowed) and isinstance(value, bool) == (kind is bool)


def _is_optimiser(value: Any) -> bool:
    if isinstance(value, str):
        return value in get_args(OptimiserName)
    methods = (getattr(value, name, None) for name in ("init", "update"))
    return all(map(callable, methods)) and not isinstance(value, type)


def _is_staircase(value: Any) -> bool:
    match value:
        case (int() | float() as factor, int() | float() as epochs):
            return 0 < factor <= 1 and 0 < epochs < math.inf
    return False


_COUNT = (lambda x: x > 0, "a whole number above 0")
_POSITIVE = (lambda x: 0 < x < math.inf, "above 0")
_LIMITS: dict[str, Any] = {
    **dict.fromkeys(["image_size", "steps", "batch_size", "accumulate", "norm_group"], _COUNT),
    **dict.fromkeys(["epochs", "learning_rate", "polynomial", "clip", "white"], _POSITIVE),
    "backbone_factor": _POSITIVE,
    "class_weights": (lambda x: x == "balanced", "balanced"),
    "train_from": (bool, "a layer's name"),
    **dict.fromkeys(["freeze", "train_batch_norm"], (lambda _: True, "True or False")),
    **dict.fromkeys(["weight_decay", "aux_weight"], (lambda x: 0 <= x < math.inf, "at least 0")),
    **dict.fromkeys(
        ["hold_out", "warmup", "label_smoothing", "averaging"],
        (lambda x: 0 <= x < 1, "at least 0 and below 1"),
    ),
    "staircase": (
        _is_staircase,
        "a factor up to 1 and the epochs between its uses, as in (0.1, 30)",
    ),
    "optimiser": (
        _is_optimiser,
        f"one of {', '.join(get_args(OptimiserName))}, or from Python an Optax transformation "
        "such as optax.lamb(1e-3)",
    ),
    "seed": (lambda x: 0 <= x < 2**31, f"a whole number from 0 to {2**31 - 1}"),
    "model": (bool, "an architecture's name"),
    "options": (lambda x: set(x) <= set(OPTIONS), f"a dict with keys from {', '.join(OPTIONS)}"),
    "augmentation": (lambda _: True, "an Augmentation"),
}

_NARROW = {"width": 0.25, "dropout": 0.1}
_GENTLE = Augmentation(min_area=0.75, max_aspect=1.15)  # no flips: they would spoil writing

RECIPES = {
    "modern": Recipe(),
    "small_images": Recipe(options=_NARROW | {"width": 0.5}, augmentation=_GENTLE, epochs=20),
    "digits": Recipe(options=_NARROW, augmentation=_GENTLE, epochs=10, learning_rate=1e-2),
    "fashion_mnist": Recipe(
        options=_NARROW | {"width": 0.5},
        augmentation=Augmentation(flip=True, shift=1, erase=0.25),
        epochs=14,
        batch_size=128,
        learning_rate=3e-3,
    ),
    "linear_probe": Recipe(
        augmentation=Augmentation(),
        epochs=40,
        batch_size=32,
        optimiser="sgd",
        learning_rate=0.03,
        weight_decay=1e-4,
        freeze=True,
    ),
    "fine_tune": Recipe(
        augmentation=Augmentation(min_area=0.6, max_aspect=4 / 3, flip=True),
        epochs=6,
        batch_size=16,
        optimiser="sgd",
        learning_rate=0.01,
        backbone_factor=0.1,  # with batch norm in inference mode, the head's rate would ruin it
        warmup=0.1,
        weight_decay=1e-4,
        clip=5.0,
        freeze=True,
    ),
    # ResNet-50's settings on 128 TPU cores, from tensorflow/tpu (models/official/resnet).
    "large_batch": Recipe(
        epochs=91,
        batch_size=16_384,
        optimiser="lars",
        learning_rate=25.0,
        warmup=5 / 91,
        polynomial=2.0,
        weight_decay=1e-4,
        precision="bfloat16",
    ),
    # The paper leaves out its rate, batch, weight decay and length. These four are our choice.
    "googlenet": Recipe(
        model="googlenet",
        options={"aux_heads": True},
        epochs=250,
        batch_size=32,
        optimiser="sgd",
        learning_rate=0.01,
        warmup=0.0,
        staircase=(0.96, 8),
        weight_decay=2e-4,
        label_smoothing=0.0,
        averaging=0.9999,
    ),
    "inception_v3": Recipe(
        model="inception_v3",
        options={"aux_heads": True},
        epochs=100,
        batch_size=32,
        optimiser="rmsprop",
        learning_rate=0.045,
        warmup=0.0,
        staircase=(0.94, 2),
        weight_decay=4e-5,
        clip=2.0,
        aux_weight=0.4,
        averaging=0.9999,
    ),
}


def named_recipe(name: str) -> Recipe:
    if name not in RECIPES:
        raise UserError(f"There is no recipe {name!r}. Choose from: {', '.join(RECIPES)}.")
    return RECIPES[name]
