"""Compiling ahead of time for known weights, which are then packed once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr

from .lowering import lower
from .plain import is_plain, plain
from .quantise import Ranges


class Traced(NamedTuple):
    """`function(variables, images)` for one shape of images."""

    jaxpr: ClosedJaxpr
    weights: list[Any]
    images: Any
    results: Any  # their structure


class Prepared(NamedTuple):
    """`apply(arrays, images)` gives the function's results."""

    jaxpr: Jaxpr
    arrays: list[Any]  # packed weights and other constants
    results: Any

    def apply(self, arrays: list[Any], images: Any) -> Any:
        return jax.tree.unflatten(self.results, jax.core.eval_jaxpr(self.jaxpr, arrays, images))


def trace(function: Callable[[Any, Any], Any], variables: Any, images: Any) -> Traced:
    with plain():
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(variables, images)
    return Traced(jaxpr, jax.tree.leaves(variables), images, jax.tree.structure(results))


def prepare(traced: Traced, platform: str, ranges: Ranges | None = None) -> Prepared:
    """In int8 if there are `ranges`. Under `plain()`, without any kernel."""
    kernels_for = None if is_plain() else platform
    closed = jax.make_jaxpr(
        lambda x: lower(traced.jaxpr, [*traced.weights, x], kernels_for, ranges)
    )(traced.images)
    return Prepared(closed.jaxpr, closed.consts, traced.results)
