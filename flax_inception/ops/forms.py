"""The switch between an operation's plain `lax` form and the form tuned for a CPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial, wraps
from typing import Any, TypeVar, cast

import jax
from jax import lax

Operation = TypeVar("Operation", bound=Callable[..., Any])
CPU_FORM = "cpu_form"  # the scope of a tuned form, in a trace

# User contexts are part of jit's cache key, so a function traced in one form is traced again.
_plain = jax.make_user_context(False)
_platform = jax.make_user_context(None)


def plain() -> AbstractContextManager[None]:
    """Trace with the plain `lax` forms: the reference, and the only ones with forward mode."""
    return _plain(True)


def is_plain() -> bool:
    return _plain.value


def compiling_for(platform: str) -> AbstractContextManager[None]:
    """Promise that the trace will run on `platform`, which saves tracing the other form."""
    return _platform(platform)


def may_take_cpu_forms() -> bool:
    return not _plain.value and _platform.value in (None, "cpu")


def with_cpu_form(cpu_form: Callable[..., Any]) -> Callable[[Operation], Operation]:
    """Decorate an operation's plain form, so that code compiled for a CPU takes `cpu_form`.

    Both forms take their arrays by position, and their static settings by keyword.
    """

    def decorate(plain_form: Operation) -> Operation:
        @partial(jax.jit, static_argnums=0)  # so that layers of one shape share one trace
        def choose(settings: tuple[tuple[str, Any], ...], *arrays: Any) -> Any:
            arrays = _varying_alike(arrays)
            cpu = jax.named_scope(CPU_FORM)(partial(cpu_form, **dict(settings)))
            if _platform.value == "cpu":
                return cpu(*arrays)
            default = partial(plain_form, **dict(settings))
            return lax.platform_dependent(*arrays, cpu=cpu, default=default)

        @wraps(plain_form)
        def operation(*arrays: Any, **settings: Any) -> Any:
            if may_take_cpu_forms() and _has_images(arrays[0]):
                return choose(tuple(settings.items()), *arrays)
            return plain_form(*arrays, **settings)

        return cast(Operation, operation)

    return decorate


def _has_images(x: jax.Array) -> bool:
    """The CPU's forms plan for a known number of images: not none, nor an export's symbol."""
    return isinstance(x.shape[0], int) and x.shape[0] > 0


def _varying_alike(arrays: Any) -> Any:
    """Under `shard_map`, a custom gradient needs the weights marked as varying like the batch."""
    varying = jax.tree.map(lambda x: jax.typeof(x).manual_axis_type.varying, arrays)
    axes = frozenset().union(*jax.tree.leaves(varying))
    return jax.tree.map(
        lambda x, own: lax.pcast(x, tuple(axes - own), to="varying"), arrays, varying
    )
