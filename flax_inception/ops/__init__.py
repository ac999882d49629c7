"""Array functions without parameters, on [N, H, W, C] arrays."""

from .batch_axis import across_devices
from .forms import plain

__all__ = ["across_devices", "plain"]
