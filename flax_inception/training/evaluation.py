"""Scores on the held-out split, in which every example counts exactly once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from ..errors import UserError

PADDING = -1  # the index of a row that holds no example


class Scores(NamedTuple):
    """One row for each example. `indices` are places in the held-out split."""

    indices: Any
    labels: Any
    predictions: Any
    confidences: Any
    losses: Any
    in_top5: Any

    def summary(self) -> dict[str, Any]:
        return {
            "count": len(self.labels),
            "top1": float(np.mean(self.predictions == self.labels)),
            "top5": float(np.mean(self.in_top5)),
            "loss": float(np.mean(self.losses, dtype=np.float64)),
        }


def score(logits: Array, labels: Array, indices: Array) -> Scores:
    _, leaders = lax.top_k(logits, min(5, logits.shape[-1]))
    return Scores(
        indices,
        labels,
        predictions=leaders[:, 0],
        confidences=jax.nn.softmax(logits).max(-1),
        losses=optax.softmax_cross_entropy_with_integer_labels(logits, labels),
        in_top5=jnp.any(leaders == labels[:, None], -1).astype(jnp.int32),
    )


def without_padding(batches: Sequence[Scores]) -> Scores:
    joined = Scores(*map(np.concatenate, zip(*batches, strict=True)))
    real = joined.indices != PADDING
    if not real.any():
        raise UserError("None of the held-out images can be read, so there is nothing to score.")
    return Scores(*(column[real] for column in joined))
