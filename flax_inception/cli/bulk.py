"""What the commands that open a model share: their options, and their progress."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from ..errors import UserError

if TYPE_CHECKING:
    from ..inference.classifier import Classifier
    from ..inference.model import Model

ModelName = Annotated[
    str, Argument(metavar="MODEL", help="A pretrained tag, a run folder or a weights file.")
]
ImagePaths = Annotated[
    list[str], Argument(metavar="IMAGE_OR_FOLDER...", help="Folders are searched to any depth.")
]
Precision = Annotated[
    Literal["float32", "bfloat16", "int8"], Option(help="The type that the network computes in.")
]
Calibration = Annotated[
    list[str] | None,
    Option(
        metavar="IMAGE_OR_FOLDER",
        help="Typical images for int8; may be repeated. [default: batch norm's statistics]",
    ),
]
Crops = Annotated[int, Option(metavar="1|10|144", help="Average over this many crops an image.")]
Others = Annotated[
    list[str] | None,
    Option("--ensemble", metavar="MODEL", help="Average with this model too; may be repeated."),
]

# What the weights expect, where their file does not say or to override it.
ImageSize = Annotated[
    int | None,
    Option(min=1, metavar="N", help="The side of the images that the weights expect."),
]
Mean = Annotated[
    str | None,
    Option(metavar="R,G,B", help="The weights' normalisation, for pixels in [0, 1]."),
]
Std = Annotated[
    str | None, Option(metavar="R,G,B", help="What pixels are divided by, after --mean.")
]
Labels = Annotated[
    str | None,
    Option(
        metavar="FILE_OR_FOLDER",
        help="The classes in the head's order: a text or JSON file, or a folder of class folders.",
    ),
]
White = Annotated[
    float | None,
    Option(metavar="VALUE", help="What white is in images deeper than 8 bits, such as 4095."),
]

LOG_EVERY = 30  # seconds between lines of progress, where there is no terminal for a bar


def check_output(path: Path | None, *suffixes: str) -> None:
    """Also a guard: in `--csv *.jpg`, the shell makes the first photo the file to write."""
    if path and path.suffix.lower() not in suffixes:
        raise UserError(f"Cannot write {path}: end its name with {' or '.join(suffixes)}.")


def open_model(
    name: str,
    image_size: int | None = None,
    mean: str | None = None,
    std: str | None = None,
    labels: str | None = None,
    white: float | None = None,
) -> "Model":
    from ..inference.load import load

    flags = {
        "size": image_size,
        "mean": _numbers("--mean", mean),
        "std": _numbers("--std", std),
        "white": white,
    }
    stated = {field: value for field, value in flags.items() if value is not None}
    return load(name, labels=labels, preprocessing=stated)


def load_together(
    name: str,
    others: list[str] | None,
    image_size: int | None = None,
    mean: str | None = None,
    std: str | None = None,
    labels: str | None = None,
    white: float | None = None,
) -> "Classifier":
    """One model or an ensemble. The flags apply to every member."""
    from ..inference.ensemble import Ensemble

    models = [open_model(n, image_size, mean, std, labels, white) for n in [name, *(others or [])]]
    return Ensemble(models) if others else models[0]


def _numbers(flag: str, text: str | None) -> list[float] | None:
    if text is None:
        return None
    try:
        values = [float(part) for part in text.strip("[]() ").replace(",", " ").split()]
    except ValueError:
        raise UserError(f"{flag} takes numbers such as 0.5,0.5,0.5, not {text!r}.") from None
    if any(value > 10 for value in values):
        scaled = ",".join(f"{value / 255:.4g}" for value in values)
        raise UserError(
            f"{flag} applies to pixels in [0, 1]. If {text} is for 0 to 255, give {flag} {scaled}."
        )
    return values


@contextmanager
def watching(title: str) -> Iterator[Callable[[int, int, Sequence[str]], None]]:
    """Show progress and name unreadable images. If there were any, exit with 1 after the block."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from ..reports.text import printable

    console = Console(stderr=True, soft_wrap=True)
    progress = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        disable=not sys.stderr.isatty(),
        redirect_stdout=sys.stdout.isatty(),  # or the results would miss their pipe
    )
    task = progress.add_task(title, total=None)
    named = set[str]()  # a file may be both an input and a calibration image
    left_out, logged = 0, time.monotonic()

    def watch(done: int, total: int, unreadable: Sequence[str]) -> None:
        nonlocal left_out, logged
        for message in unreadable:
            if message not in named:
                named.add(message)
                print(f"Cannot read {printable(message)}", file=sys.stderr)
        if not done:
            return
        left_out += len(unreadable)
        if left_out == total:  # an error, so that no empty file replaces earlier results
            raise UserError("None of the images could be read.")
        progress.update(task, completed=done, total=total)
        if progress.disable and time.monotonic() > logged + LOG_EVERY:
            logged = time.monotonic()
            print(f"{title}: {done:,} of {total:,} images", file=sys.stderr)

    with progress:
        yield watch
    if named:
        print(f"Unreadable images left out: {len(named):,}.", file=sys.stderr)
        raise Exit(1)
