"""The cost of a module, in total and layer by layer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from numbers import Integral
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jax.extend.core import Jaxpr
from jax.typing import DTypeLike

from ..errors import UserError
from ..layers.wiring import Chain
from .tracing import Path, Shape, trace, walk


@dataclass(frozen=True)
class LayerCost:
    """One row of a cost. `shape` is one example's output, or None unless that is one array."""

    name: str
    shape: Shape | None
    params: int
    macs: int

    @property
    def flops(self) -> int:
        return 2 * self.macs


@dataclass(frozen=True)
class Cost:
    """What `count` returns: the cost of one example. A notebook shows it as a table.

    Attributes:
        params: the number of parameters.
        macs: the multiply-adds.
        layers: a row for each innermost module, with `name`, `shape`, `params`, `macs` and `flops`.
            What a module computes outside its children gets a row under its own name.
        stages: a row for each direct child. Either table adds up to the totals.

    Example:
        costliest = max(fi.count(net, (224, 224, 3)).layers, key=lambda layer: layer.macs)
    """

    params: int
    macs: int
    layers: tuple[LayerCost, ...] = field(repr=False)
    stages: tuple[LayerCost, ...] = field(repr=False)

    @property
    def flops(self) -> int:
        """A multiplication and an addition for each multiply-add."""
        return 2 * self.macs

    def _repr_html_(self) -> str:
        """The stages as a table, which a notebook shows."""

        def row(name: str, shape: Shape | None, cost: Cost | LayerCost) -> str:
            numbers = (f"{value:,}" for value in (cost.params, cost.macs, cost.flops))
            cells = "".join(f"<td>{x}</td>" for x in ("x".join(map(str, shape or ())), *numbers))
            return f'<tr><th style="text-align: left">{escape(name)}</th>{cells}</tr>'

        header = "".join(
            f"<th>{x}</th>" for x in ("Stage", "Output", "Parameters", "MACs", "FLOPs")
        )
        body = "".join(row(stage.name, stage.shape, stage) for stage in self.stages)
        return (  # the classes keep MathJax from reading a name with dollar signs as TeX
            f'<table class="tex2jax_ignore mathjax_ignore"><thead><tr>{header}</tr></thead>'
            f"<tbody>{body}</tbody><tfoot>{row('total', None, self)}</tfoot></table>"
        )


def count(
    module: nn.Module, input_shape: Sequence[int], dtype: DTypeLike = jnp.float32, **options: Any
) -> Cost:
    """The parameters of a module, and its multiply-adds on one example.

    Multiply-adds are those of convolutions and matrix products, padding included. A condition
    counts its costliest branch.

    Args:
        module: any Flax Linen module.
        input_shape, dtype: one example's, without a batch axis.
        **options: go to the module's call.

    Example:
        fi.count(fi.create("googlenet"), (224, 224, 3)).macs  # 1,582,671,872
    """
    parameters, jaxpr = traced(module, input_shape, dtype, options)

    macs: Counter[Path] = Counter()
    shapes: dict[Path, Shape] = {}
    for path, products, shape in walk(jaxpr):
        macs[path] += products
        if shape is not None:
            shapes[path] = shape[1:]

    params: Counter[Path] = Counter()
    for path, leaves in flatten_dict(parameters).items():
        owner = path[:-1]
        while owner and owner not in macs:  # a scope inside a layer, or a layer that did not run
            owner = owner[:-1]
        params[owner] += sum(leaf.size for leaf in jax.tree.leaves(leaves))

    def rows(depth: int | None) -> tuple[LayerCost, ...]:
        groups: dict[Path, list[Path]] = {}
        for path in (*macs, *(path for path in params if path not in macs)):
            groups.setdefault(path[:depth], []).append(path)
        parents = {path[:end] for path in groups for end in range(len(path))}
        return tuple(
            LayerCost(
                name=".".join(group) or type(module).__name__,
                shape=shapes.get(group),
                params=sum(params[path] for path in paths),
                macs=sum(macs[path] for path in paths),
            )
            for group, paths in groups.items()
            if group not in parents or params[group] or macs[group]
        )

    return Cost(params.total(), macs.total(), layers=rows(None), stages=rows(1))


def traced(
    module: nn.Module, input_shape: Any, dtype: DTypeLike = jnp.float32, options: Any = None
) -> tuple[Any, Jaxpr]:
    """`trace` on one example, once the module and the shape are seen to be such."""
    if not isinstance(module, nn.Module):
        raise UserError(f"Expected a Flax Linen module, not a {type(module).__name__}.")
    if not isinstance(input_shape, Sequence) or not all(
        isinstance(size, Integral) and int(size) > 0 for size in input_shape
    ):
        raise UserError(
            f"input_shape must be one example's shape, such as (224, 224, 3), not {input_shape!r}."
        )
    if isinstance(module, Chain) and len(input_shape) != 3:
        raise UserError(
            f"input_shape must be (height, width, channels), without a batch, not {input_shape!r}."
        )
    return trace(module, jax.ShapeDtypeStruct((1, *input_shape), dtype), options or {})
