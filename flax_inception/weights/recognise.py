"""Telling from a state dict's keys and shapes which network it holds."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..data.preprocessing import Preprocessing
from ..errors import UserError
from ..models import ARCHITECTURES

StateDict = dict[str, np.ndarray]

# What each architecture's released weights expect.
RELEASED = {
    name: Preprocessing(**each.preprocessing)
    for name, each in ARCHITECTURES.items()
    if each.markers
}
FID_CLASSES = 1008  # of the 2015 network
AUXILIARY = ("aux1.", "aux2.", "AuxLogits.")
AUXILIARY_CLASSIFIERS = ("aux1.fc2", "aux2.fc2", "AuxLogits.fc")
# Names that mark averaged weights (EMA), the tools of training, and what changes an answer.
AVERAGE = re.compile(r"(?<![a-z])(ema|swa)(?![a-z])", re.IGNORECASE)
TRAINING = re.compile(
    r"loss|criteri|metric|objective|(?<![a-z])(b?ce|xent|nll|focal|acc|accuracy|f1)(?![a-z])"
    r"|^(class_weights?|pos_weight|n_averaged|epoch|(global_)?step|mean|std)$",
    re.IGNORECASE,
)
LAYER = re.compile(
    r"(^|\.)((weight|bias)(_\w+)?|running_mean|running_var|scale|shift|gain|offset|T|temp)$"
    r"|temperature|logit_scale"
)


def unwrapped(name: str) -> str:
    """A key or a layer's name without what DataParallel and torch.compile add to it."""
    return ".".join(part for part in name.split(".") if part not in ("module", "_orig_mod"))


def usual_name(architecture: str | None, prefix: str, layer: str) -> str:
    """What the reference calls a `layer` of a module that holds the network under `prefix`."""
    layer = f"{unwrapped(layer)}.".removeprefix(prefix)[:-1]
    return ARCHITECTURES[architecture].other_names.get(layer, layer) if architecture else layer


