"""File and class names are other people's text. Wherever they are shown, they stay text."""

import csv
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..weights.atomic import replacing

# Control characters, overrides of the writing direction, and bytes that were not valid in a name.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# The first line of each kind of table, by which an earlier one is known.
PREDICTIONS = b'"path","rank","index","label","probability"'
FEATURES = rb'"path"(,"feature_\d+")+'


def printable(text: str) -> str:
    """`text`, with whatever a terminal would act on spelled as an escape."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


@contextmanager
def csv_rows(
    path: str | os.PathLike[str], header: bytes = PREDICTIONS
) -> Iterator[Callable[[Iterable[object]], None]]:
    """Give a function that adds a row. The file appears when the block ends without an error.

    It replaces only a table whose first line matches the pattern `header`.
    """

    def ours(earlier: Path) -> bool:
        with earlier.open("rb") as file:
            return bool(re.fullmatch(header, file.readline(2**24).rstrip()))

    with (
        replacing(path, ours) as draft,
        draft.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        # Quoted, so that a spreadsheet which splits at semicolons starts no cell inside a name.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        yield lambda row: writer.writerow(map(_cell, row))


def _cell(value: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if formula else value
