"""Batch statistics that belong to the weights being evaluated.

Running averages start at mean 0 and variance 1, trail the weights by many steps, and know nothing
of an EMA. So the statistics that go into a model are measured afresh, by forward passes.
"""

from collections.abc import Iterable

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from .data_parallel import DataParallel, fetch
from .state import TrainState, merge

HUGE = 2.0**100  # beside this, a batch's own variance is lost in rounding
Flat = dict[tuple[str, ...], np.ndarray]


def recompute_batch_stats(
    parallel: DataParallel, state: TrainState, batches: Iterable[np.ndarray]
) -> TrainState:
    """The replicated state to evaluate: the EMA if there is one, under the mean statistics of this
    host's `batches` of images. Without a batch, the newest weights and their running averages."""
    averaged = state.replace(params=state.ema_variables["params"])
    running = flatten_dict(state.model_state.get("batch_stats", {}))
    variances = [path for path in running if path[-1] == "var"]
    if not (variances and state.train_batch_norm):
        return averaged

    def with_stats(stats: Flat) -> TrainState:
        changes = {"batch_stats": parallel.replicate(unflatten_dict(stats))}
        return averaged.replace(model_state=merge(state.model_state, changes))

    def filled(paths: Iterable[tuple[str, ...]], value: float) -> TrainState:
        return with_stats({p: np.full(running[p].shape, value, running[p].dtype) for p in paths})

    def after_a_pass(start: TrainState, images: jax.Array) -> Flat:
        return flatten_dict(fetch(parallel.update_batch_stats(start, images)))

    # A pass gives (1 - momentum) * old + momentum * batch, whatever kind of layer takes it.
    # From a huge start that shows the momentum, and from zero it shows the batch's statistic.
    measured: list[Flat] = []
    count = state.accumulate
    for images in (parallel.shard(batch[i::count]) for batch in batches for i in range(count)):
        if not measured:
            kept = after_a_pass(filled(variances, HUGE), images)
            moving = {p[:-1]: 1 - kept[p] / HUGE for p in variances if np.all(kept[p] < HUGE)}
            momentum = {path: moving[path[:-1]] for path in running if path[:-1] in moving}
            zeroed = filled(momentum, 0)
        new = after_a_pass(zeroed, images)
        measured.append({path: new[path] / momentum[path] for path in momentum})
    if not measured:
        return state
    return with_stats(jax.tree.map(lambda *values: np.mean(values, axis=0), *measured))
