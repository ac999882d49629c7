"""The switch that turns the compiler off."""

from contextlib import AbstractContextManager

import jax

# User contexts are part of jit's cache key, so a function is traced again when this one changes.
_plain = jax.make_user_context(False)


def plain() -> AbstractContextManager[None]:
    """A context in which `accelerate` does nothing, and XLA runs a network as it is written.

    Example:
        with fi.plain():
            reference = jax.jit(fi.accelerate(net.apply))(variables, images)
    """
    return _plain(True)


def is_plain() -> bool:
    return _plain.value
