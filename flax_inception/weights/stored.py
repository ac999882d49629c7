"""What every stored form of a model holds, as plain values."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..data.preprocessing import Preprocessing
from ..errors import UserError

T = TypeVar("T")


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


def from_json(make: Callable[..., T], text: str | bytes, name: str, key: str, version: int) -> T:
    """`make(**fields)`, if the fields have this `version` under `key`. `name` is for messages."""
    try:
        fields = json.loads(text)
        if (found := fields.pop(key)) == version:
            preprocessing = Preprocessing(**_with_tuples(fields.pop("preprocessing")))
            return make(**_with_tuples(fields), preprocessing=preprocessing)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{name} is damaged, or is another program's: {error!r}.") from error
    raise UserError(
        f"{name} has {key} {found!r}, and this release reads {key} {version}. "
        "Upgrade flax-inception."
    )


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()}
