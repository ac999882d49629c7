"""What every stored form of a model holds, as plain values."""

from dataclasses import dataclass
from typing import Any

from ..data.preprocessing import Preprocessing


@dataclass(frozen=True)
class StoredModel:
    """`models.create(architecture, **options)` gives the module that takes `variables`.

    `architecture` is None for a user's own module, which the user passes to `load`.
    """

    architecture: str | None
    options: dict[str, Any]
    variables: dict[str, Any]
    preprocessing: Preprocessing
    labels: tuple[str, ...]
    wordnet_ids: tuple[str, ...] | None = None
