"""Features that lie on several devices and hosts, each image counted once."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from ..errors import UserError
from .summary import Summary, from_arrays, to_arrays


def own_rows(features: Any, mask: Any) -> np.ndarray:
    """A copy of the rows that this host counts, as float32 [N, width]."""
    if isinstance(features, jax.core.Tracer):
        raise UserError("update runs on the host. Return the features from your jit, and add them.")
    shape = np.shape(features)
    if mask is not None and np.shape(mask) != shape[:-1]:
        raise UserError(f"The mask must have shape {shape[:-1]}, not {np.shape(mask)}.")
    if _is_local(features):
        keep = np.ones(shape[:-1], bool) if mask is None else np.asarray(mask, bool)
        return np.asarray(features, np.float32)[keep]
    parts = [np.empty((0, shape[-1]), np.float32)]
    for shard in features.addressable_shards:
        if shard.data.shape[-1] != shape[-1]:
            raise UserError("Across hosts, shard the features only along their batch axes.")
        if shard.replica_id == 0:
            parts.append(
                own_rows(shard.data, None if mask is None else _part(mask, shard.index[:-1]))
            )
    return np.concatenate(parts)


def each_summary(own: Summary) -> Iterator[Summary]:
    """Every host's, in turn. They travel as bytes, since JAX would narrow float64."""
    if jax.process_count() == 1:
        yield own
        return
    np.savez(file := io.BytesIO(), **to_arrays(own))
    # Each length as two halves, since JAX would narrow int64 too.
    lengths = multihost_utils.process_allgather(np.array([file.tell()], np.uint64).view(np.uint32))
    lengths = np.ascontiguousarray(lengths).view(np.uint64).ravel().tolist()
    words = np.zeros(max(lengths) // 4 + 1, np.uint32)
    words.view(np.uint8)[: file.tell()] = file.getbuffer()
    for host, length in enumerate(lengths):
        received = multihost_utils.broadcast_one_to_all(words, host == jax.process_index())
        with np.load(io.BytesIO(np.asarray(received).view(np.uint8)[:length].data)) as arrays:
            yield from_arrays(arrays, Path(f"host {host}"))


def _is_local(array: Any) -> bool:
    return getattr(array, "is_fully_addressable", True)


def _part(mask: Any, index: tuple[slice, ...]) -> np.ndarray:
    if _is_local(mask) or mask.is_fully_replicated:
        return np.asarray(mask)[index]
    for shard in mask.addressable_shards:
        if shard.index == index:
            return np.asarray(shard.data)
    raise UserError("Across hosts, the mask must be a NumPy array, or sharded as the features are.")
