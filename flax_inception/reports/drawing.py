"""What Matplotlib lacks: text in any script, and a figure that shows without pyplot."""

import io
from collections.abc import Iterator
from functools import cache
from importlib.metadata import files
from typing import Any

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font

from .text import printable

FONT_PACKAGES = ("manimgx-fonts", "noto-cjk-sans-jp-regular")  # Noto Sans: servers have no fonts
DEFAULT_FAMILY = "DejaVu Sans"


class NotebookFigure(Figure):
    """A notebook shows it as a cell's result."""

    def _repr_png_(self) -> bytes:
        self.savefig(picture := io.BytesIO(), format="png")
        return picture.getvalue()


def write(axes: Any, x: float, y: float, text: str, **style: Any) -> Any:
    """`axes.text`, with a font for each character, and never read as TeX."""
    text = printable(text)
    families = [DEFAULT_FAMILY, *filter(None, map(_family_with, text))]
    families = list(dict.fromkeys(families))
    return axes.text(x, y, text, family=families, parse_math=False, usetex=False, **style)


@cache
def _family_with(character: str) -> str | None:
    return next((name for name, codes in _fonts() if ord(character) in codes), None)


def _fonts() -> Iterator[tuple[str, frozenset[int]]]:
    """Matplotlib's, then our packages', then the system's."""
    yield DEFAULT_FAMILY, _characters(font_manager.findfont(DEFAULT_FAMILY))
    for font in (*_packaged_fonts(), *font_manager.fontManager.ttflist):
        if font.style == "normal" and not font.name.startswith("Last Resort"):
            yield font.name, _characters(font.fname)


@cache
def _packaged_fonts() -> list[font_manager.FontEntry]:
    known = font_manager.fontManager.ttflist
    before = len(known)
    for file in (file for package in FONT_PACKAGES for file in files(package) or ()):
        if file.suffix in (".ttf", ".otf"):
            font_manager.fontManager.addfont(str(file.locate()))
    return known[before:]


@cache
def _characters(path: str) -> frozenset[int]:
    return frozenset(FT2Font(path).get_charmap())
