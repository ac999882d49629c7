"""A frozen backbone under a linear head. Each image is embedded once, and the head learns alone.

The head reads standardised embeddings, so that one learning rate suits every backbone. That is
folded into its weights when the whole network is saved.
"""

import itertools
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import cached_property
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from jax import Array
from jax.experimental.multihost_utils import process_allgather

from ..data.batches import Batch, eval_batches
from ..data.sources import Source
from ..errors import UserError
from ..inference import bulk
from ..inference.compile import Compiled
from ..layers.foreign import adapt
from .head import STANDARDISATION
from .inputs import Inputs
from .plan import Plan
from .progress import Progress
from .state import Tree, merge
from .transfer import first_variables

NORM = 10.0  # the root mean square length of a standardised embedding
CHUNK = 1024  # embeddings that are read at once
SCORED_BATCHES = 16  # held-out microbatches in one call, whose own cost is all that they have


class Backbone(NamedTuple):
    """`module` up to the input of its layer `head`, which comes out flat."""

    module: nn.Module
    head: str

    def apply(self, variables: Tree, images: Array) -> Array:
        inputs: list[Array] = []

        def keep(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            if context.method_name == "__call__" and context.module.scope:
                inputs.extend(args[:1] if context.module.path == (self.head,) else ())
            return call(*args, **kwargs)

        with nn.intercept_methods(keep):
            self.module.apply(variables, images)
        return inputs[0].reshape(len(images), -1)


class Embedded(NamedTuple):
    """The readable images of a split."""

    embeddings: np.ndarray  # [images, views, features], on disk
    labels: np.ndarray
    indices: np.ndarray


class LinearProbe(Inputs):
    """Batches with embeddings in place of images. Every host holds all, in a temporary file."""

    def __init__(self, plan: Plan, progress: Progress) -> None:
        super().__init__(plan, progress.warn)
        self._progress, self._name = progress, plan.head
        self._variables = plan.cast(jax.device_get(first_variables(plan)))

    def first_variables(self) -> Tree:
        embeddings = self._train.embeddings
        chunks = [embeddings[start : start + CHUNK] for start in range(0, len(embeddings), CHUNK)]
        count = embeddings.shape[0] * embeddings.shape[1]
        mean = sum(chunk.sum((0, 1), np.float64) for chunk in chunks) / count
        spread = np.sqrt(sum(np.square(chunk - mean).sum() for chunk in chunks) / count)
        return self.head_of(self._variables, mean, spread / NORM or 1.0)

    def head_of(self, variables: Tree, mean: np.ndarray | None = None, scale: float = 1.0) -> Tree:
        """The variables of a head that gives the network's logits under this standardisation."""
        layer = variables["params"][self._name]
        kernel = np.float64(layer["kernel"]).reshape(-1, len(layer["bias"]))
        mean = np.zeros(len(kernel)) if mean is None else mean
        params = {"kernel": kernel * scale, "bias": layer["bias"] + mean @ kernel}
        head = {"params": {self._name: params}, STANDARDISATION: {"mean": mean, "scale": scale}}
        return jax.tree.map(lambda x: np.asarray(x, np.float32), head)

    def network_with(self, head: Tree) -> Tree:
        """The inverse of `head_of`."""
        layer, standardisation = head["params"][self._name], head[STANDARDISATION]
        kernel = np.float64(layer["kernel"]) / standardisation["scale"]
        shape = self._variables["params"][self._name]["kernel"].shape
        params = {
            "kernel": np.float32(kernel).reshape(shape),
            "bias": np.float32(layer["bias"] - standardisation["mean"] @ kernel),
        }
        return merge(self._variables, {"params": {self._name: params}})

    def train(self, first_step: int) -> Generator[Batch, None, None]:
        embeddings, labels, indices = self._train
        _ = self._held_out  # now, since no signal is heard while it is embedded later
        size = self._plan.recipe.batch_size
        examples = self._shuffled(first_step * size)
        while True:
            rows, views = self._mine(np.array(list(itertools.islice(examples, size)))).T
            yield Batch(embeddings[rows, views], labels[rows], rows >= 0, indices[rows])

    def held_out(self) -> Generator[Batch, None, None]:
        embeddings, labels, indices = self._held_out
        size = SCORED_BATCHES * self._plan.recipe.batch_size // self._plan.recipe.accumulate
        for start in range(0, len(labels), size):
            places = self._mine(np.arange(start, start + size))
            rows = np.minimum(places, len(labels) - 1)
            yield Batch(embeddings[rows, 0], labels[rows], places == rows, indices[rows])

    def _shuffled(self, start: int) -> Iterator[tuple[int, int]]:
        """Each example's row and view, from the `start`th of the run on."""
        count, views, _ = self._train.embeddings.shape
        first, skipped = divmod(start, count)
        for epoch in itertools.count(first):
            random = np.random.RandomState([self._plan.recipe.seed, epoch])  # a fixed stream
            order = zip(random.permutation(count), random.randint(0, views, (count,)), strict=True)
            yield from itertools.islice(order, skipped if epoch == first else 0, None)

    def _mine(self, rows: np.ndarray) -> np.ndarray:
        return np.split(rows, jax.process_count())[jax.process_index()]

    @cached_property
    def _train(self) -> Embedded:
        return self._embed(
            self._plan.dataset.train, "training", self._plan.recipe.augmentation.flip
        )

    @cached_property
    def _held_out(self) -> Embedded:
        return self._embed(self._plan.dataset.held_out, "held-out", mirrored=False)

    @cached_property
    def _backbone(self) -> Compiled:
        backbone: Any = Backbone(adapt(self._plan.module), self._name)
        return Compiled(backbone, self._variables)

    def _embed(self, source: Source, split: str, mirrored: bool) -> Embedded:
        preprocessing, labels, indices = self._plan.preprocessing, [], []
        size = bulk.batch_size(preprocessing.size, 1) * jax.process_count()
        batches = eval_batches(source, preprocessing, size, **self._share)
        with closing(batches), tempfile.TemporaryFile() as file:
            for batch in map(self._noted, batches):
                images = preprocessing.normalise(batch.images)
                views = [images, images[:, :, ::-1].copy()] if mirrored else [images]
                mine = np.stack([self._backbone.dispatch(view) for view in views], 1)
                rows = process_allgather((mine, *batch[1:4]), tiled=True)
                embeddings, new_labels, readable, new_indices = rows
                file.write(bulk.finite(embeddings[readable]).tobytes())
                labels += new_labels[readable].tolist()
                indices += new_indices[readable].tolist()
                self._progress.count(f"Embedding {split} images", new_indices[-1] + 1, len(source))
            if not labels:
                raise UserError(f"None of the {split} images can be read.")
            file.flush()
            stored = np.memmap(file, np.float32, "r", shape=(len(labels), *embeddings.shape[1:]))
        return Embedded(np.asarray(stored), np.array(labels, np.int32), np.array(indices))
