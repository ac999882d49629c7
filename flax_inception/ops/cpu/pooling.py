"""Pools as one gather for each tap. XLA's `reduce_window` and its gradient are far slower."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..window import Window
from .copying import bits, narrowed, widened
from .fusion import apart
from .taps import OUTSIDE, Taps, gather_sum, view


def _ordered(x: Array) -> Array:
    """Maps a bfloat16's bits to an integer of the same order, and back."""
    return x ^ ((x >> 15) & 0x7FFF)


def _maximum(taps: Taps, x: Array) -> Array:
    # A tap in the padding repeats a neighbour, which changes no maximum.
    views = (view(x, places) for places in taps.reads(clamp=True))
    if x.dtype == jnp.bfloat16:  # which a CPU cannot compare without converting
        return narrowed(_ordered(reduce(lax.max, map(_ordered, views))))
    return reduce(lax.max, views)


def _winner(taps: Taps, x: Array, y: Array) -> Array:
    """The number of the tap that gave each maximum. Ties go to the first, as in PyTorch.

    In bfloat16 it compares bits, so -0 and 0 are no tie.
    """
    winner = jnp.zeros(y.shape, np.min_scalar_type(-taps.size))
    for tap, places in reversed(list(enumerate(taps.reads()))):
        won = (view(x, places.clip(0)) == bits(y)) & (places != OUTSIDE)[None, ..., None]
        winner = jnp.where(won, winner.dtype.type(tap), winner)
    return winner


def _route(taps: Taps, winner: Array, gradient: Array) -> Array:
    """Each pixel collects the gradient of the windows that it won."""

    def share(tap: np.ndarray, step: np.ndarray) -> Array:
        won = view(winner, step) == tap[None, ..., None].astype(winner.dtype)
        return jnp.where(won, widened(view(gradient, step)), 0)

    return reduce(lax.add, map(share, *taps.readers())).astype(gradient.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _max_pool(taps: Taps, x: Array) -> Array:
    return apart(partial(_maximum, taps), x)


def _max_pool_forward(taps: Taps, x: Array) -> tuple[Array, Array]:
    y = _max_pool(taps, x)
    return y, apart(partial(_winner, taps), x, y)


def _max_pool_backward(taps: Taps, winner: Array, gradient: Array) -> tuple[Array]:
    return (apart(partial(_route, taps), winner, gradient),)


_max_pool.defvjp(_max_pool_forward, _max_pool_backward)


def max_pool(x: Array, *, window: Window) -> Array:
    return _max_pool(Taps.of(window, x.shape), x)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_pool(taps: Taps, x: Array) -> Array:
    return gather_sum(taps.reads(), x)


def _sum_pool_backward(taps: Taps, _: None, gradient: Array) -> tuple[Array]:
    tap, step = taps.readers()
    return (gather_sum(np.where(tap == OUTSIDE, OUTSIDE, step), gradient),)


_sum_pool.defvjp(lambda taps, x: (_sum_pool(taps, x), None), _sum_pool_backward)


def sum_pool(x: Array, *, window: Window) -> Array:
    return _sum_pool(Taps.of(window, x.shape), x)
