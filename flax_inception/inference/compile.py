"""A network, prepared once and compiled for the local devices."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..compiler import ahead, calibration, platforms
from ..compiler.accelerate import accelerate_with
from ..compiler.quantise import Range, Ranges
from ..errors import UserError
from ..runtime import check_not_forked
from .features import layer_outputs

Precision = Literal["float32", "bfloat16", "int8"]
Variables = Mapping[str, Any]
Images = np.ndarray | Array
Output = str | tuple[str, ...]  # one layer's array, or a dict of several layers'

MAX_PROGRAMS = 32
WHOLE, SPLIT = PartitionSpec(), PartitionSpec("batch")


def forward(
    module: nn.Module, precision: Precision, output: Output, variables: Variables, images: Array
) -> Any:
    """What `output` names. Unless it is asked not to, a GPU or TPU rounds float32."""
    x = images if precision == "float32" else images.astype(jnp.bfloat16)
    with jax.default_matmul_precision("highest" if precision == "float32" else None):
        if output == "logits":
            y: Any = module.apply(variables, x)
        else:
            layers = layer_outputs(module, variables, x)
            y = layers[output] if isinstance(output, str) else {n: layers[n] for n in output}
    return jax.tree.map(lambda array: array.astype(jnp.float32), y)


def int8_ranges(
    module: nn.Module,
    variables: Variables,
    shape: tuple[int, ...],
    images: np.ndarray | None,
    pixels: Range | None,
) -> Ranges:
    """From calibration `images`, or else from batch norm's statistics and the range of `pixels`."""
    check_not_forked()
    variables = jax.device_get(variables)
    one = jax.ShapeDtypeStruct((1, *(shape if images is None else images.shape[1:])), np.float32)
    traced = ahead.trace(partial(forward, module, "float32", "logits"), variables, one)
    if images is not None:
        ranges = calibration.measure(traced, images, jax.default_backend())
    elif not (ranges := calibration.from_batch_norm(traced, variables, pixels)):
        raise UserError(
            "int8 needs calibration for a network without batch norm. Give a few dozen typical "
            "images with --calibration, or calibration= in Python."
        )
    if not ranges:
        raise UserError("int8 works on convolutions, and this module has none. Try bfloat16.")
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((variables, dict(ranges)))):
        raise UserError("The model's weights are not finite, and int8 would hide that.")
    return ranges


class Compiled:
    """Runs a batch of any size, as calls of a few sizes whose programs share the packed weights."""

    def __init__(
        self,
        module: nn.Module,
        variables: Variables,
        precision: Precision = "float32",
        output: Output = "logits",
        ranges: Ranges | None = None,
    ) -> None:
        check_not_forked()
        self._forward, self._ranges = partial(forward, module, precision, output), ranges
        self._variables, self._on_host = jax.device_get(variables), platforms.shares_host_memory()
        self._program = lru_cache(MAX_PROGRAMS)(
            partial(Program, self._forward, self._variables, ranges)
        )

    def __call__(self, images: Images) -> Array:
        """The answer is for the batch as it is now, whatever the caller writes to it next."""
        if isinstance(images, jax.core.Tracer):  # it becomes a part of the caller's own program
            result = accelerate_with(partial(self._forward, self._variables), self._ranges)(images)
            if self._ranges:  # integers have no NaN
                result += 0 * jnp.expand_dims(images.sum((1, 2, 3)), range(1, result.ndim))
            return result
        with jax.core.eval_context():  # a constant batch gets its answer now, even inside a `jit`
            if self._on_host:  # it reads the caller's memory, which is quicker than copying it
                return jax.block_until_ready(self.dispatch(images))
            return self.dispatch(images if isinstance(images, Array) else images.copy())

    def dispatch(self, images: Images) -> Any:
        """For a batch that nobody will write to: the devices may read it after this returns."""
        if not len(images):
            one = jax.ShapeDtypeStruct((1, *images.shape[1:]), np.float32)
            shapes = jax.eval_shape(self._forward, self._variables, one)
            return jax.tree.map(lambda each: jnp.zeros((0, *each.shape[1:])), shapes)
        if self._on_host:
            images = np.asarray(images)
        parts, start = [], 0
        for devices, share in platforms.calls(len(images), images.shape[1] * images.shape[2]):
            program = self._program(devices, (share, *images.shape[1:]))
            parts.append(program(images[start : (start := start + devices * share)]))
        if len(parts) == 1 and start == len(images):
            return parts[0]
        join = _join_on_host if self._on_host else _joiner(len(images))
        return jax.tree.map(lambda *arrays: join(arrays), *parts)


class Program:
    """The network for one shape of batch, on each of so many devices."""

    def __init__(
        self,
        function: Any,
        variables: Variables,
        ranges: Ranges | None,
        devices: int,
        shape: tuple[int, ...],
    ) -> None:
        traced = ahead.trace(function, variables, jax.ShapeDtypeStruct(shape, np.float32))
        prepared = ahead.prepare(traced, jax.default_backend(), ranges)
        apply: Any = prepared.apply
        self._size, self._split, whole = devices * shape[0], None, None
        if devices > 1:
            mesh = Mesh(np.array(jax.local_devices()[:devices]), ("batch",))
            whole, self._split = NamedSharding(mesh, WHOLE), NamedSharding(mesh, SPLIT)
            apply = jax.shard_map(
                apply, mesh=mesh, in_specs=(WHOLE, SPLIT), out_specs=SPLIT, check_vma=False
            )
        self._arrays, self._run = jax.device_put(prepared.arrays, whole), jax.jit(apply)
        self._prepared = prepared  # other programs find the packed weights for as long as it lives

    def __call__(self, images: Images) -> Array:
        """The outputs for these images, and for the padding that fills the call."""
        if missing := self._size - len(images):
            library = images.__array_namespace__()
            images = library.concatenate(
                [images, library.zeros((missing, *images.shape[1:]), images.dtype)]
            )
        return self._run(
            self._arrays, jax.device_put(images, self._split) if self._split else images
        )


def _join_on_host(parts: Any) -> Array:
    return jax.device_put(np.concatenate(parts))


@lru_cache(MAX_PROGRAMS)
def _joiner(count: int) -> Any:
    return jax.jit(lambda parts: jnp.concatenate(parts)[:count])
