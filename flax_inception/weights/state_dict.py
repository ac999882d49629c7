"""Converting between a model and PyTorch's state dict. Every key is used, or named in an error."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from ..errors import UserError
from ..models import ARCHITECTURES, create
from .layout import Slot, architecture_slots
from .recognise import StateDict, listed
from .stored import StoredModel


def filled(stored: StoredModel, state: StateDict) -> StoredModel:
    """`stored` with the variables of `state`, which has PyTorch's keys. They may be views."""
    layout = _layout(stored)
    counts = {
        key: state[key].astype(np.float64).sum() for key in _counter_keys(layout) if key in state
    }
    _check(stored, layout, {key: value for key, value in state.items() if key not in counts})
    variables = {
        # Half precision widens exactly. Doubles stay, so that no digit is lost on the way back.
        slot.path: slot.from_torch(state[key]).astype(
            np.float64 if state[key].dtype == np.float64 else np.float32, copy=False
        )
        for key, slot in layout.items()
    }
    # A counter overflows in float16. It only counts steps, and no answer depends on it.
    tracked = {key: int(count) for key, count in counts.items() if 0 < count < 2**63}
    return replace(stored, variables=unflatten_dict(variables), batches_tracked=tracked)


def as_in_reference(stored: StoredModel) -> StoredModel:
    """`stored`, described without an auxiliary head that its reference lacks."""
    if stored.architecture and not ARCHITECTURES[stored.architecture].keeps_aux_heads:
        return replace(stored, options=stored.options | {"aux_heads": False})
    return stored


def to_state_dict(stored: StoredModel) -> StateDict:
    """What the reference's `load_state_dict(strict=True)` accepts, as numpy arrays."""
    layout = _layout(as_in_reference(stored))
    variables = flatten_dict(stored.variables)
    state = {key: slot.to_torch(np.asarray(variables[slot.path])) for key, slot in layout.items()}
    for key in _counter_keys(layout):
        state[key] = np.array(stored.batches_tracked.get(key, 0), np.int64)
    return state


def _layout(stored: StoredModel) -> dict[str, Slot]:
    if stored.architecture is None:
        raise UserError(
            "Only this package's architectures convert to PyTorch, and this model has a module "
            "of your own. `model.save` writes any model."
        )
    module = create(stored.architecture, **stored.options)
    return architecture_slots(stored.architecture, module, stored.preprocessing.shape)


def _counter_keys(layout: Mapping[str, Slot]) -> list[str]:
    norms = [key.removesuffix("running_var") for key in layout if key.endswith("running_var")]
    return [f"{norm}num_batches_tracked" for norm in norms]


def _check(stored: StoredModel, layout: Mapping[str, Slot], state: StateDict) -> None:
    shared = [key for key in layout if key in state]
    faults = {
        "Missing": [key for key in layout if key not in state],
        "Unknown": [key for key in state if key not in layout],
        "Of the wrong shape": [
            f"{key} is {list(state[key].shape)}, not {list(layout[key].torch_shape)}"
            for key in shared
            if state[key].shape != layout[key].torch_shape
        ],
        "Not floating-point": [key for key in shared if state[key].dtype.kind not in "fV"],
    }
    found = [f"{kind}: {listed(keys)}." for kind, keys in faults.items() if keys]
    if not found:
        return
    if all(key.lower().startswith("aux") for keys in faults.values() for key in keys):
        found.append("Only auxiliary heads are at fault: delete all their keys to do without them.")
    raise UserError(" ".join([f"These weights do not fit {stored.architecture}.", *found]))
