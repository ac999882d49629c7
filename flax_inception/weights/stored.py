"""What every stored form of a model holds, as plain values."""

from dataclasses import dataclass, field
from typing import Any

from ..data.preprocessing import Preprocessing


@dataclass(frozen=True)
class StoredModel:
    """`models.create(architecture, **options)` gives the module that takes `variables`.

    `architecture` is None for a user's own module, which the user passes to `load`.
    `batches_tracked` keeps PyTorch's batch-norm counters by key, only to hand them back on export.
    """

    architecture: str | None
    options: dict[str, Any]
    variables: dict[str, Any]
    preprocessing: Preprocessing
    labels: tuple[str, ...]
    wordnet_ids: tuple[str, ...] | None = None
    batches_tracked: dict[str, int] = field(default_factory=dict)
    trained_on: str | None = None  # the fingerprint of the data that a run trained on
