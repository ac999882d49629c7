"""A strided window's gradient, as a window of stride 1 for each lattice of its input's pixels."""

from collections.abc import Iterator

import numpy as np

from ...layers.window import Window
from ..graph import Tensor
from .region import Lattice


def lattices(
    window: Window, gradient: Tensor, out: Tensor
) -> Iterator[tuple[Lattice, Window, np.ndarray]]:
    """Each lattice of `out`, the window over `gradient` that gives it, and which of the first
    window's taps each of that one's is. It has none where the stride skips the lattice."""
    stride, numbers = window.stride, np.arange(np.prod(window.size)).reshape(window.size)
    for corner in np.ndindex(min(stride, out.shape[1]), min(stride, out.shape[2])):
        lattice = Lattice(stride, *corner)
        steps, firsts = np.divmod(np.add(corner, [sides[0] for sides in window.padding]), stride)
        taps = numbers[firsts[0] :: stride, firsts[1] :: stride][::-1, ::-1]
        before = np.subtract(taps.shape, 1) - steps
        after = np.subtract(lattice.size(out), gradient.shape[1:3]) + steps
        rows, columns = zip(before.tolist(), after.tolist(), strict=True)
        yield lattice, Window(taps.shape, 1, (rows, columns)), taps
