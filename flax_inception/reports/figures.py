"""Saving a figure as .png, .svg or .pdf, and knowing it again from a user's own pictures."""

import os
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageColor

from ..errors import UserError
from ..weights.atomic import check_replaceable, replacing

ACCENT = "#f0a24b"  # every figure of ours has a bar of this colour
SOFTWARE = "flax-inception"
POINTS_AN_INCH = 72
SUFFIXES = (".png", ".svg", ".pdf")


class FigureKind(NamedTuple):
    """A kind of figure is known by its writer, its width and the accent colour."""

    inches: int
    dpi: int

    def check(self, path: str | os.PathLike[str]) -> None:
        """Refuse before any work. `--explain *.png` must not draw over the first photo."""
        if Path(path).suffix.lower() not in SUFFIXES:
            raise UserError(f"Cannot write {path}: end its name with {' or '.join(SUFFIXES)}.")
        check_replaceable(path, self.recognises)

    def save(self, figure: Any, path: str | os.PathLike[str]) -> None:
        with replacing(path, self.recognises) as draft:
            metadata = {"Software": SOFTWARE} if draft.suffix.lower() == ".png" else None
            figure.savefig(draft, dpi=self.dpi, metadata=metadata)

    def recognises(self, path: Path) -> bool:
        contents, points = path.read_bytes(), self.inches * POINTS_AN_INCH
        if contents.startswith(b"%PDF"):
            return _is_our_pdf(contents, points)
        if contents.startswith(b"<?xml"):
            return _is_our_svg(contents, points)
        return _is_our_png(path, self.inches * self.dpi)


def _is_our_png(path: Path, pixels: int) -> bool:
    with Image.open(path, formats=["PNG"]) as image:
        software = image.info.get("Software", "")
        if image.width != pixels or not software.startswith((SOFTWARE, "Matplotlib")):
            return False
        colours = image.convert("RGB").getcolors(image.width * image.height) or []
    return software == SOFTWARE or any(rgb == ImageColor.getrgb(ACCENT) for _, rgb in colours)


def _is_our_svg(contents: bytes, points: int) -> bool:
    marks = (b"Matplotlib", b' width="%dpt" height=' % points, f"fill: {ACCENT}".encode())
    return all(mark in contents for mark in marks)


def _is_our_pdf(contents: bytes, points: int) -> bool:
    if b"/Producer (Matplotlib" not in contents or b"/MediaBox [ 0 0 %d " % points not in contents:
        return False
    page = contents.partition(b"stream\n")[2]  # its drawing commands come first
    accent = " ".join(f"{value / 255:.10f}" for value in ImageColor.getrgb(ACCENT))
    return accent.encode() in b" ".join(zlib.decompressobj().decompress(page).split())
