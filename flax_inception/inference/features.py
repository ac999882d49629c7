"""The layers of any Flax module by name, and their outputs."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from jax import Array

from ..compiler.plain import plain
from ..errors import UserError
from ..layers.recording import COLLECTION, Path, by_name, recorded_paths, recording_every_module

TRACED_BATCH = 7  # an output with another first axis, such as a position table, is no feature


class LayerOutput(NamedTuple):
    """Its place among the recorded activations, and one example's shape."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype


def layer_outputs(module: nn.Module, variables: Mapping[str, Any], images: Array) -> dict[str, Any]:
    """The output of each module inside `module`, with `logits`."""
    logits, recorded = _run(module, variables, images)
    return by_name(recorded) | {"logits": logits}


def find_layers(
    module: nn.Module, variables: Mapping[str, Any], shape: tuple[int, ...]
) -> dict[str, LayerOutput]:
    """What `layer_outputs` gives for images of this shape. Nothing is computed, only traced."""
    layers = {}

    def trace(variables: Any, images: Array) -> None:
        logits, recorded = _run(module, variables, images)
        paths = recorded_paths(recorded)
        for name, y in (by_name(recorded) | {"logits": logits}).items():
            if y.shape[:1] == (TRACED_BATCH,):
                layers[name] = LayerOutput(paths.get(name, ()), y.shape[1:], y.dtype)

    jax.eval_shape(trace, variables, jax.ShapeDtypeStruct((TRACED_BATCH, *shape), np.float32))
    return layers


def check_layer(name: Any, known: Collection[str]) -> None:
    """Refuse an unknown name, with the nearest ones and the outermost layers."""
    if isinstance(name, str) and name in known:
        return
    spellings = {each.lower(): each for each in known}
    near = [spellings[each] for each in difflib.get_close_matches(str(name).lower(), spellings)]
    outermost = [each for each in known if not any(each.startswith(f"{o}.") for o in known)]
    raise UserError(
        f"The network has no layer {name!r}. "
        + (f"Did you mean {' or '.join(near)}? " if near else "")
        + f"Its outermost layers are {', '.join(outermost)}."
    )


def _run(module: nn.Module, variables: Any, images: Array) -> tuple[Any, Any]:
    with plain(), recording_every_module():
        logits, state = module.apply(variables, images, mutable=[COLLECTION])
    return logits, state.get(COLLECTION, {})
