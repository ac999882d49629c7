"""The architectures, by name."""

import dataclasses
import difflib
import math
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any

import flax.linen as nn

from ..errors import UserError
from ..layers import Network
from .architectures import ARCHITECTURES, Architecture

__all__ = ["ARCHITECTURES", "Architecture", "create", "describe"]

_Rule = tuple[type, Callable[[Any], bool], str]  # a type, a range, and both in words
_SWITCH: _Rule = (bool, lambda _: True, "True or False")
_RATE: _Rule = (Real, lambda rate: 0 <= rate < 1, "at least 0 and less than 1")
OPTIONS: dict[str, _Rule] = {
    "num_classes": (Integral, lambda classes: classes >= 1, "a whole number of at least 1"),
    "aux_heads": _SWITCH,
    "dropout": _RATE,
    "aux_dropout": _RATE,
    "width": (Real, lambda width: 0 < width < math.inf, "a positive number"),
    "small_images": _SWITCH,
    "transform_input": _SWITCH,
    "fid_pools": _SWITCH,
}


def create(architecture: str | None = None, /, **options: Any) -> Network:
    """An architecture as a Flax Linen module, without weights.

    Args:
        architecture: such as "googlenet" or "inception_v3". Alone, `name=` also gives it.
        **options: its options, such as `num_classes`, and Flax's own `name` and `parent`.

    Example:
        backbone = fi.create("inception_v3", num_classes=10, name="backbone")
    """
    name = options.pop("name", None) if architecture is None else architecture
    placement = {key: options.pop(key) for key in ("name", "parent") if key in options}
    if name not in ARCHITECTURES:
        raise UserError(f"There is no architecture {name!r}. {_choices(name, ARCHITECTURES)}")
    defaults = describe(ARCHITECTURES[name].module(parent=None))[1]
    if "aux_heads" not in defaults and options.pop("aux_heads", False):
        raise UserError(f"{name} has no auxiliary heads. Leave aux_heads out.")
    for option, value in options.items():
        if option not in defaults:
            raise UserError(f"{name} has no option {option!r}. {_choices(option, defaults)}")
        kind, within_range, wanted = OPTIONS[option]
        right_type = isinstance(value, kind) and isinstance(value, bool) == (kind is bool)
        if not (right_type and within_range(value)):
            raise UserError(f"{option} must be {wanted}, not {value!r}.")
    # As Python's own types, so that NumPy's scalars can be stored as JSON too.
    options = {key: type(defaults[key])(value) for key, value in options.items()}
    return ARCHITECTURES[name].module(**options, **placement)


def describe(module: nn.Module) -> tuple[str | None, dict[str, Any]]:
    """The name and options that `create` rebuilds `module` from; `(None, {})` for a user's own."""
    for name, architecture in ARCHITECTURES.items():
        if type(module) is architecture.module:
            fields = (field.name for field in dataclasses.fields(module))
            return name, {field: getattr(module, field) for field in fields if field in OPTIONS}
    return None, {}


def _choices(wrong: str, known: Collection[str]) -> str:
    nearest = difflib.get_close_matches(str(wrong).lower(), known, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}The choices are: {', '.join(known)}."
