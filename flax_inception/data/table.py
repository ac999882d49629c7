"""A CSV file of images and their labels, as spreadsheets and Kaggle save it."""

import csv
import io
import re
import unicodedata
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError
from .archives import HELD_OUT, TRAIN
from .arrays import are_indices, classes_of, indices_in
from .dataset import Dataset
from .listing import SUFFIXES
from .sources import Files
from .table_images import ImageColumn, find_image_column

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
SEPARATORS = "\t;|,"  # the comma is last, since the others' cells may hold one
LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "target")
SPLIT_HEADINGS = ("split", "set", "subset", "dataset")
MISSING = {"", "na", "nan", "null"}  # among numbers. Among names, they may be names too
FORMULA_ERROR = r"#N/A|#[A-Z/0]+[!?]"  # what a spreadsheet saves for a failed look-up


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_table(table: Path) -> Dataset:
    """One column names the images and one their labels. A third may give their split."""
    rows = _rows(table)
    images = find_image_column(table, [row.cells for row in rows])
    _check_quotes(table, rows, images)
    header, rows = _below_header(rows, images)
    for row in rows if header else ():
        if any(row.cells[max(place for place, name in enumerate(header) if name) + 1 :]):
            raise UserError(
                f"Line {row.line} of {table} has more cells than the header. "
                "Name every column, and quote any cell that holds the separator."
            )
    headings = [re.sub(r"[\W_]", "", name).lower() for name in header]
    split = next((i for i, name in enumerate(headings) if name in SPLIT_HEADINGS), None)
    column = _label_column(table, header, headings, rows, {images.place, split})
    labels = _labels(table, rows, column)

    splits: dict[str, dict[str, str]] = {}
    sound = set()
    for row, label in zip(rows, labels, strict=True):
        name, word = row.cells[images.place], "train" if split is None else row.cells[split].lower()
        if word not in TRAIN + HELD_OUT:
            raise UserError(f"Line {row.line} of {table} has the split {word!r}. Use train or val.")
        if path := images.find(name):
            sound.add(label)
        files = splits.setdefault("train" if word in TRAIN else word, {})
        # A missing file is named later, with the unreadable ones.
        if (earlier := files.setdefault(path or str(images.folder / name), label)) != label:
            raise UserError(
                f"Line {row.line} of {table} labels {name} as {label!r}, and an earlier line as "
                f"{earlier!r}. An image has one class: keep one of the lines."
            )
    for row, label in zip(rows, labels, strict=True):
        if label not in sound:
            raise UserError(
                f"Line {row.line} of {table} names {row.cells[images.place]!r}, which is no image "
                f"in {images.folder}, and its class {label!r} has no other. Correct or delete it."
            )

    parts = [splits[word] for word in ("train", *HELD_OUT) if word in splits][:2]
    classes = classes_of(*(part.values() for part in parts))
    train, *test = (
        Files(root, list(part), indices_in(classes, part.values()))
        for root, part in zip((images.folder, table), parts, strict=False)  # a digest cache each
    )
    return Dataset(classes, train, test[0] if test else None, numbered=are_indices(classes))


def _rows(table: Path) -> list[Row]:
    """Those that are not empty, at one width, under the separator that divides the most."""

    def parse(separator: str) -> list[Row]:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows, line = [], 1
        for cells in reader:
            rows.append(Row(line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
        return [row for row in rows if any(row.cells)]

    def regular(rows: list[Row]) -> int:
        return max(Counter(len(row.cells) for row in rows if row.cells[1:]).values(), default=0)

    try:
        text = table.read_text("utf-8-sig")
        rows = max(map(parse, SEPARATORS), key=regular)
    except UnicodeDecodeError as error:
        raise UserError(f'Cannot read {table}: {error}. Save it as "CSV UTF-8".') from error
    except csv.Error as error:
        raise UserError(f"Cannot read {table}: {error}. Close or delete a stray quote.") from error
    if not regular(rows):
        raise UserError(
            f"{table} needs a column of images and one of labels, with commas, semicolons or "
            "tabs between them, as in: cats/1.jpg,cat"
        )
    width = max(len(row.cells) for row in rows)
    return [Row(line, cells + [""] * (width - len(cells))) for line, cells in rows]


def _check_quotes(table: Path, rows: list[Row], images: ImageColumn) -> None:
    """A cell may have several lines, but those that name images are rows that it swallowed."""
    for row in rows:
        for line in (line for cell in row.cells for line in cell.split("\n")[1:]):
            cells = re.split(f"[{SEPARATORS}]", line)
            if cells[max(images.place, 1) :] and images.matches(cells[images.place].strip(' "')):
                raise UserError(
                    f"Line {row.line} of {table} opens a quote that runs on into the next rows. "
                    "Close or delete it."
                )


def _below_header(rows: list[Row], images: ImageColumn) -> tuple[list[str], list[Row]]:
    """The header, if there is one, and the examples. Titles and comments have only one cell."""

    def names_image(row: Row) -> bool:
        name = row.cells[images.place]
        return name.lower().endswith(SUFFIXES) or bool(images.find(name))

    rows = [
        row
        for row in rows
        if names_image(row) or (sum(map(bool, row.cells)) > 1 and row.cells[0][:1] != "#")
    ]
    first = next(place for place, row in enumerate(rows) if names_image(row))
    below = {cell for row in rows[first:] if names_image(row) for cell in enumerate(row.cells)}
    while first and any(cell[1] and cell in below for cell in enumerate(rows[first - 1].cells)):
        first -= 1  # it has another row's label, so it is an example whose file is missing
    header = rows[first - 1].cells if first else []
    return header, [row for row in rows[first:] if row.cells != header]


def _label_column(
    table: Path, header: list[str], headings: list[str], rows: list[Row], taken: set[int | None]
) -> int:
    used = (i for i in range(len(rows[0].cells)) if any(row.cells[i] for row in rows))
    # pandas writes its row numbers under an empty heading.
    others = [i for i in used if i not in taken and (not header or header[i])]
    named = [i for i in others if header and headings[i] in LABEL_HEADINGS]
    exact = [i for i in named if headings[i] == "label"]
    if len(found := exact or named or others) == 1:
        return found[0]
    if not found:
        raise UserError(f"{table} has no column of labels. Add one, headed label.")
    names = ", ".join(repr(header[i]) if header else f"column {i + 1}" for i in found[:8])
    raise UserError(
        f"The labels in {table} could be in any of {len(found)} columns: {names}. "
        "Put each image's class in one column, and head it label."
    )


def _labels(table: Path, rows: list[Row], column: int) -> list[str]:
    # pandas writes whole numbers as 1.0 once their column has had a gap.
    labels = [re.sub(r"^(\d+)\.0$", r"\1", row.cells[column]) for row in rows]
    labels = [unicodedata.normalize("NFC", " ".join(label.split())) for label in labels]
    spellings: dict[str, str] = {}
    numbers = {label.lower() for label in labels if not label.isdecimal()} <= MISSING
    for row, label in zip(rows, labels, strict=True):
        missing = numbers and not label.isdecimal()
        if not label or missing or re.fullmatch(FORMULA_ERROR, label):
            raise UserError(f"Line {row.line} of {table} has no label. Add one, or delete it.")
        plain = unicodedata.normalize("NFKC", label).casefold().strip(".\0")
        if (other := spellings.setdefault(plain, label)) != label and label[1:]:
            raise UserError(
                f"Line {row.line} of {table} has the label {label!r}, and an earlier line "
                f"{other!r}. Spell them alike, or give two classes clearly different names."
            )
    return labels
