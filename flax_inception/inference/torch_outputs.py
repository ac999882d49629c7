"""The output of every layer of a PyTorch module, under the names of ours."""

import os
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from ..errors import UserError
from ..weights.recognise import find_network, usual_name

RELUS = (torch.nn.functional.relu, torch.relu, torch.relu_, torch.Tensor.relu, torch.Tensor.relu_)


class _Recorder(torch.overrides.TorchFunctionMode):
    """Keeps each module's output, and follows it into the functions that no module stands for."""

    def __init__(self) -> None:
        super().__init__()
        self.outputs: dict[str, np.ndarray | None] = {}
        self.names: dict[torch.Tensor, str] = {}  # tensors hash by identity

    def keep(self, name: str, output: Any) -> None:
        if isinstance(output, torch.Tensor):
            self.names[output] = name
            array = output.numpy().copy()  # an in-place layer may follow
            self.outputs[name] = np.moveaxis(array, 1, -1) if array.ndim == 4 else array

    def before(self, name: str, module: torch.nn.Module, inputs: Any) -> None:
        self.outputs[name] = None

    def after(self, name: str, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        self.keep(name, output)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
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


def layer_outputs(
    module: torch.nn.Module, architecture: str | None, images: np.ndarray
) -> tuple[dict[str, np.ndarray | None], str | None]:
    """Outputs by the twin's layer names, with `logits`; and PyTorch's error, if it stopped early.

    Images and outputs are channels-last. A layer that started and gave no tensor has None.
    """
    prefix = ""
    with suppress(UserError):  # a network of the user's own has no prefix to find
        _, prefix = find_network({key: value.shape for key, value in module.state_dict().items()})
    recorder, failure = _Recorder(), None
    with ExitStack() as stack:
        for name, layer in module.named_modules():
            name = usual_name(architecture, prefix, name)
            if not isinstance(layer, torch.nn.ReLU):
                stack.enter_context(layer.register_forward_pre_hook(partial(recorder.before, name)))
                stack.enter_context(layer.register_forward_hook(partial(recorder.after, name)))
        batch = torch.tensor(images).permute(0, 3, 1, 2).contiguous()
        # oneDNN is the one part of PyTorch that may be set to round float32 on a CPU.
        with torch.no_grad(), torch.backends.mkldnn.flags(False, None, None, None), recorder:
            try:
                logits = module(batch)
                recorder.keep("logits", logits[0] if isinstance(logits, tuple) else logits)
            except RuntimeError as error:
                failure = str(error).partition("\n")[0]
    return {"logits": None} | recorder.outputs, failure
