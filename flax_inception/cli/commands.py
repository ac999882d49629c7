"""The commands. Each imports JAX only when it runs, so that `--help` is quick."""

import typer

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
