"""Telling from a state dict's keys and shapes which network it holds."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..data.preprocessing import Preprocessing
from ..errors import UserError
from ..models import ARCHITECTURES
from . import imagenet

StateDict = dict[str, np.ndarray]

# A weight that only this architecture has, with its kernel size.
MARKERS = {
    ("inception3a.branch3.1.weight", 5): "googlenet",
    ("inception3a.branch3.1.conv.weight", 5): "googlenet_bn",
    ("inception3a.branch3.1.conv.weight", 3): "googlenet_torchvision",
    ("inception_3a_double_3x3_1.weight", 3): "inception_v2",
    ("Mixed_5b.branch5x5_2.conv.weight", 5): "inception_v3",
    ("features.3.conv.conv.weight", 3): "inception_v4",
    ("mixed_5b.branch1.1.conv.weight", 5): "inception_resnet_v2",
    ("features.28.weight", 3): "vgg16",
    ("features.0.weight", 11): "alexnet",
    ("conv2.weight", 5): "lenet",
    ("3.weight", 5): "lenet",
}
# Layers that another common layout names differently: LeNet as one Sequential, and timm's VGG.
OTHER_NAMES = {
    "lenet": {"0": "conv1", "3": "conv2", "7": "fc1", "9": "fc2", "11": "fc3"},
    "vgg16": {
        "pre_logits.fc1": "classifier.0",
        "pre_logits.fc2": "classifier.3",
        "head.fc": "classifier.6",
    },
}
# What each architecture's released weights expect. The two torchvision Inceptions see [-1, 1].
RELEASED = {
    "lenet": Preprocessing(32, 1.0),
    "alexnet": Preprocessing(224, mean=imagenet.MEAN, std=imagenet.STD),
    "vgg16": Preprocessing(224, mean=imagenet.MEAN, std=imagenet.STD),
    "googlenet": Preprocessing(224),
    "googlenet_bn": Preprocessing(224),
    "googlenet_torchvision": Preprocessing(224),
    "inception_v2": Preprocessing(
        224, mean=(104 / 255, 117 / 255, 128 / 255), std=(1 / 255,) * 3, bgr=True
    ),
    "inception_v3": Preprocessing(299, 0.875, "bicubic"),
    "inception_v4": Preprocessing(299, 0.875, "bicubic"),
    "inception_resnet_v2": Preprocessing(299, 0.8975, "bicubic"),
}


def unwrapped(name: str) -> str:
    """A key or a layer's name without what DataParallel and torch.compile add to it."""
    return ".".join(part for part in name.split(".") if part not in ("module", "_orig_mod"))


def usual_name(architecture: str | None, prefix: str, layer: str) -> str:
    """What the twin calls a `layer` of a module that holds the network under `prefix`."""
    layer = f"{unwrapped(layer)}.".removeprefix(prefix)[:-1]
    return OTHER_NAMES.get(architecture or "", {}).get(layer, layer)


def find_network(shapes: dict[str, tuple[int, ...]]) -> tuple[str, str]:
    """The architecture in a state dict with these shapes, and the prefix of its keys."""
    kernels = {unwrapped(key): shape[-1] for key, shape in shapes.items() if len(shape) == 4}
    for (marker, size), architecture in MARKERS.items():
        for key in kernels:
            if f".{key}".endswith(f".{marker}") and kernels[key] == size:
                return architecture, key.removesuffix(marker)
    raise UserError(
        f"These weights (keys: {listed(list(shapes)) or 'none'}) are not those of a known network. "
        f"Known, with PyTorch's usual layer names: {', '.join(RELEASED)}."
    )


def recognise(state: StateDict) -> tuple[str, StateDict]:
    """The architecture, and the same arrays under its twin's keys."""
    architecture, prefix = find_network({key: value.shape for key, value in state.items()})
    usual: StateDict = {}
    for key, value in state.items():
        layer, dot, leaf = key.rpartition(".")
        name = usual_name(architecture, prefix, layer) + dot + leaf
        if name in usual:
            raise UserError(f"The state dict holds {name} twice, once as {key}. Keep one of them.")
        # timm writes VGG's dense layers as convolutions.
        usual[name] = (
            value.reshape(len(value), -1) if "pre_logits" in key and value.ndim == 4 else value
        )
    return architecture, usual


def infer_options(architecture: str, state: StateDict) -> dict[str, Any]:
    """The number of classes, the auxiliary heads, and a GoogLeNet's width and stem."""
    head = f"{ARCHITECTURES[architecture].classifier}.weight"
    if head not in state or state[head].ndim != 2:
        raise UserError(
            f"These {architecture} weights have no classifier: {head} is missing. "
            "Give the network one linear layer of that name as its head."
        )
    network = ARCHITECTURES[architecture]
    classes, features = state[head].shape
    stem = state.get("conv1.conv.weight", state.get("conv1.weight"))
    shown = {
        "aux_heads": any(key.startswith(("aux1.", "aux2.", "AuxLogits.")) for key in state),
        "width": features / 1024,
        "small_images": stem is not None and stem.shape[2:] == (3, 3),
    }
    return {"num_classes": classes} | {k: v for k, v in shown.items() if hasattr(network, k)}


def usual_preprocessing(architecture: str, options: dict[str, Any]) -> Preprocessing:
    """What weights that came without their preprocessing most likely expect."""
    if options.get("small_images"):
        raise UserError(
            f"These {architecture} weights have the stem for small images, and do not say which "
            "size. In Python: from_torch(weights, preprocessing=Preprocessing(size, 1.0, ...))."
        )
    if options.get("transform_input"):
        return replace(RELEASED[architecture], mean=imagenet.MEAN, std=imagenet.STD)
    return RELEASED[architecture]


def for_channels(preprocessing: Preprocessing, state: StateDict) -> Preprocessing:
    """`preprocessing`, made grey if the first convolution reads one channel."""
    if min(value.shape[1] for value in state.values() if value.ndim == 4) > 1:
        return preprocessing
    mean, std = float(np.mean(preprocessing.mean)), float(np.mean(preprocessing.std))
    return replace(preprocessing, mean=(mean,), std=(std,), bgr=False)


def listed(names: list[str]) -> str:
    """The first few of `names`, quoted, since they come from a file."""
    shown, rest = names[:8], names[8:]
    return ", ".join(map(repr, shown)) + (f" and {len(rest)} more" if rest else "")
