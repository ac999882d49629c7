"""A network as an ONNX graph, converted by jax2onnx and checked in ONNX Runtime."""

import os
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ..errors import UserError
from ..layers import AveragePool, MaxPool
from ..ops.window import Window
from .model import Model

OPSET = 21
TOLERANCE = 1e-3  # of the largest logit: far above rounding, and far below a wrong layer


def to_onnx(model: Model) -> bytes:
    """The serialised graph, from any number of preprocessed `images` to their `logits`."""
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
        ).SerializeToString()
    _check(graph, model)
    return graph


def is_our_onnx(path: Path) -> bool:
    """Whether the graph has our converter, input and output."""
    import onnx

    model = onnx.load_model_from_string(path.read_bytes())
    names = [value.name for value in (*model.graph.input, *model.graph.output)]
    return model.producer_name == "jax2onnx" and names == ["images", "logits"]


def _check(graph: bytes, model: Model) -> None:
    """The converter can write a graph that is wrong or does not run, and say nothing."""
    import onnxruntime

    shape = (2, *model.preprocessing.shape)
    images = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
    with jax.default_matmul_precision("highest"):
        expected = np.asarray(jax.jit(model.module.apply)(model.variables, images), np.float32)
    advice = "Export this network as stablehlo."
    try:
        runtime = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
        (logits,) = runtime.run(None, {"images": images})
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
