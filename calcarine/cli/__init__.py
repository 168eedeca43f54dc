"""The `calcarine` command. Each sub-command imports what it needs, so that --help is quick."""

import gc
import io
import sys
from typing import Annotated

import typer

import calcarine
from calcarine.cli import (
    align,
    decoding,
    examples,
    fitting,
    flatmap,
    flatten,
    models,
    report,
    semantics,
    units,
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"calcarine {calcarine.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Encoding and decoding models for fMRI and electrophysiology."""


for _module in (
    fitting,
    models,
    report,
    decoding,
    semantics,
    units,
    flatmap,
    flatten,
    align,
    examples,
):
    app.add_typer(_module.commands)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Windows writes to a pipe or a file in a code page that lacks most of Unicode.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="calcarine")
    finally:
        gc.freeze()  # or Python spends a tenth of a second collecting the libraries as it exits
