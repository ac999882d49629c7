"""Running a model and its PyTorch reference on the same input, and comparing every layer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import chain
from typing import Any, Literal

import flax.linen as nn
import jax
import numpy as np

from ..compiler import ahead
from ..data.sources import Subset
from ..errors import UserError
from ..layers import activations
from ..runtime import check_not_forked
from ..weights.pytorch import require, to_numpy
from ..weights.torch_modules import evaluation_copy, to_module
from ..weights.unstated import Unstated
from .comparison import Comparison, LayerError, worse
from .inputs import Images, as_source
from .model import Model, check_model
from .preprocessed import check_batch

TOLERANCES = {"float32": 1e-4, "float64": 1e-9}
TRAINING_TOLERANCE = 1e-6  # batch norm over two images magnifies even float64's rounding
BATCH = 2  # every layer's output is held at once, in both frameworks


def compare(
    model: Model,
    reference: Any = None,
    images: Images | None = None,
    *,
    precision: Literal["float32", "float64"] = "float32",
    tolerance: float | None = None,
    train: bool = False,
    twin: Any = None,
) -> Comparison:
    """Run a model here and in PyTorch on the same input, and compare every layer's output.

    Args:
        model: a `Model`.
        reference: a `torch.nn.Module`, which stays as it is. By default, `to_torch(model)`.
            `twin` is another name for it.
        images: pictures, or a batch like those of `model.preprocess`, of any size. By default,
            seeded noise.
        precision: the type of inference in both frameworks.
        tolerance: the largest relative error that agrees. By default 1e-4 in float32, 1e-9 in
            float64, and 1e-6 in training.
        train: also compare a training pass in float64: outputs, running statistics and gradients.

    Returns:
        A `Comparison`, which prints as a table and is true if everything agrees.

    Example:
        print(fi.compare(fi.from_torch(module), module, train=True))
    """
    check_model(model, "compare")
    check_not_forked()
    if precision not in TOLERANCES:
        raise UserError(f"compare runs in {' or '.join(TOLERANCES)}, not {precision!r}.")
    if tolerance is not None and not tolerance >= 0:
        raise UserError(f"The tolerance must be at least 0, not {tolerance}.")
    torch = require("torch", "compare")
    from .compare_training import compare_training
    from .torch_outputs import run_reference

    stored, reference = model.to_stored(), twin if reference is None else reference
    if reference is None:
        copy: Any = lambda dtype: to_module(stored).to(dtype)  # noqa: E731
    elif not isinstance(reference, torch.nn.Module):
        raise UserError(
            f"compare takes a torch.nn.Module second, not a {type(reference).__name__}."
        )
    elif any(isinstance(layer, torch.jit.ScriptModule) for layer in reference.modules()):
        raise UserError("TorchScript hides its layers' outputs. Pass the module it was made from.")
    else:
        copy = partial(evaluation_copy, reference)
    module = copy(getattr(torch, precision))
    if isinstance(images, torch.Tensor):
        images = to_numpy(images)
    worst: dict[str, LayerError] = {}
    # Left alone, a GPU or a TPU rounds the factors of float32 products.
    full = jax.default_matmul_precision("highest")
    with full, jax.enable_x64(precision == "float64"):
        run = cache(partial(_compiled, model, precision))
        first = next(batches := _batches(model, images))
        for batch in chain([first], batches):
            theirs = run_reference(module, stored.architecture, batch.astype(precision))
            for row in theirs.errors(run(batch.shape)(batch.astype(precision))):
                worst[row.name] = worse(worst.get(row.name, row), row)
        training = compare_training(model, copy(torch.float64), first) if train else {}
    return Comparison(
        tuple(worst.values()),
        precision,
        TOLERANCES[precision] if tolerance is None else tolerance,
        not isinstance(model.preprocessing, Unstated),
        training_tolerance=TRAINING_TOLERANCE if tolerance is None else tolerance,
        **training,
    )


def _compiled(model: Model, precision: str, shape: tuple[int, ...]) -> Callable[..., Any]:
    """Through the compiler, as `model.compile` is."""
    images = jax.ShapeDtypeStruct(shape, precision)
    traced = ahead.trace(partial(_outputs, model.module), model.variables, images)
    prepared = ahead.prepare(traced, jax.default_backend())
    return partial(jax.jit(prepared.apply), jax.device_put(prepared.arrays))


def _outputs(module: nn.Module, variables: Any, images: jax.Array) -> dict[str, Any]:
    outputs: dict[str, Any] = activations(module, variables, images)
    if "logits" not in outputs:  # a user's own module
        outputs["logits"] = module.apply(variables, images)
    return outputs


def _batches(model: Model, images: Images | None) -> Iterator[np.ndarray]:
    """Batches of one shape, so that one compilation serves them all."""
    if images is None:
        shape = (BATCH, *model.preprocessing.shape)
        images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        if isinstance(model.preprocessing, Unstated):
            images = images / np.float32(127.5) - 1
        elif shape[-1] not in (1, 3):  # no picture has these channels
            images = model.preprocessing.normalise(images)
    prepared = isinstance(images, np.ndarray | jax.Array) and images.dtype.kind == "f"
    source: Any = (
        check_batch(images, model.preprocessing) if prepared else as_source(images, model.channels)
    )
    if len(source) == 0:
        raise UserError("There are no images to compare on.")
    for start in range(0, len(source), BATCH):
        rows = np.arange(start, start + BATCH) % len(source)
        yield np.asarray(source[rows]) if prepared else model.preprocess(Subset(source, rows))
