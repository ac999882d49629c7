"""A network cut into stages, so that a CPU takes each layer at the batch size that suits it.

Early layers have large activations, which stay in cache for only an image or two. Late layers have
large kernels, which XLA packs anew for each product, so they want many images at once.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from ..layers import Network
from ..ops import plain
from ..ops.cpu.copying import bits, narrowed
from ..ops.cpu.sizes import largest_divisor

CACHED_VALUES = 2**20  # of one activation


class Stage(NamedTuple):
    shape: tuple[int, ...]  # of the input that it takes at a time
    layers: slice | None = None  # as `Network.trail` takes them; None for a whole module


def cut(
    network: Network, variables: Mapping[str, Any], shape: tuple[int, ...], layers: slice
) -> list[Stage]:
    """The first `layers` in ever larger stages, for a batch that is a power of two."""
    network.check_input(shape)
    one_image = jax.ShapeDtypeStruct((1, *shape[1:]), "float32")
    with plain():  # quicker to trace
        apply = partial(network.apply, layers=layers, method=Network.trail)
        trail = jax.eval_shape(apply, variables, one_image)
    largest_to_come = list(accumulate((x.size for x in reversed(trail)), max))[::-1]
    fitting = [largest_divisor(shape[0], CACHED_VALUES // size) for size in largest_to_come[:-1]]
    starts = sorted(map(fitting.index, set(fitting)))
    return [
        Stage((fitting[start], *trail[start].shape[1:]), slice(start, stop))
        for start, stop in pairwise([*starts, len(fitting)])
    ]


def run(apply: Callable[[Stage, Array], Array], stages: Sequence[Stage], x: Array) -> Array:
    """The loops are nested, so that a stage's result is used while it is in cache."""
    *earlier, last = stages
    if len(x) > last.shape[0]:
        pieces = x.reshape(-1, last.shape[0], *x.shape[1:])
        results = lax.map(lambda piece: bits(run(apply, stages, piece)), pieces)
        return narrowed(results.reshape(len(x), *results.shape[2:]))
    return apply(last, run(apply, earlier, x) if earlier else x)
