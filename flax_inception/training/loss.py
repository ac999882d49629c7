"""The loss that training minimises."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from ..errors import UserError
from ..layers.dtypes import widen


def classification_loss(
    logits: Array,
    labels: Array,
    aux_logits: Any = (),
    *,
    label_smoothing: float = 0.0,
    aux_weight: float = 0.3,
    class_weights: ArrayLike | None = None,
) -> Array:
    """The classifier's cross-entropy, plus a share of each auxiliary head's.

    Args:
        logits: `[N, classes]`.
        labels: `[N]` class indices.
        aux_logits: any pytree of the auxiliary heads' logits, such as their sown collection.
        label_smoothing: the share of each target that is spread over all classes.
        aux_weight: what each auxiliary head's cross-entropy counts.
        class_weights: `[classes]` factors, for the loss of each example of that class.

    Returns:
        The mean over the batch, in at least float32.

    Example:
        loss_fn = functools.partial(fi.classification_loss, label_smoothing=0.1)
        state = fi.TrainState.create(net, variables, optax.adam(1e-3), loss_fn=loss_fn)
    """
    if jnp.shape(labels) != logits.shape[:-1]:  # broadcasting would pair all with all
        raise UserError(
            f"Logits of shape {logits.shape} need class indices of shape {logits.shape[:-1]}, "
            f"not labels of shape {jnp.shape(labels)}."
        )
    targets = jax.nn.one_hot(labels, logits.shape[-1], dtype=widen(logits).dtype)
    targets = optax.smooth_labels(targets, label_smoothing)
    if class_weights is not None:  # the cross-entropy is linear in its targets
        targets *= jnp.asarray(class_weights, targets.dtype)[labels, None]
    main, *auxiliary = (
        optax.softmax_cross_entropy(widen(head), targets).mean()
        for head in (logits, *jax.tree.leaves(aux_logits))
    )
    return main + aux_weight * sum(auxiliary)
