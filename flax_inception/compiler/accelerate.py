"""`accelerate`, as a primitive that holds its function's jaxpr.

Transformations see through it to that jaxpr. Only when a program is lowered, and its platform and
sharding are settled, does the compiler run.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from ..errors import UserError
from .autodiff import differentiable
from .deferred import jvp, transpose
from .linen import marking_batch_norm
from .lowering import lower, placement
from .plain import is_plain, plain
from .quantise import Ranges

P = ParamSpec("P")
T = TypeVar("T")

accelerated = Primitive("accelerated")
accelerated.multiple_results = True


class _StatefulError(Exception):
    """The function changes a module that it is given, which a jaxpr cannot do."""


def accelerate(function: Callable[P, T]) -> Callable[P, T]:
    """Compile a function's convolutional layers to faster kernels, with their gradients.

    Weights that are arguments of the surrounding `jit` are packed at each call, and others once.

    Args:
        function: any that `jax.jit` takes. Its arguments that are not arrays are static.

    Returns:
        A function with the same results and gradients, for `jit`, `grad`, `pmap` or `shard_map`.

    Example:
        fast = jax.jit(fi.accelerate(net.apply))
        logits = fast(variables, images)
    """
    return accelerate_with(function, None)


def accelerate_with(function: Callable[P, T], ranges: Ranges | None) -> Callable[P, T]:
    """In int8, if there are `ranges`."""

    def traced(structure: Any, leaves: Sequence[Any]) -> T:
        """The tracers among `leaves` are the jaxpr's arguments, and the rest its constants."""
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)]

        def of_tracers(*tracers: Any) -> T:
            filled = dict(enumerate(leaves)) | dict(zip(places, tracers, strict=True))
            args, kwargs = jax.tree.unflatten(structure, filled.values())
            results = function(*args, **kwargs)
            if _changed_an_object((args, kwargs), filled.values()):
                raise _StatefulError
            return results

        tracers = [leaves[i] for i in places]
        with plain(), marking_batch_norm():
            jaxpr, shapes = jax.make_jaxpr(of_tracers, return_shape=True)(*tracers)
        return jax.tree.unflatten(jax.tree.structure(shapes), _bind(jaxpr, tracers, ranges))

    @partial(jax.jit, static_argnums=(0, 1))
    def compiled(structure: Any, static: tuple[Any, ...], arrays: list[Any]) -> T:
        leaves = [s[1] if a is None else a for s, a in zip(static, arrays, strict=True)]
        return traced(structure, leaves)

    def through_compiler(args: Any, kwargs: Any) -> T:
        leaves, structure = jax.tree.flatten((args, kwargs))
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return traced(structure, leaves)
        arrays = [x if isinstance(x, jax.Array | np.ndarray | np.generic) else None for x in leaves]
        static = [(type(x), x) if a is None else None for x, a in zip(leaves, arrays, strict=True)]
        return compiled(structure, tuple(static), arrays)

    @wraps(function)
    def fast(*args: P.args, **kwargs: P.kwargs) -> T:
        if ranges or not is_plain():
            with suppress(_StatefulError):
                return through_compiler(args, kwargs)
        return function(*args, **kwargs)

    return fast


def _changed_an_object(arguments: Any, leaves: Iterable[Any]) -> bool:
    """As NNX does to train. A plain dictionary is the function's own copy, as under `jax.jit`."""
    before = set(map(id, leaves))
    return any(
        id(leaf) not in before and any(isinstance(key, jax.tree_util.GetAttrKey) for key in path)
        for path, leaf in jax.tree.leaves_with_path(arguments)
    )


