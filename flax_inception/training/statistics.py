"""Batch statistics that belong to the weights being evaluated.

Running averages start at mean 0 and variance 1, trail the weights by many steps, and know nothing
of averaged weights. So the statistics that go into a model are measured afresh. The compiled train
step does the measuring, and what it learns meanwhile is thrown away: nothing more is compiled.
"""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from .packing import Tree
from .replicas import Replicas, Staged
from .step import State, merge

HUGE = 2.0**100  # beside this, a batch's own variance is lost in rounding


def settled_variables(replicas: Replicas, state: State, batches: Iterable[tuple[Any, ...]]) -> Tree:
    """The variables to evaluate and to load: the averaged weights where the recipe has them, with
    the mean statistics of `batches`. `state` is on the host, and stays as it is.

    Without a batch, they are the newest weights and their running averages."""
    learner = replicas.learner
    weights = state.weights._replace(learned=state.average or state.weights.learned)
    running = flatten_dict(learner.statistics.unpack(weights.statistics))
    variances = [path for path in running if path[-1] == "var"]
    if not variances:
        return learner.unpack(weights)

    def after_a_step(start: dict[Any, np.ndarray], staged: Staged) -> dict[Any, np.ndarray]:
        statistics = learner.statistics.pack(unflatten_dict(running | start))
        trial = state._replace(weights=weights._replace(statistics=statistics))
        trial, _ = replicas.train(replicas.replicate(trial), staged)
        return flatten_dict(learner.statistics.unpack(replicas.fetch(trial.weights.statistics)))

    # A step gives (1 - momentum) * old + momentum * batch, whatever kind of layer takes it.
    # From a huge start that shows the momentum, and from zero it shows the batch's statistic.
    momentum: dict[Any, np.ndarray] = {}
    measured: list[dict[Any, np.ndarray]] = []
    for batch in batches:
        staged = replicas.stage([batch])
        if not measured:
            kept = after_a_step({p: np.full_like(running[p], HUGE) for p in variances}, staged)
            moving = {p[:-1]: 1 - kept[p] / HUGE for p in variances if np.all(kept[p] < HUGE)}
            momentum = {path: moving[path[:-1]] for path in running if path[:-1] in moving}
        new = after_a_step({path: np.zeros_like(running[path]) for path in momentum}, staged)
        measured.append({path: new[path] / momentum[path] for path in momentum})
    if not measured:
        return learner.unpack(state.weights)
    fresh = jax.tree.map(lambda *values: np.mean(values, axis=0), *measured)
    return merge(learner.unpack(weights), unflatten_dict(fresh))
