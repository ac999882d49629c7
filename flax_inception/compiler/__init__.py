"""`accelerate`: from a jaxpr to a graph of layers, through passes, to XLA or generated kernels."""