def _bind(jaxpr: ClosedJaxpr, arguments: list[Any], ranges: Ranges | None) -> list[Any]:
    """Tracers that the function closed over become arguments too."""
    mapped = jax.sharding.get_abstract_mesh().manual_axes  # an all-reduce along these is no effect
    if any(getattr(effect, "name", None) not in mapped for effect in jaxpr.effects):
        return jaxpr_as_fun(jaxpr)(*arguments)
    captured = [const for const in jaxpr.consts if isinstance(const, jax.core.Tracer)]

    def opened(captured: list[Any], arguments: list[Any]) -> list[Any]:
        rest = iter(captured)
        consts = [next(rest) if isinstance(c, jax.core.Tracer) else c for c in jaxpr.consts]
        return jax.core.eval_jaxpr(jaxpr.jaxpr, consts, *arguments)

    closed = jax.make_jaxpr(opened)(captured, arguments) if captured else jaxpr
    return accelerated.bind(*captured, *arguments, jaxpr=closed, ranges=ranges)


def _through_xla(jaxpr: ClosedJaxpr, ranges: Ranges | None) -> Callable[..., list[Any]]:
    if ranges:
        return lambda *arguments: lower(jaxpr, arguments, None, ranges)
    return jaxpr_as_fun(jaxpr)


def _jvp(primals: Any, tangents: Any, jaxpr: ClosedJaxpr, ranges: Ranges | None) -> Any:
    if ranges:
        raise UserError("int8 has no gradient. Compile in float32 or bfloat16.")
    if not _suits_rewriting(jaxpr):
        return jvp(jaxpr_as_fun(jaxpr), primals, tangents)
    body = jaxpr.jaxpr.replace(eqns=list(map(_accelerate_checkpoint, jaxpr.eqns)))
    return jvp(partial(differentiable, ClosedJaxpr(body, jaxpr.consts)), primals, tangents)


def _accelerate_checkpoint(equation: JaxprEqn) -> JaxprEqn:
    """A `jax.checkpoint` stays, around an accelerated body. A policy must see the body's own."""
    if equation.primitive.name != "remat2" or equation.params["policy"] or equation.effects:
        return equation
    body = ClosedJaxpr(equation.params["jaxpr"], ())
    call = jax.make_jaxpr(partial(accelerated.bind, jaxpr=body, ranges=None))(*body.in_avals)
    return equation.replace(params=equation.params | {"jaxpr": call.jaxpr})


def _suits_rewriting(jaxpr: ClosedJaxpr) -> bool:
    """A graph keeps no shardings, and a TPU has gradients of its own for pools."""
    meshes = (aval.sharding.mesh for aval in jaxpr.in_avals)
    explicit = any(mesh.explicit_axes for mesh in (*meshes, jax.sharding.get_abstract_mesh()))
    return not explicit and jax.default_backend() != "tpu"


def _transposed(cotangents: Any, *arguments: Any, jaxpr: ClosedJaxpr, ranges: Any) -> Any:
    return transpose(jaxpr_as_fun(jaxpr), cotangents, arguments)


def _batched(arguments: Any, axes: Any, jaxpr: ClosedJaxpr, ranges: Ranges | None) -> Any:
    body = jaxpr.jaxpr
    mapped = {id(v) for v, axis in zip(body.invars, axes, strict=True) if axis is not None}
    for equation in body.eqns:
        if mapped.intersection(map(id, equation.invars)):
            mapped.update(map(id, equation.outvars))
    out_axes = [0 if id(v) in mapped else None for v in body.outvars]
    return jax.vmap(_through_xla(jaxpr, ranges), tuple(axes), out_axes)(*arguments), out_axes


def _lowering(context: Any, *operands: Any, jaxpr: ClosedJaxpr, ranges: Ranges | None) -> Any:
    """XLA gets the function as it was, unless kernels can run it whole on each device."""
    function, (platform, devices) = _through_xla(jaxpr, ranges), placement(context)
    if platform:
        function = lambda *arguments: lower(jaxpr, arguments, platform, ranges, devices)  # noqa: E731
    return mlir.lower_fun(function, multiple_results=True)(context, *operands)


accelerated.def_impl(lambda *arguments, **function: _through_xla(**function)(*arguments))
accelerated.def_abstract_eval(lambda *_, jaxpr, ranges: jaxpr.out_avals)
ad.primitive_jvps[accelerated] = _jvp
ad.primitive_transposes[accelerated] = _transposed
batching.primitive_batchers[accelerated] = _batched
mlir.register_lowering(accelerated, _lowering)
