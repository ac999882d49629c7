"""Checksums of what we store: of arrays, and of the JSON that describes them."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict

from ..errors import UserError


def checksum(tree: Mapping[str, Any]) -> str:
    """The SHA-256 of a tree's paths, and of its arrays' types, shapes and values."""
    digest = hashlib.sha256()
    for path, leaf in sorted(flatten_dict(dict(tree), sep="/").items()):
        array = np.asarray(leaf, order="C")
        digest.update(json.dumps([path, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def with_checksum(fields: Mapping[str, Any]) -> dict[str, Any]:
    """JSON fields, and a `checksum` of them that does not depend on their layout in the file."""
    text = json.dumps(fields, sort_keys=True)
    return {**fields, "checksum": hashlib.sha256(text.encode()).hexdigest()}


@contextmanager
def checked_json(text: str | bytes, name: str, key: str, newest: int) -> Iterator[dict[str, Any]]:
    """The fields of `with_checksum`, whose `key` is a version up to `newest`.

    Version 1 had no checksum. In the block, a missing or misshapen field counts as damage too.
    """
    try:
        fields = json.loads(text)
        if (version := fields[key]) not in range(1, newest + 1):
            raise UserError(
                f"{name} has {key} {version!r}, and this release reads up to {key} {newest}. "
                "Upgrade flax-inception."
            )
        recorded = fields.pop("checksum", None)
        if (recorded or version > 1) and recorded != with_checksum(fields)["checksum"]:
            raise UserError(f"{name} is damaged or was edited: it does not match its checksum.")
        yield fields
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{name} is damaged, or is another program's: {error!r}.") from error
