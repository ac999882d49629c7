"""A network as an ONNX graph, converted by jax2onnx and checked in ONNX Runtime."""

import json
import os
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ..data.preprocessing import Preprocessing
from ..errors import UserError
from ..layers import AveragePool, MaxPool
from ..layers.window import Window
from ..weights.stored import preprocessing_to_json
from .model import Model

OPSET = 21
TOLERANCE = 1e-3  # of the largest logit: far above rounding, and far below a wrong layer


def to_onnx(model: Model, self_contained: bool = False) -> bytes:
    """The serialised graph, from any number of `images` to their `logits`."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports its use
    try:
        # The converter needs Flax's NNX, which lags behind the newest JAX.
        jax2onnx, *_ = map(import_module, ("jax2onnx", "onnxruntime", "flax.nnx"))
    except ImportError as error:
        raise UserError(
            f"ONNX export cannot load its converter: {error}. "
            "Install flax-inception with its extra [onnx], which picks versions that fit."
        ) from error

    with nn.intercept_methods(_pool_through_flax):
        graph = jax2onnx.to_onnx(
            lambda images: model.module.apply(model.variables, images),
            [("batch", *model.preprocessing.shape)],
            opset=OPSET,
            input_names=["images"],
            output_names=["logits"],
        )
    if self_contained:
        _take_pixels(graph.graph, model.preprocessing)
        _give_labels(graph.graph, model.labels)
    about = {"labels": model.labels, "preprocessing": preprocessing_to_json(model.preprocessing)}
    for key, value in about.items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    _check(serialised := graph.SerializeToString(), model, self_contained)
    return serialised


def _take_pixels(graph: Any, preprocessing: Preprocessing) -> None:
    """Put `preprocessing.normalise` before the network."""
    from onnx import TensorProto
    from onnx.helper import make_node

    for node in graph.node:
        node.input[:] = ["normalised" if name == "images" else name for name in node.input]
    graph.input[0].type.tensor_type.elem_type = TensorProto.UINT8
    order = np.arange(preprocessing.shape[2])[:: -1 if preprocessing.bgr else 1]
    mean, std = 255 * np.array([preprocessing.mean, preprocessing.std])
    _add_constants(
        graph, channel_order=order, pixel_mean=np.float32(mean), pixel_std=np.float32(std)
    )
    steps = [
        make_node("Cast", ["images"], ["pixels"], to=TensorProto.FLOAT),
        make_node("Gather", ["pixels", "channel_order"], ["ordered"], axis=3),
        make_node("Sub", ["ordered", "pixel_mean"], ["centred"]),
        make_node("Div", ["centred", "pixel_std"], ["normalised"]),
    ]
    for place, step in enumerate(steps):
        graph.node.insert(place, step)


def _give_labels(graph: Any, labels: Sequence[str]) -> None:
    """Add the outputs `probabilities` and `label`, as `predict` has them."""
    from onnx import TensorProto
    from onnx.helper import make_node, make_tensor_value_info

    names = np.array([label.encode(errors="backslashreplace") for label in labels], object)
    # A lone logit is that of "yes", beside a 0 for "no".
    missing = len(labels) - graph.output[0].type.tensor_type.shape.dim[1].dim_value
    _add_constants(graph, label_names=names, logit_padding=np.array([0, missing, 0, 0]))
    graph.node.extend(
        [
            make_node("Pad", ["logits", "logit_padding"], ["class_logits"]),
            make_node("Softmax", ["class_logits"], ["probabilities"], axis=1),
            make_node("ArgMax", ["class_logits"], ["likeliest"], axis=1, keepdims=0),
            make_node("Gather", ["label_names", "likeliest"], ["label"]),
        ]
    )
    graph.output.extend(
        [
            make_tensor_value_info("probabilities", TensorProto.FLOAT, ["batch", len(labels)]),
            make_tensor_value_info("label", TensorProto.STRING, ["batch"]),
        ]
    )


def _add_constants(graph: Any, **arrays: Any) -> None:
    from onnx.numpy_helper import from_array

    graph.initializer.extend(from_array(array, name) for name, array in arrays.items())


def is_our_onnx(path: Path) -> bool:
    """Whether the graph has our converter, input and output."""
    import onnx

    model = onnx.load_model_from_string(path.read_bytes())
    names = [value.name for value in (*model.graph.input, *model.graph.output)]
    return model.producer_name == "jax2onnx" and names[:2] == ["images", "logits"]


def _check(graph: bytes, model: Model, takes_pixels: bool) -> None:
    """The converter can write a graph that is wrong or does not run, and say nothing."""
    import onnxruntime

    shape = (2, *model.preprocessing.shape)
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    images = model.preprocessing.normalise(pixels) if takes_pixels else pixels / np.float32(128) - 1
    with jax.default_matmul_precision("highest"):
        expected = np.asarray(jax.jit(model.module.apply)(model.variables, images), np.float32)
    advice = "Export this network as stablehlo."
    try:
        runtime = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
        (logits,) = runtime.run(["logits"], {"images": pixels if takes_pixels else images})
    except Exception as error:  # ONNX Runtime's errors share no narrower base class
        raise UserError(f"ONNX Runtime cannot run the converted graph: {error} {advice}") from error
    if logits.shape != expected.shape or not np.allclose(
        logits, expected, rtol=0, atol=TOLERANCE * np.abs(expected).max()
    ):
        raise UserError(f"The converted graph does not give the network's logits. {advice}")


def _pool_through_flax(method: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
    """Run our pools as Flax's pooling functions, with the only paddings that the converter reads.

    Of `lax.reduce_window` it makes a four-dimensional pool, which ONNX Runtime refuses.
    """
    pool = context.module
    if not isinstance(pool, MaxPool | AveragePool) or context.method_name != "__call__":
        return method(*args, **kwargs)
    x = args[0]
    window = Window.over(x.shape, pool.size, pool.stride, pool.padding)
    geometry: dict[str, Any] = {"window_shape": window.size, "strides": (pool.stride,) * 2}
    if window == Window.over(x.shape, pool.size, pool.stride, "same"):
        if isinstance(pool, MaxPool):
            return nn.max_pool(x, **geometry, padding="SAME")
        return nn.avg_pool(x, **geometry, padding="SAME", count_include_pad=pool.count_padding)

    def padded(x: jax.Array, value: float) -> jax.Array:
        sides = ((0, 0), *window.padding, (0, 0))
        return jnp.pad(x, sides, constant_values=value) if np.any(sides) else x

    if isinstance(pool, MaxPool):
        return nn.max_pool(padded(x, -np.inf), **geometry)
    means = nn.avg_pool(padded(x, 0), **geometry)
    if pool.count_padding:
        return means
    return means / nn.avg_pool(padded(jnp.ones((1, *x.shape[1:3], 1), x.dtype), 0), **geometry)
