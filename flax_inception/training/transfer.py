"""The variables that a run starts from: new ones, or pretrained ones under a new head."""

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from ..errors import UserError
from .packing import Tree
from .plan import Plan
from .step import Learner


def first_variables(plan: Plan, learner: Learner) -> Tree:
    if plan.pretrained is None:
        return learner.initialise(plan.recipe.seed)
    names = tuple(plan.pretrained.labels), plan.pretrained.wordnet_ids
    same_classes = tuple(plan.dataset.classes) in names
    known, variables, new = flatten_dict(dict(plan.pretrained.variables)), {}, []
    for path, wanted in flatten_dict(learner.shapes).items():
        if path[1] == learner.classifier and not same_classes:
            # A random head would send noise into the backbone before it had learned anything.
            variables[path] = np.zeros(wanted.shape, wanted.dtype)
        elif path in known and known[path].shape == wanted.shape:
            variables[path] = known[path]
        elif path[1].lower().startswith("aux"):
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
