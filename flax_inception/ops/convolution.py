"""Convolutions of one input by several kernels, each perhaps after an average pool."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from .cpu import convolution as cpu
from .forms import with_cpu_form
from .pooling import Average
from .window import Window

Pools = tuple[Average | None, ...]


def share_out(merged: Array, widths: Sequence[int], pools: Pools) -> list[Array]:
    """Split the result of merged 1x1 kernels, and pool the parts.

    A 1x1 commutes with an average pool, which has far fewer channels to move after it.
    """
    parts = lax.split(merged, widths, axis=3) if len(widths) > 1 else [merged]
    return [pool(part) if pool else part for part, pool in zip(parts, pools, strict=True)]


def _merged(x: Array, kernels: Sequence[Array], *, window: Window, pools: Pools) -> list[Array]:
    merged = cpu.convolve(x, jnp.concatenate(kernels, axis=-1), window=window)
    return share_out(merged, [kernel.shape[-1] for kernel in kernels], pools)


@with_cpu_form(_merged)
def convolve(x: Array, kernels: Sequence[Array], *, window: Window, pools: Pools) -> list[Array]:
    """One result for each [H, W, C, K] kernel. Only 1x1 kernels may have a pool."""
    return [
        window.convolve(pool(x) if pool else x, kernel.astype(x.dtype))
        for kernel, pool in zip(kernels, pools, strict=True)
    ]
