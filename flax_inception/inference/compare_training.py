"""One training pass in both frameworks: its outputs, running statistics and gradients.

All in float64: in float32 a deep network's gradient moves by 2% when its batch is only reordered.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax.traverse_util import flatten_dict

from ..layers import AUX_LOGITS, Dropout
from ..layers.foreign import adapt
from ..layers.recording import COLLECTION, by_name
from ..models import describe
from ..weights.layout import Slot, slots
from .comparison import LayerError, Rows, measure
from .model import Model
from .torch_outputs import TorchPass, run_reference

# A gradient that is zero but for rounding, as of a bias before batch norm, has no scale of its own.
MIN_SCALE = 1e-4  # of the largest gradient


def compare_training(model: Model, reference: Any, images: np.ndarray) -> dict[str, Rows]:
    """The rows of a `Comparison`. It changes `reference`, which must be a copy."""
    module, architecture = adapt(model.module), describe(model.module)[0]
    images = images.astype(np.float64)
    theirs = run_reference(reference.double().train().requires_grad_(), architecture, images)
    heads = max(len(theirs.logits) - 1, 0)
    with jax.enable_x64(), nn.intercept_methods(_without_dropout):
        variables = jax.tree.map(_widened, nn.unbox(dict(model.variables)))
        results = jax.jit(partial(_train, module, heads))(variables, images)
    (params, inputs), (outputs, state, used) = jax.device_get(results)
    if theirs.logits and theirs.logits[0].requires_grad:
        _loss(theirs.logits[: int(used)], torch.from_numpy).backward()

    layout = slots(architecture, module, images.shape[1:])
    place = {name: index for index, name in enumerate(outputs)}
    arrays = flatten_dict({**state, "params": params})
    gradients = {key: x.grad for key, x in theirs.tensors.items() if x.grad is not None}
    statistics = {key: value for key, value in theirs.tensors.items() if not value.requires_grad}
    if used == 1:  # one side has no auxiliary heads, so the other's were left out
        statistics = {k: v for k, v in statistics.items() if not k.lower().startswith("aux")}

    def rows(tensors: dict[str, Any], min_scale: float = 0.0) -> Iterator[LayerError]:
        keys = [key for key in tensors if key in layout and layout[key].path in arrays]
        for key in sorted(keys, key=lambda key: _place(layout[key], place)):
            ours, expected = _aligned(layout[key], arrays, tensors[key], bool(architecture))
            yield measure(key, ours, expected, None, batched=False, min_scale=min_scale)

    largest = max((float(each.abs().max()) for each in gradients.values()), default=0.0)
    backwards = tuple(rows(gradients, MIN_SCALE * largest))[::-1]
    # Only where no names match: in a photo's flat parts, rounding decides a max-pool's ties.
    of_input = measure("input", inputs, _input_gradient(theirs), theirs.failure)
    return {
        "training": tuple(theirs.errors(outputs)),
        "statistics": tuple(rows(statistics)),
        "gradients": backwards or (of_input,),
    }


def _train(module: nn.Module, heads: int, variables: Any, images: jax.Array) -> Any:
    def loss(params: Any, images: jax.Array) -> Any:
        mutable = [*variables.keys() - {"params"}, AUX_LOGITS, COLLECTION]
        logits, changed = module.apply(
            variables | {"params": params},
            images,
            train=True,
            rngs=jax.random.key(0),
            mutable=mutable,
        )
        state = dict(changed)
        sown = flatten_dict(state.pop(AUX_LOGITS, {}))
        auxiliary = {".".join(path[:-1]): each for path, (*_, each) in sown.items()}
        counted = [logits, *auxiliary.values()] if len(auxiliary) == heads else [logits]
        outputs = by_name(state.pop(COLLECTION, {})) | auxiliary | {"logits": logits}
        return _loss(counted, jnp.asarray), (outputs, state, len(counted))

    return jax.grad(loss, (0, 1), has_aux=True)(variables.get("params", {}), images)


def _loss(heads: Any, convert: Callable[[np.ndarray], Any]) -> Any:
    """A seeded weighting of the logits. Cross-entropy has no gradient where a network is sure."""
    weights = convert(np.random.default_rng(0).normal(size=heads[0].shape))
    return sum((weights * logits).sum() for logits in heads)


def _without_dropout(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """The frameworks cannot draw the same masks."""
    if isinstance(context.module, Dropout | nn.Dropout) and context.method_name == "__call__":
        return args[0]
    return method(*args, **kwargs)


def _widened(leaf: Any) -> Any:
    return np.asarray(leaf, np.float64) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf


def _place(slot: Slot, places: dict[str, int]) -> int:
    """When the variable's layer ran."""
    owners = (".".join(slot.path[1:end]) for end in range(len(slot.path), 1, -1))
    return next((places[owner] for owner in owners if owner in places), len(places))


def _aligned(slot: Slot, arrays: Any, tensor: Any, known: bool) -> tuple[np.ndarray, np.ndarray]:
    """Both in PyTorch's layout. A user's own module may have any, so its values are sorted."""
    ours, theirs = arrays[slot.path], tensor.detach().numpy()
    if ours.size != theirs.size:
        return ours, theirs
    if known:
        return slot.to_torch(ours), theirs.reshape(slot.torch_shape)
    return np.sort(ours, None).reshape(theirs.shape), np.sort(theirs, None).reshape(theirs.shape)


def _input_gradient(theirs: TorchPass) -> np.ndarray | None:
    gradient = theirs.images.grad
    return None if gradient is None else gradient.permute(0, 2, 3, 1).numpy()
