"""The Inception family for JAX: networks, training, inference and ports to and from PyTorch.

Names load on first use, so importing the package is instant and has no side effects.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
