"""The command line. Each command imports JAX only when it runs, so that `--help` is quick."""

import sys
from collections.abc import Sequence

import typer

from ..errors import UserError
from ..reports.text import printable
from . import compare, embed, evaluate, export, predict, summary, train

app = typer.Typer(
    help="Train, run, port and measure the Inception networks.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    train.train,
    evaluate.evaluate,
    predict.predict,
    embed.embed,
    summary.summary,
    compare.compare,
    export.export,
):
    app.command()(command)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake, or the system's refusal, ends it with one message."""
    try:
        app(arguments, prog_name="flax-inception")
    except (UserError, OSError) as error:
        sys.exit("\n".join(map(printable, f"Error: {error}".split("\n"))))
