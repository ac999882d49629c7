"""Array functions without parameters, on [N, H, W, C] arrays."""

from .batch_axis import across_devices
from .forms import compiling_for, plain

__all__ = ["across_devices", "compiling_for", "plain"]
