"""The command that writes a fit's report again."""

from pathlib import Path
from typing import Annotated

import typer

from calcarine.cli.display import user_errors
from calcarine.cli.options import Overwrite

commands = typer.Typer()


@commands.command()
def report(
    folder: Annotated[Path, typer.Argument(help="A fit's output folder.")],
    results: Annotated[
        list[Path] | None, typer.Argument(help="Folders that other commands wrote.")
    ] = None,
    keep: Annotated[bool, typer.Option(help="Keep the results that were added before.")] = True,
    study: Annotated[
        Path | None, typer.Option(help="The fit's study file, to read its held-out runs again.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A file, in place of the folder's own.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Add other commands' results to a fit's report."""
    with user_errors():
        from calcarine.jobs.report.update import update_report

        written = update_report(
            folder, results or [], keep=keep, study=study, out=out, overwrite=overwrite
        )
        typer.echo(f"Wrote {written}")
