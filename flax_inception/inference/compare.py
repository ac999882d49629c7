"""Running a model and its PyTorch twin on the same input, and comparing every layer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal

import flax.linen as nn
import jax
import numpy as np

from ..compiler import ahead
from ..data.sources import Subset
from ..errors import UserError
from ..layers import activations
from ..runtime import check_not_forked
from ..weights.layout import torch_name
from ..weights.pytorch import require, to_numpy
from ..weights.torch_modules import evaluation_copy, to_module
from ..weights.unstated import Unstated
from .inputs import Images, as_source
from .model import Model, check_model
from .preprocessed import check_batch

TOLERANCES = {"float32": 1e-4, "float64": 1e-9}
BATCH = 2  # every layer's output is held at once, in both frameworks


@dataclass(frozen=True)
class LayerError:
    """The largest difference in one layer's output, and that over PyTorch's largest magnitude.

    Both are infinite where the outputs cannot be compared, and `problem` says why.
    """

    name: str
    shape: tuple[int, ...]
    absolute: float
    relative: float
    problem: str | None = None


@dataclass(frozen=True)
class Comparison:
    """Each layer that both frameworks name, in the order of the computation. Print it."""

    layers: tuple[LayerError, ...]
    precision: str
    tolerance: float
    preprocessing_stated: bool = True

    @property
    def first_divergence(self) -> LayerError | None:
        return next((row for row in self.layers if row.relative > self.tolerance), None)

    @property
    def agrees(self) -> bool:
        return self.first_divergence is None

    def __bool__(self) -> bool:
        return self.agrees

    def __str__(self) -> str:
        width = max(len(row.name) for row in self.layers)
        lines = [f"{'layer':{width}}  {'output':>12}  {'absolute':>8}  {'relative':>8}"]
        for row in self.layers:
            shape = "x".join(map(str, row.shape))
            remark = (row.problem or "differs") if row.relative > self.tolerance else ""
            errors = f"{row.absolute:8.1e}  {row.relative:8.1e}"
            lines.append(f"{row.name:{width}}  {shape:>12}  {errors}  {remark}".rstrip())
        lines.append(f"\nBoth frameworks were asked for full {self.precision} precision.")
        lines.append(
            "Both got the same input, so this checks the network and not its preprocessing"
            + ("." if self.preprocessing_stated else ", which these weights do not state.")
        )
        if (first := self.first_divergence) is None:
            worst = max(row.relative for row in self.layers)
            verdict = (
                f"All {len(self.layers)} layers agree. The largest relative error is {worst:.1e}"
            )
        else:
            verdict = f"The first layer that diverges is {first.name}: "
            verdict += first.problem or f"its relative error is {first.relative:.1e}"
        return "\n".join([*lines, f"{verdict} (tolerance {self.tolerance:.0e})."])


def compare(
    model: Model,
    twin: Any = None,
    images: Images | None = None,
    *,
    precision: Literal["float32", "float64"] = "float32",
    tolerance: float | None = None,
) -> Comparison:
    """Compare `model`, at inference, with a `torch.nn.Module`: by default, its usual twin.

    `images` are what `model.preprocess` takes or a float batch like those it returns, of any size.
    The default is seeded noise. The module is copied, and stays as it is.
    """
    check_model(model, "compare")
    check_not_forked()
    if precision not in TOLERANCES:
        raise UserError(f"compare runs in {' or '.join(TOLERANCES)}, not {precision!r}.")
    if tolerance is not None and not tolerance >= 0:
        raise UserError(f"The tolerance must be at least 0, not {tolerance}.")
    torch = require("torch", "compare")
    from .torch_outputs import layer_outputs

    stored = model.to_stored()
    if twin is None:
        twin = to_module(stored).to(getattr(torch, precision))
    elif not isinstance(twin, torch.nn.Module):
        raise UserError(f"The twin must be a torch.nn.Module, not a {type(twin).__name__}.")
    elif any(isinstance(layer, torch.jit.ScriptModule) for layer in twin.modules()):
        raise UserError("TorchScript hides its layers' outputs. Pass the module it was made from.")
    else:
        twin = evaluation_copy(twin, getattr(torch, precision))
    if isinstance(images, torch.Tensor):
        images = to_numpy(images)
    worst: dict[str, LayerError] = {}
    # Left alone, a GPU or a TPU rounds the factors of float32 products.
    full = jax.default_matmul_precision("highest")
    with full, jax.enable_x64(precision == "float64"):
        run = cache(partial(_compiled, model, precision))
        for batch in _batches(model, images):
            ours = run(batch.shape)(batch.astype(precision))
            theirs, failure = layer_outputs(twin, stored.architecture, batch.astype(precision))
            for name, output in ours.items():
                key = torch_name(stored.architecture, name.split("."))
                if key in theirs:
                    expected = theirs.get(f"{key}_bn", theirs[key])  # BN-Inception's are flat
                    row = _measure(name, np.asarray(output), expected, failure)
                    worst[name] = _worse(worst.get(name, row), row)
    tolerance = TOLERANCES[precision] if tolerance is None else tolerance
    stated = not isinstance(model.preprocessing, Unstated)
    return Comparison(tuple(worst.values()), precision, tolerance, stated)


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
    source: Any = check_batch(images, model.preprocessing) if prepared else as_source(images)
    if len(source) == 0:
        raise UserError("There are no images to compare on.")
    for start in range(0, len(source), BATCH):
        rows = np.arange(start, start + BATCH) % len(source)
        yield np.asarray(source[rows]) if prepared else model.preprocess(Subset(source, rows))


def _measure(
    name: str, ours: np.ndarray, theirs: np.ndarray | None, failure: str | None
) -> LayerError:
    incomparable = partial(LayerError, name, ours.shape[1:], np.inf, np.inf)
    if theirs is None:
        return incomparable(f"PyTorch gave no output ({failure or 'not a tensor'})")
    if ours.squeeze().shape != theirs.squeeze().shape:  # PyTorch keeps a pooled 1x1 grid
        return incomparable(f"PyTorch's output is {'x'.join(map(str, theirs.shape[1:]))}")
    absolute = float(np.abs(ours - theirs.reshape(ours.shape)).max())
    if not np.isfinite(absolute):
        return incomparable("an output is NaN or infinite")
    scale = float(np.abs(theirs).max() or np.abs(ours).max() or 1)
    return LayerError(name, ours.shape[1:], absolute, absolute / scale)


def _worse(old: LayerError, new: LayerError) -> LayerError:
    absolute, relative = max(old.absolute, new.absolute), max(old.relative, new.relative)
    return LayerError(old.name, old.shape, absolute, relative, old.problem or new.problem)
