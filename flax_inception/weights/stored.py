"""What a model holds wherever it is stored, as plain values."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from ..data.preprocessing import Preprocessing
from ..data.provenance import Provenance
from .timm_crop import TimmCrop
from .unstated import Unstated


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
    trained_on: Provenance = field(default_factory=Provenance)


def preprocessing_to_json(preprocessing: Preprocessing) -> dict[str, Any] | None:
    """Its fields, or None while it is unstated, so that no reader takes placeholders for facts."""
    return None if isinstance(preprocessing, Unstated) else asdict(preprocessing)


def preprocessing_from_json(fields: Mapping[str, Any]) -> Preprocessing:
    if "missing" in fields:
        return Unstated(**{**fields, "missing": tuple(fields["missing"])})
    return (TimmCrop if "crop_mode" in fields else Preprocessing)(**fields)
