"""The variables that a run starts from: new ones, or pretrained ones under a fitting head."""

from contextlib import suppress

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from ..data.dataset import Dataset
from ..errors import UserError
from ..inference.classes import match_classes, match_names
from ..inference.classifier import class_logits
from ..inference.model import Model
from ..inference.transfer import carried_over
from ..weights.labels import ClassNumbers
from .plan import Plan
from .state import Tree


def first_variables(plan: Plan) -> Tree:
    if plan.pretrained is None:
        return plan.initialise(plan.recipe.seed)
    model, classes = plan.pretrained, plan.dataset.classes
    columns = _head_columns(model, plan.dataset)
    same_classes = columns == list(range(len(model.labels)))
    known = flatten_dict(dict(model.variables))
    for path, wanted in flatten_dict(plan.shapes).items():
        if path[1] == getattr(plan.module, "classifier", None):
            known[path] = _head(known.get(path), columns, wanted.shape)
        elif path[1].lower().startswith("aux"):
            if wanted.shape[-1] == len(classes) and not same_classes:
                known.pop(path, None)  # what it knows is about other classes, or in another order
        elif path not in known or known[path].shape != wanted.shape:
            raise UserError(
                f"The weights hold no {'.'.join(path[1:])} of shape {wanted.shape}. "
                "Fine-tune the network with the options that it was trained with."
            )
    return carried_over(
        unflatten_dict(known),
        plan.shapes,
        lambda _: flatten_dict(plan.initialise(plan.recipe.seed)),
    )


def _head_columns(model: Model, dataset: Dataset) -> list[int | None]:
    """The head carries over if the data has only dropped classes, or only added some."""
    labels, ids = model.labels, model.wordnet_ids
    # Numbers stand for ImageNet's classes or unnamed ones, but digits are not kinds of clothing.
    if len(dataset.classes) == len(labels) and (ids or isinstance(labels, ClassNumbers)):
        with suppress(UserError):
            return match_classes(dataset, labels, ids).tolist()
    matches = match_names(dataset.classes, labels, ids)
    related = None not in matches or set(matches) >= set(range(len(labels)))
    return matches if related else [None] * len(matches)


def _head(old: np.ndarray | None, columns: list[int | None], shape: tuple[int, ...]) -> np.ndarray:
    """A new class starts at zero: random weights would send noise into the backbone."""
    head = np.zeros(shape, np.float32 if old is None else old.dtype)
    if old is not None and old.shape[:-1] == shape[:-1]:
        kept = {place: column for place, column in enumerate(columns) if column is not None}
        head[..., list(kept)] = class_logits(np.asarray(old))[..., list(kept.values())]
    return head
