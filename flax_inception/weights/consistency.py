"""The check that a model's module, variables, labels and preprocessing belong together."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from ..errors import UserError
from ..layers import Network
from ..models import describe
from .labels import for_head
from .layout import architecture_slots
from .recognise import listed
from .stored import StoredModel

Shapes = dict[str, tuple[int, ...]]


def checked(stored: StoredModel, module: nn.Module) -> StoredModel:
    """`stored`, with both labels for a head of one logit, if `module` can run it."""
    shape = stored.preprocessing.shape
    wanted, logits = _expected(module, shape, stored.variables)
    _check_variables(stored.variables, wanted, shape[-1])
    labels = for_head(stored.labels, logits)
    if len(labels) != max(logits, 2):
        head = f"{logits} classes" if logits > 1 else "one logit, which takes two: no, then yes"
        raise UserError(
            f"Got {len(stored.labels)} labels for a head of {head}. "
            "Give one for each output, in order, with --labels or labels=."
        )
    if stored.wordnet_ids is not None and len(stored.wordnet_ids) != len(labels):
        raise UserError(f"Got {len(stored.wordnet_ids)} WordNet ids for {len(labels)} labels.")
    return replace(stored, labels=labels)


def _expected(
    module: nn.Module, shape: tuple[int, ...], variables: Mapping[str, Any]
) -> tuple[Shapes, int]:
    """The shapes of the module's variables for such images, and how many logits it gives."""
    architecture = describe(module)[0]
    if architecture and isinstance(module, Network):
        module.check_input((1, *shape))
        slots = architecture_slots(architecture, module, shape).values()
        return {"/".join(slot.path): slot.shape for slot in slots}, module.num_classes
    try:
        logits, made = jax.eval_shape(
            lambda: nn.unbox(module.init_with_output(jax.random.key(0), jnp.zeros((1, *shape))))
        )
        kept = {*variables, "params", "batch_stats"}  # a module may also sow what is never stored
        return _shapes({name: made[name] for name in made.keys() & kept}), logits.shape[-1]
    except Exception as error:  # a user's module can raise anything
        raise UserError(
            f"The module gives no logits for images of shape {shape}: {error}"
        ) from error


def _shapes(variables: Mapping[str, Any]) -> Shapes:
    return {key: np.shape(leaf) for key, leaf in flatten_dict(dict(variables), sep="/").items()}


def _check_variables(variables: Mapping[str, Any], wanted: Shapes, channels: int) -> None:
    held = _shapes(nn.unbox(variables))
    misshapen = [key for key in wanted if held.get(key, wanted[key]) != wanted[key]]
    if len(misshapen) == 1 and len(stem := held[misshapen[0]]) == 4:  # noqa: SIM102
        if wanted[misshapen[0]] == (*stem[:2], channels, stem[3]):
            raise UserError(
                f"The network takes {stem[2]} input channels, and the preprocessing gives "
                f"{channels}. Its mean and std need a number for each channel."
            )
    faults = {
        "Missing": [key for key in wanted if key not in held],
        "Unknown": [key for key in held if key not in wanted],
        "Of the wrong shape": [f"{k} is {list(held[k])}, not {list(wanted[k])}" for k in misshapen],
    }
    if found := [f"{kind}: {listed(keys)}." for kind, keys in faults.items() if keys]:
        raise UserError(
            f"The variables do not fit the network. {' '.join(found)} The model is damaged, or "
            "was made with another module, other options or another image size."
        )