def networks_in(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
    """The architectures in a state dict with these shapes, by the prefix of their keys."""
    kernels = {unwrapped(key): shape[-1] for key, shape in shapes.items() if len(shape) == 4}
    found: dict[str, str] = {}
    markers = [
        (name, *marker)
        for name in reversed(RELEASED)
        for marker in ARCHITECTURES[name].markers.items()
    ]
    for architecture, marker, size in markers:
        for key in kernels:
            if f".{key}".endswith(f".{marker}") and kernels[key] == size:
                found[key.removesuffix(marker)] = architecture
        if found:  # the later markers are vaguer, and would match parts of these networks
            break
    return found


def find_network(shapes: Mapping[str, tuple[int, ...]]) -> tuple[str, str]:
    """The architecture in a state dict with these shapes, and the prefix of its keys."""
    found = networks_in(shapes)
    if not found:
        raise UserError(
            f"These weights (keys: {listed(list(shapes)) or 'none'}) are not those of a known "
            f"network. Known, with PyTorch's usual layer names: {', '.join(RELEASED)}."
        )
    prefixes = [prefix for prefix in found if AVERAGE.search(prefix)] or list(found)
    if len(prefixes) > 1:
        raise UserError(f"The state dict has several networks: {listed(prefixes)}. Pass just one.")
    return found[prefixes[0]], prefixes[0]


def recognise(state: StateDict) -> tuple[str, StateDict]:
    """The architecture, and its arrays under the keys of its PyTorch model."""
    shapes = {key: value.shape for key, value in state.items()}
    architecture, prefix = find_network(shapes)
    unaveraged = tuple(other for other in networks_in(shapes) if other and other != prefix)
    heads = _wrapped_heads(architecture, prefix, state)
    usual: StateDict = {}
    around = []
    for key, value in state.items():
        path = unwrapped(key)
        if not path.startswith(prefix):
            if LAYER.search(path) and not (TRAINING.search(path) or path.startswith(unaveraged)):
                around.append(key)
            continue
        loose = "." not in path and not LAYER.search(path)  # such as a score, in no layer
        if not prefix and (loose or TRAINING.search(path.partition(".")[0])):
            continue
        layer, dot, leaf = key.rpartition(".")
        name = usual_name(architecture, prefix, heads.get(layer, layer)) + dot + leaf
        if name in usual:
            raise UserError(f"The state dict holds {name} twice, once as {key}. Keep one of them.")
        # timm writes VGG's dense layers as convolutions.
        usual[name] = (
            value.reshape(len(value), -1) if "pre_logits" in key and value.ndim == 4 else value
        )
    if around:
        raise UserError(
            f"Beside the {architecture} under {prefix!r}, these weights have layers that may "
            f"change its answer: {listed(around)}. If they do not, delete their keys."
        )
    return architecture, _without_stale_heads(architecture, usual)


def _wrapped_heads(architecture: str, prefix: str, state: StateDict) -> dict[str, str]:
    """Classifiers that wrap one layer, as `Sequential(Dropout, Linear)` does, by that layer."""
    classifiers = (ARCHITECTURES[architecture].module.classifier, *AUXILIARY_CLASSIFIERS)
    inside: dict[str, set[str]] = {}
    for layer in {key.rpartition(".")[0] for key in state if unwrapped(key).startswith(prefix)}:
        parts = layer.split(".")
        for outer in (".".join(parts[:end]) for end in range(1, len(parts) + 1)):
            if usual_name(architecture, prefix, outer) in classifiers:
                inside.setdefault(outer, set()).add(layer)
    return {layers.pop(): outer for outer, layers in inside.items() if len(layers) == 1}


def _without_stale_heads(architecture: str, state: StateDict) -> StateDict:
    """Without auxiliary heads that fine-tuning left at other classes. Inference never runs them."""
    names = (ARCHITECTURES[architecture].module.classifier, *AUXILIARY_CLASSIFIERS)
    classes = {state[key].shape[:1] for name in names if (key := f"{name}.weight") in state}
    if len(classes) > 1:
        return {key: value for key, value in state.items() if not key.startswith(AUXILIARY)}
    return state


def infer_options(architecture: str, state: StateDict) -> dict[str, Any]:
    """The number of classes, the auxiliary heads, and a GoogLeNet's width and stem."""
    network = ARCHITECTURES[architecture].module
    head = f"{network.classifier}.weight"
    if head not in state or state[head].ndim != 2:
        instead = listed([key for key in state if key.startswith(f"{network.classifier}.")])
        raise UserError(
            f"These {architecture} weights have no classifier: {head} is missing"
            + (f", and {instead} stand in its place. " if instead else ". ")
            + "Give the network one linear layer of that name as its head."
        )
    classes, features = state[head].shape
    shown = {
        "aux_heads": any(key.startswith(AUXILIARY) for key in state),
        "width": features / 1024,
        "small_images": stem(state).shape[2:] == (3, 3),
    }
    return {"num_classes": classes} | {k: v for k, v in shown.items() if hasattr(network, k)}


def is_fid_network(architecture: str, state: StateDict) -> bool:
    """The 2015 weights have torchvision's keys, so only their head tells them from its own.

    They have no auxiliary head, and PyTorch never trained them, so it has counted no batch.
    """
    return (
        architecture == "inception_v3"
        and len(state["fc.weight"]) == FID_CLASSES
        and not any(key.startswith(AUXILIARY) for key in state)
        and not any(state[key].any() for key in state if key.endswith("num_batches_tracked"))
    )


def stem(state: StateDict) -> np.ndarray:
    """The first filters. Any will do for missing ones: the check of the keys names them."""
    stems = {each.stem for each in ARCHITECTURES.values()}
    found = (value for key, value in state.items() if key in stems and value.ndim == 4)
    return next(found, np.zeros((1, 3, 2, 2)))


def listed(names: list[str]) -> str:
    """The first few of `names`, quoted, since they come from a file."""
    shown, rest = names[:8], names[8:]
    return ", ".join(map(repr, shown)) + (f" and {len(rest)} more" if rest else "")
