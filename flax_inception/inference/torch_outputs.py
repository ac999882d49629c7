"""The output of every layer of a PyTorch module, under the names of ours."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import UserError
from ..weights.layout import torch_name
from ..weights.recognise import find_network, usual_name
from .comparison import LayerError, measure

RELUS = (torch.nn.functional.relu, torch.relu, torch.relu_, torch.Tensor.relu, torch.Tensor.relu_)
DROPOUTS = (torch.nn.functional.dropout, torch.nn.functional.dropout2d)


class TorchPass(NamedTuple):
    """What one call of a PyTorch module gave, by the names of the architecture's usual module."""

    architecture: str | None
    outputs: dict[str, np.ndarray | None]  # channels-last; None if a layer gave no tensor
    logits: list[torch.Tensor]  # the classifier's, then the auxiliary heads'
    tensors: dict[str, torch.Tensor]  # parameters and buffers
    images: torch.Tensor
    failure: str | None  # PyTorch's error, if it stopped early

    def errors(self, ours: Mapping[str, Any]) -> Iterator[LayerError]:
        """Those of our layers' outputs that PyTorch names too."""
        for name, output in ours.items():
            if (key := torch_name(self.architecture, name.split("."))) in self.outputs:
                expected = self.outputs.get(f"{key}_bn", self.outputs[key])  # BN-Inception is flat
                yield measure(name, np.asarray(output), expected, self.failure)


class _Recorder(torch.overrides.TorchFunctionMode):
    """Keeps each module's output, and follows it into the functions that no module stands for."""

    def __init__(self) -> None:
        super().__init__()
        self.outputs: dict[str, np.ndarray | None] = {}
        self.names: dict[torch.Tensor, str] = {}  # tensors hash by identity

    def keep(self, name: str, output: Any) -> None:
        if isinstance(output, torch.Tensor):
            self.names[output] = name
            array = output.detach().numpy().copy()  # an in-place layer may follow
            self.outputs[name] = np.moveaxis(array, 1, -1) if array.ndim == 4 else array

    def before(self, name: str, module: torch.nn.Module, inputs: Any) -> None:
        self.outputs[name] = None

    def after(self, name: str, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        self.keep(name, output)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in DROPOUTS:  # the frameworks cannot draw the same masks
            return args[0]
        output = function(*args, **(kwargs or {}))
        if function in RELUS and args and args[0] in self.names:
            self.keep(self.names[args[0]], output)  # our layers include their ReLU
        elif function is torch.cat and args:
            # BN-Inception has no module for a block: its layers' names only start alike.
            names = [self.names.get(part, "") for part in args[0]]
            start = os.path.commonprefix(names)  # noqa: RUF071 (they are not paths)
            if start.endswith("_") and "." not in start:
                self.keep(start[:-1], output)
        return output


def run_reference(
    module: torch.nn.Module, architecture: str | None, images: np.ndarray
) -> TorchPass:
    """Call `module` on channels-last images, without dropout. In training it tracks gradients."""
    prefix = ""
    with suppress(UserError):  # a network of the user's own has no prefix to find
        _, prefix = find_network({key: value.shape for key, value in module.state_dict().items()})
    recorder, logits, failure = _Recorder(), [], None
    with ExitStack() as stack:
        for name, layer in module.named_modules():
            name = usual_name(architecture, prefix, name)
            if not isinstance(layer, torch.nn.ReLU):
                stack.enter_context(layer.register_forward_pre_hook(partial(recorder.before, name)))
                stack.enter_context(layer.register_forward_hook(partial(recorder.after, name)))
        batch = torch.tensor(images).permute(0, 3, 1, 2).contiguous()
        stack.enter_context(torch.set_grad_enabled(module.training))
        # oneDNN is the one part of PyTorch that may be set to round float32 on a CPU.
        with torch.backends.mkldnn.flags(False, None, None, None), recorder:
            try:
                result = module(batch.requires_grad_(module.training).clone())
                heads = result if isinstance(result, tuple) else [result]
                logits = [each for each in heads if isinstance(each, torch.Tensor)]
                recorder.keep("logits", heads[0])
            except (RuntimeError, ValueError) as error:
                failure = str(error).partition("\n")[0]
    tensors = {}
    for key, tensor in module.state_dict(keep_vars=True).items():
        layer, _, leaf = key.rpartition(".")
        tensors[f"{usual_name(architecture, prefix, layer)}.{leaf}"] = tensor
    outputs = {"logits": None} | recorder.outputs
    return TorchPass(architecture, outputs, logits, tensors, batch, failure)
