"""A switch for each of the compiler's rewrites, so that what it gains can be measured."""

from contextlib import AbstractContextManager

import jax

from ..errors import UserError

REWRITES = ("pool_argmax", "merge_siblings", "move_pools", "norm_backward")

_off = jax.make_user_context(frozenset[str]())  # part of jit's cache key


def without(*names: str) -> AbstractContextManager[None]:
    """A context in which the compiler leaves out some of its `REWRITES`.

    Args:
        names: Of the rewrites. Trace and compile the function inside the context.

    Example:
        with without("pool_argmax"):
            state, metrics = jax.jit(fi.train_step)(state, batch)
    """
    if unknown := set(names) - set(REWRITES):
        raise UserError(f"There is no rewrite {min(unknown)!r}. Choose from {', '.join(REWRITES)}.")
    return _off(_off.value | set(names))


def is_on(name: str) -> bool:
    return name not in _off.value
