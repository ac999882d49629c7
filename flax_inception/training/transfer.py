"""The variables that a run starts from: new ones, or pretrained ones under a new head."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from ..data.dataset import Dataset
from ..errors import UserError
from ..inference.model import Model
from ..inference.scoring import match_classes
from .packing import Tree
from .plan import Plan
from .step import Learner


def first_variables(plan: Plan, learner: Learner) -> Tree:
    if plan.pretrained is None:
        return learner.initialise(plan.recipe.seed)
    columns = _head_columns(plan.pretrained, plan.dataset)
    classes = len(plan.dataset.classes)
    known, variables, new = flatten_dict(dict(plan.pretrained.variables)), {}, []
    for path, wanted in flatten_dict(learner.shapes).items():
        in_head = path[1] == learner.classifier
        in_auxiliary = path[1].lower().startswith("aux")
        if in_auxiliary and wanted.shape[-1] == classes and not isinstance(columns, slice):
            new.append(path)  # what it knows is about other classes, or in another order
        elif in_head and columns is None:
            # A random head would send noise into the backbone before it had learned anything.
            variables[path] = np.zeros(wanted.shape, wanted.dtype)
        elif path in known and known[path].shape == wanted.shape:
            variables[path] = known[path][..., columns] if in_head else known[path]
        elif in_auxiliary:
            new.append(path)
        else:
            raise UserError(
                f"The weights hold no {'.'.join(path[1:])} of shape {wanted.shape}. "
                "Fine-tune the network with the options that it was trained with."
            )
    if new:
        initial = flatten_dict(learner.initialise(plan.recipe.seed))
        variables |= {path: initial[path] for path in new}
    return unflatten_dict(variables)


def _head_columns(model: Model, dataset: Dataset) -> slice | np.ndarray | None:
    """What puts the model's classes in the data's order, if they are the same classes."""
    if dataset.classes == tuple(model.labels):  # even if two of them share a name
        return slice(None)
    with suppress(UserError):
        # By name only: ten digits are not ten kinds of clothing.
        columns = match_classes(replace(dataset, numbered=False), model.labels, model.wordnet_ids)
        if sorted(columns) == list(range(len(model.labels))):
            return columns
    return None
