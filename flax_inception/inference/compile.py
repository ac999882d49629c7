"""A network, prepared once and compiled for the local devices."""

import math
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from ..errors import UserError
from ..layers.preparing import RANGES
from ..ops.derivatives import without_derivative
from ..runtime import check_not_forked, compiler_options
from .functions import Inference, Precision, Variables
from .stages import Stage

Images = np.ndarray | Array

# One device's share of a call. A CPU is quickest while its activations stay in cache.
CPU_PIXELS = 4 * 224 * 224
STAGED_SHARES = 4  # times as many suit a network in stages
ACCELERATOR_PIXELS = 256 * 299 * 299
MOST_IMAGES = 256
# Weights times pixels: for less, one more device costs more than it saves.
LEAST_WORK = 2**30
WHOLE, SPLIT = PartitionSpec(), PartitionSpec("batch")

_no_gradient = without_derivative(
    lambda images: images, "int8 has no gradient. Compile in float32 or bfloat16."
)


def compile_network(
    module: nn.Module,
    variables: Variables,
    precision: Precision = "float32",
    calibration: np.ndarray | None = None,
    output: str = "logits",
) -> "Compiled":
    """A function from any number of preprocessed images to the activation named `output`."""
    check_not_forked()
    network = Inference(module, precision, output, jax.default_backend())
    variables = jax.device_put(variables)
    if precision == "int8":
        assert calibration is not None
        if not (ranges := network.ranges(variables, calibration)):
            raise UserError("int8 works on fi.Conv layers, and this module has none. Try bfloat16.")
        variables = {**variables, **ranges}
    return Compiled(network, variables)


class Program:
    """The network compiled for one shape of batch on each of `devices`."""

    def __init__(
        self, network: Inference, variables: Variables, devices: list[Any], shape: tuple[int, ...]
    ) -> None:
        plan = network.plan(variables, shape)
        prepared = jax.jit(partial(network.prepare, plan))(variables)
        # From the host, CPU devices share one copy, and so share it in their cache too.
        on_host, tree = jax.tree.flatten(jax.device_get({**variables, **prepared}))

        def forward(arrays: list[Array], images: Array) -> Array:
            return network.forward(plan, jax.tree.unflatten(tree, arrays), images)

        whole: Sharding = SingleDeviceSharding(devices[0])
        self.size, self._split = len(devices) * shape[0], whole
        if len(devices) > 1:
            mesh = Mesh(np.array(devices), ("batch",))
            whole, self._split = NamedSharding(mesh, WHOLE), NamedSharding(mesh, SPLIT)
            specs: dict[str, Any] = {"in_specs": (WHOLE, SPLIT), "out_specs": SPLIT}
            forward = jax.shard_map(forward, mesh=mesh, check_vma=False, **specs)
        self._arrays = jax.device_put(on_host, whole)
        options = compiler_options(network.platform, len(devices), one_image=self.size == 1)
        self._run = jax.jit(forward, in_shardings=(whole, self._split), compiler_options=options)

    def __call__(self, images: Images) -> Array:
        """The outputs for up to `size` images, and for the padding that fills the call."""
        if missing := self.size - len(images):
            library = images.__array_namespace__()  # NumPy's `pad` is slow on a small batch
            zeros = library.zeros((missing, *images.shape[1:]), images.dtype)
            images = library.concatenate([images, zeros])
        if isinstance(images, Array) or self._split.num_devices > 1:  # else `jit` does it sooner
            images = jax.device_put(images, self._split)
        return self._run(self._arrays, images)


class Compiled:
    """Runs a batch of any size, without blocking, as calls whose sizes are powers of two."""

    def __init__(self, network: Inference, variables: Variables) -> None:
        self._network, self._variables = network, variables
        self._weights = sum(leaf.size for leaf in jax.tree.leaves(variables))
        self._programs: dict[tuple[int, ...], Program] = {}

    def __call__(self, images: Images) -> Array:
        return self.dispatch(_copy(images))

    def dispatch(self, images: Images) -> Array:
        """For a batch that nobody will write to: the devices read it after this returns."""
        if not len(images):
            one = np.zeros((1, *images.shape[1:]), np.float32)
            return jnp.zeros((0, *jax.eval_shape(self._inline, one).shape[1:]))
        if isinstance(images, jax.core.Tracer):
            return self._inline(images)
        program, count = self._program(images.shape), len(images)
        parts = [program(images[i : i + program.size]) for i in range(0, count, program.size)]
        return parts[0] if count == program.size else _join(_on_one_device(parts), count)

    def _inline(self, images: Array) -> Array:
        """As a part of the caller's own program."""
        whole, variables = [Stage(images.shape)], self._variables
        if RANGES not in variables:  # unprepared, the layers keep their gradients
            return self._network.forward(whole, variables, images)
        prepared = self._network.prepare(whole, variables)
        return self._network.forward(whole, {**variables, **prepared}, _no_gradient(images))

    def _program(self, shape: tuple[int, ...]) -> Program:
        count, pixels = shape[0], shape[1] * shape[2]
        worth = min(count, count * pixels * self._weights / LEAST_WORK)
        devices = jax.local_devices()[: _power_of_two(max(worth, 1))]
        key = (len(devices), self._share(count, pixels, len(devices)), *shape[1:])
        if key not in self._programs:
            self._programs[key] = Program(self._network, self._variables, devices, key[1:])
        return self._programs[key]

    def _share(self, count: int, pixels: int, devices: int) -> int:
        """How many images each device takes in a call."""
        budget = CPU_PIXELS if self._network.platform == "cpu" else ACCELERATOR_PIXELS
        usual, most = max(budget // pixels, 1), min(MOST_IMAGES, count / devices)
        share = _power_of_two(min(usual * (STAGED_SHARES if self._network.staged else 1), most))
        while share >= 2 * usual and -count % (share * devices) > count / 8:  # too much padding
            share //= 2
        return share


def _copy(images: Images) -> Images:
    """The batch as it is now. Even a JAX array may share NumPy's or PyTorch's memory."""
    if isinstance(images, jax.core.Tracer):
        return images
    if isinstance(images, Array):
        return jax.block_until_ready(jax.device_put(images, may_alias=False))
    return np.array(images, order="C")


def _on_one_device(parts: list[Array]) -> list[Array]:
    """Joined where they lie, the devices would meet, and a long queue of meetings hangs a CPU."""
    if len(parts[0].devices()) == 1:
        return parts
    shares = [shard.data for part in parts for shard in part.addressable_shards]
    return jax.device_put(shares, shares[0].sharding)


@partial(jax.jit, static_argnums=1)
def _join(parts: list[Array], count: int) -> Array:
    return jnp.concatenate(parts)[:count]


def _power_of_two(at_least: float) -> int:
    return 2 ** max(math.ceil(math.log2(at_least)), 0)
