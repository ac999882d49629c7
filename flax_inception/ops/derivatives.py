"""Refusing a derivative that JAX would silently take for zero."""

from collections.abc import Callable
from typing import NoReturn

import jax
from jax import Array

from ..errors import UserError


def without_derivative(function: Callable[[Array], Array], reason: str) -> Callable[[Array], Array]:
    def refuse(*_: object) -> NoReturn:
        raise UserError(reason)

    guarded = jax.custom_jvp(function)
    guarded.defjvp(refuse)
    return guarded
