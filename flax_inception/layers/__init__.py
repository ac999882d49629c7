"""The few Flax modules that every network is built from.

Each is called as `layer(x, train)` on [N, H, W, C] arrays, and computes in the type of `x`.
"""

from .conv import BatchNorm, Conv
from .heads import AUX_LOGITS, Auxiliary, Dense, Dropout
from .network import Network
from .pools import AdaptivePool, AveragePool, GlobalAveragePool, LocalResponseNorm, MaxPool
from .recording import activations
from .wiring import Block, Chain, Fork, Layer, run_chain

__all__ = [
    "AUX_LOGITS",
    "AdaptivePool",
    "Auxiliary",
    "AveragePool",
    "BatchNorm",
    "Block",
    "Chain",
    "Conv",
    "Dense",
    "Dropout",
    "Fork",
    "GlobalAveragePool",
    "Layer",
    "LocalResponseNorm",
    "MaxPool",
    "Network",
    "activations",
    "run_chain",
]
