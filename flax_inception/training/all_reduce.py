"""The mean of a tree over the devices, in few exchanges."""

from typing import TypeVar

import jax
from jax import lax
from jax.flatten_util import ravel_pytree

T = TypeVar("T")
MAX_BUCKETED_SIZE = 2**16  # a larger array takes longer to copy than to exchange on its own


def all_reduce_mean(tree: T, axis_name: str) -> T:
    """`lax.pmean`, with the small arrays in one flat bucket: each would cost a round trip."""
    if lax.axis_size(axis_name) == 1:
        return lax.pmean(tree, axis_name)
    leaves, structure = jax.tree.flatten(tree)
    small = {i: x for i, x in enumerate(leaves) if x.size <= MAX_BUCKETED_SIZE}
    large = {i: x for i, x in enumerate(leaves) if i not in small}
    bucket, unravel = ravel_pytree(small)
    bucket, large = lax.pmean((bucket, large), axis_name)
    return jax.tree.unflatten(structure, [x for _, x in sorted((unravel(bucket) | large).items())])
