"""Parameters and multiply-adds of any Flax module, counted from its traced computation."""

from .counting import Cost, LayerCost, count

__all__ = ["Cost", "LayerCost", "count"]
