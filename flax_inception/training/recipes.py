"""Recipes: everything that decides what a run learns, as one typed value."""

import math
from dataclasses import dataclass, field, fields, replace
from types import UnionType
from typing import Any, Literal, get_args, get_origin

import numpy as np

from ..data.augmentation import PAPER, Augmentation
from ..errors import UserError
from ..models import OPTIONS


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train. The defaults are the `modern` recipe; `docs/training.md` lists the fields."""

    model: str = "googlenet_bn"
    options: dict[str, Any] = field(default_factory=dict)  # each goes to the models that take it
    image_size: int | None = None  # by default small images' own size, else the network's
    white: float | None = None  # the value of white in images of over 8 bits
    augmentation: Augmentation = PAPER
    hold_out: float = 0.0  # validate on this share of the training split, to choose settings

    epochs: float = 90
    steps: int | None = None  # in place of `epochs`
    batch_size: int = 64  # over all devices and hosts
    seed: int = 0

    optimiser: Literal["sgd", "rmsprop", "adamw"] = "adamw"
    learning_rate: float = 1e-3
    warmup: float = 0.05  # the share of the run over which the rate rises
    staircase: tuple[float, float] | None = None  # (factor, every so many epochs); else a cosine
    weight_decay: float = 0.05  # of kernels only
    clip: float | None = None  # the largest global norm of the gradient
    label_smoothing: float = 0.1
    aux_weight: float = 0.3
    averaging: float | None = None  # the decay of a moving average of the weights

    precision: Literal["float32", "bfloat16", "float64"] = "float32"
    accumulate: int = 1  # each batch goes through the network in this many parts
    norm_group: int | None = None  # so many devices share batch statistics; by default all
    freeze: bool = False  # train the classifier alone
    train_batch_norm: bool | None = None  # by default, pretrained weights keep their statistics

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, choices = getattr(self, setting.name), get_args(setting.type)
            if isinstance(value, np.generic):  # as a sweep gives them; `run.json` needs Python's
                object.__setattr__(self, setting.name, value := value.item())
            if get_origin(setting.type) is Literal and value not in choices:
                raise UserError(f"{setting.name} must be one of {', '.join(choices)}, not {value}.")
            holds, wording = _LIMITS.get(setting.name, (lambda _: True, None))
            if not (_has_type(value, setting.type) and (value is None or holds(value))):
                raise UserError(f"{setting.name} must be {wording}, not {value!r}.")
        object.__setattr__(self, "options", dict(self.options))
        object.__setattr__(self, "staircase", self.staircase and tuple(self.staircase))

    @property
    def updates_statistics(self) -> bool:
        return not self.freeze if self.train_batch_norm is None else self.train_batch_norm

    def total_steps(self, examples: int) -> int:
        return self.steps or math.ceil(self.epochs * examples / self.batch_size)

    def override(self, **changes: Any) -> "Recipe":
        """A copy with these settings changed. `None` changes nothing."""
        changes = {name: value for name, value in changes.items() if value is not None}
        known = [setting.name for setting in fields(self)]
        if unknown := changes.keys() - known:
            raise UserError(f"Unknown setting {min(unknown)}. A recipe has: {', '.join(known)}.")
        if {"epochs", "steps"} <= changes.keys():
            raise UserError("Give the run's length in epochs or in steps, not both.")
        if "epochs" in changes:
            changes["steps"] = None
        changed = replace(self, **changes)
        return replace(changed, options=self.options | changed.options)


def _has_type(value: Any, annotation: Any) -> bool:
    """An int is a float and a list a tuple, but a bool is no number."""
    if isinstance(annotation, UnionType):
        return any(_has_type(value, option) for option in get_args(annotation))
    kind = get_origin(annotation) or annotation
    allowed = {float: int | float, tuple: tuple | list, Literal: str}.get(kind, kind)
    return isinstance(value, allowed) and isinstance(value, bool) == (kind is bool)


def _is_staircase(value: Any) -> bool:
    match value:
        case (int() | float() as factor, int() | float() as epochs):
            return 0 < factor <= 1 and 0 < epochs < math.inf
    return False


_COUNT = (lambda x: x > 0, "a whole number above 0")
_POSITIVE = (lambda x: 0 < x < math.inf, "above 0")
_LIMITS: dict[str, Any] = {
    **dict.fromkeys(["image_size", "steps", "batch_size", "accumulate", "norm_group"], _COUNT),
    **dict.fromkeys(["epochs", "learning_rate", "clip", "white"], _POSITIVE),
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
    "seed": (lambda x: 0 <= x < 2**31, f"a whole number from 0 to {2**31 - 1}"),
    "model": (bool, "an architecture's name"),
    "options": (lambda x: set(x) <= set(OPTIONS), f"a dict with keys from {', '.join(OPTIONS)}"),
    "augmentation": (lambda _: True, "an Augmentation"),
}

# `fine_tune`'s rate for all layers. With batch norm in inference mode, the head's ruins them.
BACKBONE_RATE = 1e-3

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
    "fine_tune": Recipe(
        augmentation=Augmentation(min_area=0.6, max_aspect=4 / 3, flip=True),
        epochs=6,
        batch_size=16,
        optimiser="sgd",
        learning_rate=0.01,
        warmup=0.1,
        weight_decay=1e-4,
        clip=5.0,
        freeze=True,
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
