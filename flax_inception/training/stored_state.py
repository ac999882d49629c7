"""A `TrainState` as a checkpoint holds it: nested dicts of arrays, under their real paths."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from ..errors import UserError
from .state import TrainState, Tree, select

Flat = dict[tuple[str, ...], Any]


def to_stored(state: TrainState) -> Tree:
    """`state` is on the host. Orbax refuses empty arrays, which have nothing to store anyway."""
    leaves = jax.tree.leaves_with_path(state)
    return unflatten_dict({_names(path): _plain(x) for path, x in leaves if x.size})


def from_stored(stored: Tree, like: TrainState) -> TrainState:
    """The inverse of `to_stored`, for a state with the structure of `like`."""
    arrays = flatten_dict(stored) if "params" in stored else _from_format_1(stored, like)

    def restore(path: Any, wanted: Any) -> Any:
        if not wanted.size:
            return np.zeros(wanted.shape, wanted.dtype)
        found, expected = arrays.pop(_names(path), None), _stored_like(wanted)
        if found is None or (found.shape, found.dtype) != (expected.shape, expected.dtype):
            raise _mismatch(f"no {'.'.join(_names(path))} of {wanted.dtype}{list(wanted.shape)}")
        return jax.random.wrap_key_data(found, dtype=wanted.dtype) if _is_key(wanted) else found

    state = jax.tree.map_with_path(restore, like)
    if arrays:
        raise _mismatch(f"{'.'.join(min(arrays))}, which this run does not have")
    return state


def _from_format_1(stored: Mapping[str, np.ndarray], like: TrainState) -> Flat:
    """Format 1 kept each tree as two flat buffers, `kernels` and `vectors`, in order of path."""

    def cut(name: str, shapes: Flat) -> Flat:
        arrays, used = {}, {"kernels": 0, "vectors": 0}
        for path, x in sorted(shapes.items()):
            kind = "kernels" if x.ndim > 1 else "vectors"
            start, used[kind] = used[kind], used[kind] + x.size
            arrays[path] = stored[f"{name}.{kind}"][start : used[kind]].reshape(x.shape)
        return {path: x.astype(shapes[path].dtype) for path, x in arrays.items()}

    def under(prefix: tuple[str, ...], arrays: Flat) -> Flat:
        return {(*prefix, *path): x for path, x in arrays.items()}

    variables = flatten_dict(like.variables)
    learned = under(("params",), flatten_dict(select(like.params, like.trainable)))
    moving = {p: x for p, x in variables.items() if p[0] == "batch_stats" and like.train_batch_norm}
    fixed = {p: x for p, x in variables.items() if p not in learned and p not in moving}
    arrays: Flat = {(name,): stored[name] for name in ("step", "seed")}
    for role, shapes in {"learned": learned, "statistics": moving, "fixed": fixed}.items():
        for path, x in cut(f"weights.{role}", shapes).items():
            arrays[path if path[0] == "params" else ("model_state", *path)] = x
    arrays |= under(("ema",), cut("average", flatten_dict(like.ema or {})))
    for keys, node in jax.tree.leaves_with_path(like.opt_state, lambda x: isinstance(x, dict)):
        name, prefix = ".".join(("optimiser", *_names(keys))), ("opt_state", *_names(keys))
        is_tree = isinstance(node, dict)
        arrays |= under(prefix, cut(name, flatten_dict(node)) if is_tree else {(): stored[name]})
    return arrays


def _mismatch(what: str) -> UserError:
    return UserError(
        f"The run's checkpoint holds {what}. Resume it with the module that it started with, and "
        "an optimiser whose state has the same structure, or choose another --out."
    )


def _names(path: Any) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _is_key(x: Any) -> bool:
    """Optimisers that add noise keep a random key."""
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _plain(x: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(x) if _is_key(x) else x)


def _stored_like(x: Any) -> Any:
    return jax.eval_shape(jax.random.key_data, x) if _is_key(x) else x
