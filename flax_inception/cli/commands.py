"""The commands. Each imports JAX only when it runs, so that `--help` is quick."""

from typing import Annotated

import typer

from . import compare, embed, evaluate, export, fid, predict, summary, train

app = typer.Typer(
    help="Train, run, port and measure the Inception networks.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"flax-inception {version('flax-inception')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


for command in (
    train.train,
    evaluate.evaluate,
    predict.predict,
    embed.embed,
    fid.fid,
    summary.summary,
    compare.compare,
    export.export,
):
    app.command()(command)
