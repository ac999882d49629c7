"""Compiling a step so that it keeps its large buffers for the next one.

XLA maps a program's temporary memory anew for each run, and the system clears every page of it: a
sixth of a train step. But XLA also puts temporaries in a result's buffer, until that result is due.
So the step gains results that are due last and never written, which each call donates to the next.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from ..constants import avals
from ..deferred import deferred
from ..lowering import backend
from .process import MMAP_THRESHOLD, compile_lowered
from .program import Header, size_of

MIN_BYTES = 2**18  # the smaller temporaries together stay below the threshold


def compile_step(step: Any, arguments: Sequence[Any], donated: Sequence[int]) -> Callable[..., Any]:
    """`step` is a `pmap`, whose first argument is replicated."""
    sizes = []
    if donated and jax.process_count() == 1 and backend("cpu"):
        sizes = [n for n in _result_bytes(jax.make_jaxpr(step)(*arguments).jaxpr) if n >= MIN_BYTES]
    if sum(sizes) < MMAP_THRESHOLD:
        return compile_lowered(step.lower(*arguments))

    def with_buffers(_: Any, *arguments: Any) -> tuple[Any, Any]:
        results = step(*arguments)
        return _uninitialised(sizes, after=jax.tree.leaves(results)), results

    replicated = jax.tree.leaves(arguments)[0].sharding
    buffers = jax.jit(partial(_uninitialised, sizes), out_shardings=replicated)()
    donating = jax.jit(
        with_buffers, donate_argnums=[0, *(1 + i for i in donated)], keep_unused=True
    )
    program = compile_lowered(donating.lower(buffers, *arguments))

    def run(*arguments: Any) -> Any:
        nonlocal buffers
        buffers, results = program(buffers, *arguments)
        return results

    return run


def _result_bytes(jaxpr: Jaxpr) -> Iterator[int]:
    """Of the saved activations and the gradients. A buffer that XLA leaves unused costs no page."""
    for equation in jaxpr.eqns:
        if equation.primitive in (deferred, jax.lax.dot_general_p):
            yield from (a.size * a.dtype.itemsize for a in avals(equation)[len(equation.invars) :])
        for inner in jaxprs_in_params(equation.params):
            yield from _result_bytes(inner)


def _uninitialised(sizes: list[int], after: Sequence[Any] = ()) -> Sequence[jax.Array]:
    """The results of a program without steps."""
    from .library import library  # LLVM is slow to import, and `backend` has found that it works
    from .target import current

    header = Header(*[0] * len(Header._fields))._replace(threads=1, result_bytes=size_of(Header))
    # The sizes follow the header, so that the handler asks for huge pages.
    table = np.array([*header, *sizes], np.int64).view(np.int32)
    shapes = [jax.ShapeDtypeStruct((size,), np.uint8) for size in sizes]
    return jax.ffi.ffi_call(library(current()).name, shapes)(table, *after)
