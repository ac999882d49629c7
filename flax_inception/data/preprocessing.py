"""How a picture becomes a network's input. It is stored with each set of weights."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Preprocessing:
    """Resize the short side to `size / crop_fraction`, crop the centre, and normalise.

    `mean` and `std` apply to values in [0, 1], one for each channel; one channel means grey.
    """

    size: int
    crop_fraction: float = 0.875
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)
    bgr: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size, self.size, len(self.mean)
