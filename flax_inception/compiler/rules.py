"""How each primitive that the compiler knows becomes a layer of the graph."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from ..layers.batch_axis import BatchAxis
from ..layers.window import POINT, Window
from .graph import (
    FLOAT32,
    AllReduce,
    ByChannel,
    Concat,
    Conv,
    Layer,
    Node,
    Opaque,
    Pool,
    Split,
    Tensor,
    channel_vector,
    is_known,
)

CHANNELS_LAST = (0, 3, 1, 2)
Avals = Sequence[Any]  # the shapes and types of the operands, and then of the result


class Rules:
    """An operand is a value, or a tensor with its elements, perhaps in another shape or type."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.given: dict[Tensor, Any] = {}
        self._producers: dict[Tensor, Node] = {}
        self._convs, self._relus = count(), count()
        # By a value's id: it and the ids of the arrays behind it; and what it was converted from.
        self._sources: dict[int, tuple[Any, frozenset[int]]] = {}
        self._converted: dict[int, Any] = {}

    def derive(
        self, results: Sequence[Any], operands: Sequence[Any], converts: bool = False
    ) -> None:
        """Note where values come from: that is how int8 finds a gain's batch norm."""
        sources = frozenset().union(*map(self._sources_of, operands))
        self._sources |= {id(result): (result, sources) for result in results}
        if converts and getattr(operands[0], "dtype", bool) == FLOAT32:
            self._converted[id(results[0])] = operands[0]

    def _sources_of(self, value: Any) -> frozenset[int]:
        return self._sources.get(id(value), (value, frozenset([id(value)])))[1]

    def _add_node(self, node: Layer | Concat) -> Tensor:
        if isinstance(node, Conv):
            node = replace(node, number=next(self._convs))
        self.nodes.append(node)
        self._producers[node.out] = node
        return node.out

    def _image(self, value: Any, shape: tuple[int, ...]) -> Tensor:
        """`value` as a tensor of this shape, which is [N, 1, 1, C] for a matrix."""
        shape = _four_axes(shape)
        if not isinstance(value, Tensor):
            value = self._converted.get(id(value), value)  # a kernel converts as it reads
            found = (tensor for tensor, array in self.given.items() if array is value)
            self.given[tensor := next(found, Tensor(shape, np.dtype(value.dtype)))] = value
            return tensor
        if value.shape == shape:
            return value
        out = Tensor(shape, value.dtype)
        self.nodes.append(Opaque(lambda x: [x.reshape(shape)], (value,), (out,)))
        return out

    def _layer(self, avals: Avals, operand: int, value: Any, **fields: Any) -> Tensor | None:
        """An element-wise layer, if it is on images or on a matrix with a row for each."""
        aval = avals[-1]
        if aval.ndim not in (2, 4) or avals[operand].shape != aval.shape:
            return None
        return self._add_node(Layer(x=self._image(value, aval.shape), out=_result(avals), **fields))

    # A rule for each primitive. It gives the result, or None to leave the equation to XLA.

    def rule_conv_general_dilated(
        self, avals: Avals, x: Any, kernel: Any, **p: Any
    ) -> Tensor | None:
        images, layout = avals[0], p["dimension_numbers"]
        dilations = *p["lhs_dilation"], *p["rhs_dilation"]
        simple = {*dilations, p["feature_group_count"], p["batch_group_count"]} == {1}
        channels_last = layout.lhs_spec == layout.out_spec == CHANNELS_LAST
        if isinstance(kernel, Tensor) or not (simple and channels_last):
            return None
        outputs, inputs, rows, columns = layout.rhs_spec
        kernel = self._converted.get(id(kernel), kernel).transpose(rows, columns, inputs, outputs)
        if not (window := _window(kernel.shape[:2], p["window_strides"], p["padding"])):
            return None
        x, fields = (
            self._image(x, images.shape),
            {"dtype": images.dtype, "precision": p["precision"]},
        )
        return self._add_node(Conv(x=x, out=_result(avals), kernel=kernel, window=window, **fields))

    def rule_dot_general(self, avals: Avals, x: Any, kernel: Any, **p: Any) -> Tensor | None:
        rows = avals[0]
        dense = rows.ndim == 2 and p["dimension_numbers"] == (((1,), (0,)), ((), ()))
        if not dense or isinstance(kernel, Tensor) or kernel.ndim != 2:
            return None
        kernel = self._converted.get(id(kernel), kernel)
        flattened = len(x.shape) == 4 and x.shape[0] == rows.shape[0] and is_known(kernel)
        x = x if flattened else self._image(x, rows.shape)
        window = POINT._replace(size=x.shape[1:3])
        fields = {"window": window, "dtype": rows.dtype, "precision": p["precision"]}
        kernel = kernel.reshape(*x.shape[1:], -1)
        return self._add_node(Conv(x=x, out=_result(avals), kernel=kernel, **fields))

    def rule_reduce_window_max(
        self, avals: Avals, x: Any, kind: Any = "max", **p: Any
    ) -> Tensor | None:
        size, strides, padding = p["window_dimensions"], p["window_strides"], p["padding"]
        simple = {*p["base_dilation"], *p["window_dilation"], *size[::3], *strides[::3]} == {1}
        if len(size) != 4 or not simple or np.any(padding[::3]):
            return None
        if not (window := _window(size[1:3], strides[1:3], padding[1:3])):
            return None
        if any(max(sides) >= span for sides, span in zip(window.padding, window.size, strict=True)):
            return None  # some windows would hold nothing but padding
        x = self._image(x, avals[0].shape)
        return self._add_node(Pool(x=x, out=_result(avals), kind=kind, window=window))

    def rule_reduce_window_sum(self, avals: Avals, x: Any, **p: Any) -> Tensor | None:
        return self.rule_reduce_window_max(avals, x, "sum", **p)

    def rule_alexnet_response_norm(
        self, avals: Avals, x: Any, *others: Any, **_: Any
    ) -> Tensor | None:
        if len(avals) > 2:  # its derivative has the same name
            return None
        x = self._image(x, avals[0].shape)
        return self._add_node(Pool(x=x, out=_result(avals), kind="response_norm", window=POINT))

    def rule_training_batch_norm(
        self, avals: Avals, x: Any, *operands: Any, jaxpr: Any, **_: Any
    ) -> list[Tensor] | None:
        if len(avals) != 7 or avals[0].ndim not in (2, 4) or not is_known(operands[2]):
            return None  # its derivatives have the same name
        x, (*affine, epsilon) = self._image(x, avals[0].shape), operands
        moments, axis = (channel_vector(x), channel_vector(x)), _batch_axis(jaxpr)
        self.nodes.append(ByChannel("moments", (x,), (), moments))
        if axis:
            local, moments = moments, (channel_vector(x), channel_vector(x))
            self.nodes.append(AllReduce(axis.pool, local, moments))
        vectors = *moments, *(self._image(each, moments[0].shape) for each in affine)
        y = _result(avals[:5])
        self.nodes.append(ByChannel("normalise", (x,), vectors, (y,), float(epsilon), axis=axis))
        return [y, *moments]

    def rule_reduce_sum(self, avals: Avals, x: Any, axes: Any, **_: Any) -> Tensor | None:
        if len(shape := avals[0].shape) != 4 or sorted(axes) != [1, 2]:
            return None
        window = POINT._replace(size=shape[1:3])
        x = self._image(x, shape)
        return self._add_node(Pool(x=x, out=_result(avals), kind="sum", window=window))

    def rule_concatenate(self, avals: Avals, *parts: Any, dimension: int) -> Tensor | None:
        if dimension != 3 or avals[-1].ndim != 4:
            return None
        shapes = (aval.shape for aval in avals)
        return self._add_node(Concat(tuple(map(self._image, parts, shapes)), _result(avals)))

    def rule_split(self, avals: Avals, x: Any, axis: int, **_: Any) -> list[Tensor] | None:
        if axis != 3 or avals[0].ndim != 4:
            return None
        x = self._image(x, avals[0].shape)
        parts = [Tensor(aval.shape, x.dtype) for aval in avals[1:]]
        self.nodes.append(Split(x, tuple(parts)))
        return parts

    def rule_add(self, avals: Avals, a: Any, b: Any, **_: Any) -> Tensor | None:
        place, x, other = (0, a, b) if isinstance(a, Tensor) else (1, b, a)
        if (bias := _per_channel(other)) is not None:
            return self._layer(avals, place, x, bias=bias)
        shape = avals[-1].shape
        if len(shape) == 4 and avals[1 - place].shape == shape:
            return self._layer(avals, place, x, residual=self._image(other, shape))
        return None

    def rule_sub(self, avals: Avals, x: Any, other: Any, **_: Any) -> Tensor | None:
        bias = _per_channel(other)
        return None if bias is None else self._layer(avals, 0, x, bias=-bias)

    def rule_mul(self, avals: Avals, a: Any, b: Any, **_: Any) -> Tensor | None:
        place, x, other = (0, a, b) if isinstance(a, Tensor) else (1, b, a)
        if (gain := _per_channel(other)) is not None:
            return self._layer(avals, place, x, gain=gain, sources=self._sources_of(other))
        pool = self._producers.get(x)
        if isinstance(other, Tensor) or not isinstance(pool, Pool):
            return None
        by_pixel = avals[place].shape == x.shape and np.shape(other) == (1, *x.shape[1:3], 1)
        if by_pixel and pool.kind == "sum" and pool.pixel_gain is None:
            gain = other.astype(FLOAT32)[0, :, :, 0]
            return self._add_node(replace(pool, out=_result(avals), pixel_gain=gain))
        return None

    def rule_div(self, avals: Avals, x: Any, other: Any, **_: Any) -> Tensor | None:
        if isinstance(other, Tensor):
            return None
        inverse = 1 / other.astype(FLOAT32)
        self.derive([inverse], [other])
        return self.rule_mul(avals, x, inverse)

    def rule_max(self, avals: Avals, a: Any, b: Any, **_: Any) -> Tensor | None:
        place, x, other = (0, a, b) if isinstance(a, Tensor) else (1, b, a)
        if not is_known(other) or np.any(other):
            return None
        return self._layer(avals, place, x, relu=True, relu_number=next(self._relus))

    def rule_convert_element_type(
        self, avals: Avals, x: Tensor, new_dtype: Any, **_: Any
    ) -> Tensor | None:
        return x if new_dtype in (FLOAT32, x.dtype) else self._layer(avals, 0, x)

    def rule_reshape(self, avals: Avals, x: Tensor, **p: Any) -> Tensor | None:
        return x if p["dimensions"] is None else None

    def rule_squeeze(self, avals: Avals, x: Tensor, **_: Any) -> Tensor:
        return x

    def rule_broadcast_in_dim(self, avals: Avals, x: Tensor, shape: Any, **p: Any) -> Tensor | None:
        in_order = sorted(p["broadcast_dimensions"]) == list(p["broadcast_dimensions"])
        return x if in_order and math.prod(shape) == math.prod(x.shape) else None


def _batch_axis(jaxpr: Any) -> BatchAxis | None:
    """The devices that a batch norm's all-reduce spans, if there are several."""
    for equation in jaxpr.eqns:
        if equation.primitive.name.startswith("psum"):
            groups = equation.params.get("axis_index_groups")
            axis = BatchAxis(equation.params["axes"], groups)
            return axis if axis.size() > 1 else None
    return None


def _four_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (shape[0], 1, 1, shape[1]) if len(shape) == 2 else shape


def _result(avals: Avals) -> Tensor:
    aval = avals[-1]
    return Tensor(_four_axes(aval.shape), aval.dtype)


def _window(size: Any, strides: Any, padding: Any) -> Window | None:
    if strides[0] != strides[1] or np.min(padding) < 0:
        return None
    rows, columns = (tuple(map(int, sides)) for sides in padding)
    return Window(tuple(size), int(strides[0]), (rows, columns))  # type: ignore[arg-type]


def _per_channel(value: Any) -> Any:
    """`value` as a float32 vector, if it has one entry, or one for each channel."""
    if isinstance(value, Tensor) or math.prod(np.shape(value)[:-1]) != 1:
        return None
    return value.astype(FLOAT32).reshape(-1)
