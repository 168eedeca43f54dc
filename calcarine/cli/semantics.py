"""The command that builds a semantic space from fitted models."""

from pathlib import Path
from typing import Annotated

import typer

from calcarine.cli.display import progress_bars, show_figures, user_errors
from calcarine.cli.options import Device, Memory, Overwrite, Space

commands = typer.Typer()

_EACH = "Once for all the subjects, or once for each."


@commands.command()
def semantics(
    models: Annotated[
        list[Path], typer.Argument(help="For each subject, a fit's output folder or a saved model.")
    ],
    out: Annotated[Path, typer.Option(help="The folder to write.")],
    features: Space = None,
    components: Annotated[int, typer.Option(min=1, max=99, help="How many to keep.")] = 10,
    channels: Annotated[int, typer.Option(min=8, help="The most from each subject.")] = 10_000,
    min_r2: Annotated[float, typer.Option(min=0, help="The cross-validated R² to exceed.")] = 0,
    colour: Annotated[
        list[int] | None,
        typer.Option(min=1, help="A component for red, then green, then blue. By default 1, 2, 3."),
    ] = None,
    words: Annotated[
        list[Path] | None,
        typer.Option(help="A transcript or text whose words describe the axes. May be repeated."),
    ] = None,
    surface: Annotated[
        list[str] | None, typer.Option(help=f"For the flatmaps; by default the fit's own. {_EACH}")
    ] = None,
    transform: Annotated[list[str] | None, typer.Option(help=f"For volumes. {_EACH}")] = None,
    overwrite: Overwrite = False,
    memory: Memory = None,
    device: Device = None,
) -> None:
    """Find, test and draw the subjects' semantic space."""
    with user_errors("surface", "transform"):
        from calcarine.jobs.semantics import write_semantics

        settings = {
            "space": features,
            "n_components": components,
            "n_channels": channels,
            "min_r2": min_r2,
            "device": device or "auto",
            "memory": memory,
        }
        with progress_bars() as bars:
            summary = write_semantics(
                models,
                out,
                settings,
                colours=colour or None,
                transcripts=words or [],
                surfaces=surface or [],
                transforms=transform or [],
                overwrite=overwrite,
                progress=bars,
            )
        show_figures({key: summary[key] for key in ("channels", "explained", "significant")})
        for note in summary["notes"]:
            typer.echo(note)
        typer.echo(f"Wrote {out}")
