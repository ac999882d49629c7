"""The switch between an operation's plain `lax` form and the form tuned for a CPU."""

from contextlib import AbstractContextManager

import jax

# A user context is part of jit's cache key, so a function traced in one form is traced again.
_plain = jax.make_user_context(False)


def plain() -> AbstractContextManager[None]:
    """Trace with the plain `lax` forms: the reference, and the only ones with forward mode."""
    return _plain(True)
