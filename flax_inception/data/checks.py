"""Settings as plain Python values, which can be stored and which the caller cannot change later."""

import math
from typing import Any

import numpy as np

from ..errors import UserError


def number(name: str, value: Any) -> float:
    plain = _plain(value)
    if type(plain) not in (int, float) or not math.isfinite(plain):
        raise UserError(f"{name} must be a finite number, not {value!r}.")
    return float(plain)


def numbers(name: str, values: Any) -> tuple[float, ...]:
    plain = _plain(values)
    if not isinstance(plain, list | tuple) or not plain:
        raise UserError(f"{name} must have a number for each channel, not {values!r}.")
    return tuple(number(f"Each value of {name}", value) for value in plain)


def whole_number(name: str, value: Any, least: int) -> int:
    plain = _plain(value)
    if type(plain) is not int or plain < least:
        raise UserError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return plain


def flag(name: str, value: Any) -> bool:
    plain = _plain(value)
    if not isinstance(plain, int) or plain not in (0, 1):
        raise UserError(f"{name} must be True or False, not {value!r}.")
    return bool(plain)


def _plain(value: Any) -> Any:
    """Python's numbers and lists for the scalars and arrays of NumPy, JAX or PyTorch."""
    return np.asarray(value).tolist() if hasattr(value, "__array__") else value
