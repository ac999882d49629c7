"""A network with its weights, its labels and its preprocessing."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, get_args

import flax.linen as nn
import jax
import numpy as np

from .. import models
from ..compiler.quantise import Range, Ranges
from ..data.batches import eval_batches
from ..data.preprocessing import Preprocessing
from ..data.provenance import Provenance
from ..data.sources import Source, Subset
from ..errors import UserError
from ..layers import Network
from ..layers.foreign import adapt
from ..runtime import check_not_forked
from ..weights.consistency import checked
from ..weights.file import write_file
from ..weights.labels import as_labels
from ..weights.stored import StoredModel
from ..weights.unstated import require_stated
from . import bulk
from .classifier import Classifier, Request
from .compile import Compiled, Output, Precision, int8_ranges
from .features import LayerOutput, check_layer, find_layers
from .inputs import Images, as_source
from .preprocessed import check_batch, pixel_range

CALIBRATION_IMAGES = 48
MAX_FUNCTIONS = 8  # each holds its own packed weights
STORED_FIELDS = {each.name for each in fields(StoredModel)} - {"architecture", "options"}


@dataclass(frozen=True, eq=False)
class Model(Classifier):
    """A network with its weights, labels and preprocessing. `load` and `from_torch` make one.

    It never changes: `dataclasses.replace` makes a different one.

    Attributes:
        module: the Flax Linen module.
        variables: its parameters and batch statistics, as `module.apply` takes them.
        preprocessing: how a picture becomes its input.
        labels, wordnet_ids: one for each class. The ids may be None.
        batches_tracked: PyTorch's `num_batches_tracked`, kept for the way back.
        trained_on: digests of the images that it learned from, which no score counts.

    Example:
        model = fi.load("inception_v3.tv_in1k")
        logits = model.module.apply(model.variables, model.preprocess("cat.jpg"))
    """

    module: nn.Module
    variables: dict[str, Any] = field(repr=False)
    preprocessing: Preprocessing
    labels: tuple[str, ...] = field(repr=False)
    wordnet_ids: tuple[str, ...] | None = field(default=None, repr=False)
    batches_tracked: dict[str, int] = field(default_factory=dict, repr=False)
    trained_on: Provenance = field(default_factory=Provenance, repr=False)
    # By precision and output: a digest of the calibration images, and the function.
    _compiled: dict[tuple[str, Output], tuple[bytes, Compiled]] = field(
        default_factory=dict, init=False, repr=False
    )

    def __post_init__(self) -> None:
        """Copy all that the caller could change later, as a module that goes on training does."""
        vars(self).update(
            variables=jax.tree.map(_own, self.variables),
            labels=as_labels(self.labels),
            wordnet_ids=None if self.wordnet_ids is None else tuple(self.wordnet_ids),
            batches_tracked=dict(self.batches_tracked),
        )

    @classmethod
    def from_stored(cls, stored: StoredModel, module: nn.Module | None = None) -> Model:
        """The model, once its module, variables, labels and preprocessing are seen to agree."""
        if module is None:
            if stored.architecture is None:
                raise UserError(
                    "This model was made with a Flax module of your own. "
                    "Open it from Python, with fi.load(path, module=YourModule(...))."
                )
            module = models.create(stored.architecture, **stored.options)
        elif not isinstance(module, nn.Module):
            raise UserError(f"module must be a Flax module, not a {type(module).__name__}.")
        module = adapt(module)
        stored = checked(stored, module)
        return cls(module, **{name: getattr(stored, name) for name in STORED_FIELDS})

    def __getstate__(self) -> dict[str, Any]:
        """For `pickle` and `copy`: compiled functions belong to this process's devices."""
        return {**vars(self), "_compiled": {}}

    @property
    def channels(self) -> int:
        """The number of input channels."""
        return self.preprocessing.shape[2]

    @cached_property
    def layers(self) -> dict[str, LayerOutput]:
        """The names that `features` and `grad_cam` take, each with one example's `.shape`."""
        return find_layers(self.module, self.variables, self.preprocessing.shape)

    def to_stored(self) -> StoredModel:
        """The model as plain data, which the file formats write."""
        architecture, options = models.describe(self.module)
        parts = {name: getattr(self, name) for name in STORED_FIELDS}
        return StoredModel(architecture, options, **parts)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file that `load` opens, with the labels and preprocessing.

        Args:
            path: the file. Only an earlier model file of this package is replaced.

        Example:
            model.save("model.safetensors")
        """
        write_file(path, self.to_stored())

    def preprocess(self, images: Images) -> np.ndarray:
        """Decode, resize, crop and normalise pictures.

        Args:
            images: as in `predict`.

        Returns:
            The network's input, as float32 [N, H, W, C].

        Example:
            batch = model.preprocess(["cat.jpg"])
        """
        return self._batch(as_source(images, self.channels), bulk.refuse)

    def compile(
        self, precision: Precision = "float32", calibration: Images | None = None
    ) -> Callable[[Any], jax.Array]:
        """Compile the network for serving, with batch norm folded and the weights packed.

        Args:
            precision: "float32", "bfloat16" or "int8".
            calibration: for int8's ranges, a few dozen typical pictures or their preprocessed
                batch. By default the ranges come from batch norm's statistics.

        Returns:
            A function from a preprocessed batch of any size to float32 [N, classes] logits.

        Example:
            run = model.compile("bfloat16")
            logits = run(model.preprocess(["cat.jpg"]))
        """
        run = self._function("logits", precision, calibration)

        def compiled(batch: Any) -> jax.Array:
            check_not_forked()
            return run(check_batch(batch, self.preprocessing))

        return compiled

    def logits(
        self, images: Images, *, precision: Precision = "float32", calibration: Images | None = None
    ) -> np.ndarray:
        """Run the network on pictures.

        Args:
            images: as in `predict`.
            precision, calibration: as in `compile`.

        Returns:
            The logits, as float32 [N, classes].

        Example:
            classes = model.logits("holiday/").argmax(1)
        """
        return self._gather("logits", images, precision, calibration)

    def embed(
        self, images: Images, *, precision: Precision = "float32", calibration: Images | None = None
    ) -> np.ndarray:
        """The embeddings of pictures: the features that the last dense layer reads.

        Args:
            images: as in `predict`.
            precision, calibration: as in `compile`.

        Returns:
            A float32 array of [N, features].

        Example:
            embeddings = model.embed("holiday/")
        """
        return self._gather("embedding", images, precision, calibration)

    def features(
        self,
        images: Images,
        names: str | Iterable[str],
        *,
        precision: Precision = "float32",
        calibration: Images | None = None,
    ) -> dict[str, np.ndarray]:
        """The outputs of any layers. Only what they depend on is compiled and run.

        Args:
            images, precision, calibration: as in `embed`.
            names: one or more of `model.layers`.

        Returns:
            A float32 array for each name, in their order: [N, H, W, C] for a layer with a grid.

        Example:
            model.features(["cat.jpg"], ["Mixed_5d", "Mixed_6e"])["Mixed_6e"]  # [1, 17, 17, 768]
        """
        wanted = [*names] if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        for name in wanted:
            check_layer(name, self.layers)
        if not wanted:
            raise UserError("features needs the name of a layer. model.layers lists them.")
        found = self._gather(tuple(sorted(set(wanted))), images, precision, calibration)
        return {name: found[name] for name in wanted}

    def stream(
        self,
        output: Output,
        images: Images,
        precision: Precision = "float32",
        calibration: Images | None = None,
        crops: int = 1,
        watch: bulk.Watcher | None = bulk.warn,
        batch_size: int | None = None,
    ) -> Iterator[bulk.Outputs]:
        """The activation called `output`, batch by batch, with values of [pictures, crops, ...]."""
        require_stated(self.preprocessing)
        source = as_source(images, self.channels)
        if not len(source):
            return iter(())
        run = self._function(output, precision, calibration, watch)
        size = batch_size or bulk.batch_size(self.preprocessing.size, crops)
        return bulk.stream(run, self.preprocessing, source, size, crops, watch)

    def _all_logits(self, request: Request) -> Iterator[bulk.Outputs]:
        return self.stream("logits", *request)

    def _gather(
        self, output: Output, images: Images, precision: Precision, calibration: Images | None
    ) -> Any:
        batches = self.stream(output, images, precision, calibration, watch=bulk.refuse)
        if values := [outputs.values for outputs in batches]:
            return jax.tree.map(lambda *parts: np.concatenate(parts)[:, 0], *values)
        return jax.device_get(self._function(output, "float32", None)(self.preprocess([])))

    def _batch(self, source: Source, watch: bulk.Watcher | None) -> np.ndarray:
        require_stated(self.preprocessing)
        crops = np.zeros((0, *self.preprocessing.shape), np.uint8)
        for batch in eval_batches(source, self.preprocessing, max(len(source), 1)):
            crops = batch.images[batch.mask]
            if watch:
                watch(0, len(source), batch.unreadable)
        return self.preprocessing.normalise(crops)

    def _calibration_batch(self, calibration: Any, watch: bulk.Watcher | None) -> np.ndarray:
        if getattr(calibration, "ndim", None) == 4 and np.asarray(calibration).dtype != np.uint8:
            return np.asarray(check_batch(calibration, self.preprocessing))
        source = as_source(calibration, self.channels)
        return self._batch(Subset(source, _spread(source)), watch)

    def _ranges(self, batch: np.ndarray | None) -> Ranges:
        ends = pixel_range(self.preprocessing)
        pixels = Range(*ends) if np.isfinite(ends).all() else None
        return int8_ranges(self.module, self.variables, self.preprocessing.shape, batch, pixels)

    def _function(
        self,
        output: Output,
        precision: Precision,
        calibration: Images | None,
        watch: bulk.Watcher | None = bulk.refuse,
    ) -> Compiled:
        if precision not in get_args(Precision):
            raise UserError(f"The precision is float32, bfloat16 or int8, not {precision!r}.")
        if output == "embedding" and not isinstance(self.module, Network):
            raise UserError(
                "A module of your own gives only logits, and no embedding. "
                "model.features gives the output of any of its layers."
            )
        batch, digest = None, b""
        if precision == "int8" and calibration is not None:
            batch = self._calibration_batch(calibration, watch)
            if not len(batch):
                raise UserError("None of the calibration images can be read.")
            digest = hashlib.sha256(np.ascontiguousarray(batch).data).digest()
        key = precision, output
        if key not in self._compiled or self._compiled[key][0] != digest:
            ranges = self._ranges(batch) if precision == "int8" else None
            run = Compiled(self.module, self.variables, precision, output, ranges)
            if len(self._compiled) >= MAX_FUNCTIONS:
                del self._compiled[next(iter(self._compiled))]
            self._compiled[key] = digest, run
        return self._compiled[key][1]


def check_model(model: object, function: str) -> None:
    if not isinstance(model, Model):
        raise UserError(
            f"{function} takes a Model first, not a {type(model).__name__}. "
            "load and from_torch make one."
        )


def _own(leaf: Any) -> Any:
    return leaf.copy(order="K") if isinstance(leaf, np.ndarray) else leaf


def _spread(source: Source) -> np.ndarray:
    """Rows to calibrate on: not the first, because a folder lists its classes one after another."""
    return np.linspace(0, len(source) - 1, min(len(source), CALIBRATION_IMAGES), dtype=int)
