"""Which images a model has learned from, so that no score counts them."""

import base64
from dataclasses import dataclass, field
from typing import Any

import numpy as np

DIGEST = np.dtype("<u8")


@dataclass(frozen=True, eq=False)
class Provenance:
    """The training data of a model and of its ancestors. It is empty for ported weights."""

    digests: np.ndarray = field(default_factory=lambda: np.zeros(0, DIGEST))  # one an image, sorted
    fingerprints: tuple[str, ...] = ()  # one for each data set
    format_1: tuple[str, ...] = ()  # that format's fingerprints: it recorded no images

    def __or__(self, other: "Provenance") -> "Provenance":
        return Provenance(
            np.union1d(self.digests, other.digests).astype(DIGEST),
            tuple(sorted({*self.fingerprints, *other.fingerprints})),
            tuple(sorted({*self.format_1, *other.format_1})),
        )

    def __bool__(self) -> bool:
        return bool(len(self.digests) or self.format_1)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Provenance) and self.to_json() == other.to_json()

    def to_json(self) -> dict[str, Any]:
        return {
            "digests": base64.b64encode(self.digests.astype(DIGEST).tobytes()).decode(),
            "fingerprints": list(self.fingerprints),
            "format_1": list(self.format_1),
        }

    @classmethod
    def from_json(cls, value: dict[str, Any] | str | None) -> "Provenance":
        """The inverse of `to_json`. Format 1 stored one fingerprint, or nothing."""
        if not isinstance(value, dict):
            return cls(format_1=(value,) if value else ())
        digests = np.frombuffer(base64.b64decode(value["digests"]), DIGEST)
        return cls(digests, tuple(value["fingerprints"]), tuple(value["format_1"]))
