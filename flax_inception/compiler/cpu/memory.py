"""Where each tensor lies. Those that never live at the same time share scratch memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..graph import Tensor
from .program import CONSTANTS, SCRATCH, place, round_up
from .region import Operation, Region

Phase = list[Operation]  # of which none needs another's result


class Stage(NamedTuple):
    """Phases that take so many `images` at a time through them all."""

    images: int
    phases: list[Phase]


def whole_of(region: Region, tensor: Tensor) -> tuple[Tensor, int]:
    """The concatenation that a tensor is a slice of, or itself; and its first channel there."""
    channel = 0
    while tensor in region.slices:
        tensor, start = region.slices[tensor]
        channel += start
    return tensor, channel


def image_bytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape[1:]) * tensor.dtype.itemsize


Time = tuple[int, int]  # a stage, and one of its phases


class Life(NamedTuple):
    tensor: Tensor
    size: int
    birth: Time
    death: Time

    def overlaps(self, other: "Life") -> bool:
        return self.birth <= other.death and other.birth <= self.death


class Memory:
    """The layout for some of the call's `images`, which go through the stages."""

    def __init__(
        self, region: Region, stages: Sequence[Stage], images: range, reserved: int
    ) -> None:
        """The scratch memory's first `reserved` bytes are not for tensors."""
        self._region, self.size = region, reserved
        outside = enumerate([*region.inputs, *region.outputs], CONSTANTS + 1 + len(region.weights))
        self._places = {t: place(buffer, images.start * image_bytes(t)) for buffer, t in outside}
        self._holding_all = set(self._places)

        lives = []
        for tensor, times in _uses(region, stages).items():
            if tensor in self._places:
                continue
            birth, death, count = times[0], times[-1], stages[times[0][0]].images
            if birth[0] != death[0]:  # each stage runs several times, so it lives through both
                birth, death, count = (birth[0], 0), (death[0] + 1, -1), len(images)
                self._holding_all.add(tensor)
            lives.append(Life(tensor, round_up(count * image_bytes(tensor), 64), birth, death))

        offsets: dict[Life, int] = {}  # largest first, each in the lowest gap that it fits
        for life in sorted(lives, key=lambda life: -life.size):
            offset = reserved
            for other in sorted(filter(life.overlaps, offsets), key=offsets.__getitem__):
                if offset + life.size > offsets[other]:
                    offset = max(offset, offsets[other] + other.size)
            offsets[life], self._places[life.tensor] = offset, place(SCRATCH, offset)
            self.size = max(self.size, offset + life.size)

    def locate(self, tensor: Tensor, image: int) -> tuple[int, int]:
        """The place of the stage's first image, and the bytes from pixel to pixel."""
        whole, channel = whole_of(self._region, tensor)
        skipped = image * image_bytes(whole) if whole in self._holding_all else 0
        size = whole.dtype.itemsize
        return self._places[whole] + skipped + channel * size, whole.shape[3] * size


def _uses(region: Region, stages: Sequence[Stage]) -> dict[Tensor, list[Time]]:
    uses: dict[Tensor, list[Time]] = {}
    for number, stage in enumerate(stages):
        for time, phase in enumerate(stage.phases):
            for op in phase:
                for tensor in op.tensors:
                    uses.setdefault(whole_of(region, tensor)[0], []).append((number, time))
    return uses
