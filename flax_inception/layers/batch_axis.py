"""What a layer needs to know when its batch is one device's share of a larger batch."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax


@dataclass(frozen=True)
class BatchAxis:
    """The mapped axis that splits the batch (None for a whole batch), and its groups of devices."""

    name: str | None = None
    groups: tuple[tuple[int, ...], ...] | None = None

    def mean(self, x: Array) -> Array:
        """The mean of `x` over this device's group: an all-reduce."""
        return x if self.name is None else lax.pmean(x, self.name, axis_index_groups=self.groups)

    def pool(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        """From each device's mean and variance to its group's."""
        if self.name is None:
            return mean, variance
        # Squares around a common centre, so that a large mean costs no digits. The result does
        # not depend on the centre, which spares the backward pass its all-reduce.
        centre = self.mean(lax.stop_gradient(mean))
        offset = mean - centre
        offset, square = self.mean(jnp.stack([offset, variance + jnp.square(offset)]))
        return centre + offset, square - jnp.square(offset)

    def size(self) -> int:
        """The number of devices in a group."""
        if self.name is None:
            return 1
        return len(self.groups[0]) if self.groups else lax.axis_size(self.name)

    def index(self) -> Array | int:
        """This device's place along the axis."""
        return 0 if self.name is None else lax.axis_index(self.name)


_current = jax.make_user_context(BatchAxis())


def current() -> BatchAxis:
    return _current.value


def across_devices(
    name: str | None, groups: Sequence[Sequence[int]] | None = None
) -> AbstractContextManager[None]:
    """A context for synchronised batch norm under `pmap` or `shard_map`.

    Batch norm takes its statistics over the global batch, and dropout draws by an example's place
    in it, so the result does not depend on the number of devices. `train_step` does this itself.

    Args:
        name: the mapped axis that splits the batch, or None for no such axis.
        groups: lists of device indices, each with batch statistics of its own.

    Example:
        def forward(variables, images, key):
            with fi.across_devices("batch"):
                return net.apply(variables, images, True, rngs={"dropout": key}, mutable=True)

        step = jax.pmap(forward, "batch", in_axes=(None, 0, None))
    """
    return _current(BatchAxis(name, tuple(map(tuple, groups)) if groups else None))
