"""Which column of a table names its images, and where those are."""

import os
import re
import unicodedata
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from ..errors import UserError
from .listing import SUFFIXES, is_visible

SAMPLE = 64  # rows, by which a column and a folder are judged
Listing = dict[str, list[str]]  # a folder's images, by their names with and without the suffix


class ImageColumn:
    """Cells at `place` hold paths from `folder`, perhaps without their suffix."""

    def __init__(self, place: int, folder: Path, listings: dict[Path, Listing]) -> None:
        self.place, self.folder, self._listings = place, folder, listings

    def matches(self, cell: str) -> list[str]:
        parent, name = os.path.split(cell.replace("\\", "/"))
        folder = self.folder / os.path.expanduser(parent)  # noqa: PTH111 (which never raises)
        if folder not in self._listings:
            self._listings[folder] = _listing(folder)
        return self._listings[folder].get(unicodedata.normalize("NFC", name), [])

    def find(self, cell: str) -> str | None:
        if (found := self.matches(cell))[1:]:
            raise UserError(f"{cell!r} could be {found[0]} or {found[1]}. Give it its suffix.")
        return found[0] if found else None


def find_image_column(table: Path, rows: list[list[str]]) -> ImageColumn:
    """Paths start at the table's folder, or else in one up to two levels below it."""
    sample, listings = rows[:: -(-len(rows) // SAMPLE)], dict[Path, Listing]()

    def merit(column: ImageColumn) -> tuple[int, bool, bool]:
        """Labels or row numbers may pass for ids, and `train.csv`'s ids for those in `test`."""
        found = {cells[column.place] for cells in sample if column.matches(cells[column.place])}
        named = _words(table.stem) & _words(str(column.folder.relative_to(table.parent)))
        return len(found), any(cell.lower().endswith(SUFFIXES) for cell in found), bool(named)

    folders = [table.parent]
    for _ in range(3):
        columns = [ImageColumn(i, f, listings) for f in folders for i in range(len(rows[0]))]
        merits = list(map(merit, columns))
        if (most := max(merits, default=(0,)))[0]:
            best, *ties = (c for c, each in zip(columns, merits, strict=True) if each == most)
            for other in ties:
                if any(_differ(best, other, cells) for cells in sample):
                    raise UserError(
                        f"The images of {table} could be column {best.place + 1}'s in "
                        f"{best.folder}, or column {other.place + 1}'s in {other.folder}. "
                        "Write each image's path from the file's folder, with its suffix."
                    )
            return best
        folders = [inner for folder in folders for inner in _subfolders(folder)]
    raise UserError(
        f"No column of {table} names images in or below {table.parent.absolute()}. Its last row "
        f"starts with {rows[-1][0]!r}. Write each image's path from the file's folder."
    )


def _differ(one: ImageColumn, other: ImageColumn, cells: list[str]) -> bool:
    return one.matches(cells[one.place]) != other.matches(cells[other.place])


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.lower()))


def _subfolders(folder: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(Path(e.path) for e in os.scandir(folder) if e.is_dir() and is_visible(e.name))
    return []


def _listing(folder: Path) -> Listing:
    listing: Listing = defaultdict(list)
    with suppress(OSError, ValueError):  # a cell of any column may be taken for a folder
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            name = unicodedata.normalize("NFC", entry.name)
            if name.lower().endswith(SUFFIXES):
                listing[name].append(entry.path)
                listing[name.rpartition(".")[0]].append(entry.path)
    return listing
