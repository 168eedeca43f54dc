"""The commands that give a newcomer something to try."""

from pathlib import Path
from typing import Annotated

import typer

from calcarine.cli.display import progress_bars, show_figures, user_errors
from calcarine.cli.options import Device, Overwrite

commands = typer.Typer()


@commands.command()
def fetch(
    name: Annotated[str, typer.Argument(help="haxby2001, prf_szinte2024 or v1_rust2005.")],
    out: Annotated[Path, typer.Option(help="The folder to put it in.")] = Path(),
) -> None:
    """Download a public data set that the examples use."""
    with user_errors():
        from calcarine.datasets import CREDITS, fetch_dataset

        typer.echo(f"Wrote {fetch_dataset(name, out)}\n{CREDITS[name]}")


@commands.command()
def demo(
    out: Annotated[Path, typer.Option(help="The folder to write.")] = Path("calcarine-demo"),
    quick: Annotated[bool, typer.Option("--quick", help="A smaller study.")] = False,
    overwrite: Overwrite = False,
    device: Device = None,
) -> None:
    """Fit, draw and decode a simulated retinotopy study."""
    with user_errors():
        from calcarine.demo import run_demo

        with progress_bars() as bars:
            result = run_demo(
                out,
                quick=quick,
                device=device or "auto",
                overwrite=overwrite,
                progress=bars,
            )
        show_figures(result)
