"""The command that draws on the cortex."""

from pathlib import Path
from typing import Annotated, Any

import typer

from calcarine.cli.display import progress_bars, user_errors
from calcarine.cli.options import Overwrite
from streams.errors import InputError

commands = typer.Typer()

_PICTURES = (".png", ".svg", ".pdf")
_SOURCE = "A NIfTI, MGZ, GIFTI or CIFTI map, a left and a right one, or a fit's output folder."
_SURFACE = "fsaverage5, a pycortex or FreeSurfer subject, or a folder of GIFTI surfaces."
_TRANSFORM = "For volumes: a pycortex transform's name, scanner, or mni."
_VIEW = "flat, inflated, lateral, medial, dorsal, ventral, posterior or anterior."


def _texts(name: str, meaning: str) -> Any:
    return typer.Option(name, help=f"{meaning} May be repeated.")


@commands.command()
def flatmap(
    source: Annotated[list[Path], typer.Argument(help=_SOURCE)],
    out: Annotated[Path, typer.Option(help="A .png, .svg or .pdf; or .mp4, for a time series.")],
    surface: Annotated[str | None, typer.Option(help=_SURFACE)] = None,
    transform: Annotated[str | None, typer.Option(help=_TRANSFORM)] = None,
    flat: Annotated[list[Path] | None, _texts("--flat", "A flat mesh for that surface.")] = None,
    coordinates: Annotated[
        str | None, typer.Option(help="Of GIFTI meshes: scanner or tkr.")
    ] = None,
    maps: Annotated[
        list[str] | None, _texts("--map", "Which of a fit's maps; r by default.")
    ] = None,
    fdr: Annotated[float | None, typer.Option(help="Show what a fit found significant.")] = None,
    threshold: Annotated[float | None, typer.Option(help="Hide weaker values.")] = None,
    cmap: Annotated[str | None, typer.Option(help="A Matplotlib colour map.")] = None,
    vmin: Annotated[float | None, typer.Option(help="The colour scale's lower end.")] = None,
    vmax: Annotated[float | None, typer.Option(help="The colour scale's upper end.")] = None,
    cyclic: Annotated[bool, typer.Option("--cyclic", help="The values are angles.")] = False,
    atlas: Annotated[list[str] | None, _texts("--atlas", "An annotation or a label file.")] = None,
    roi: Annotated[list[str] | None, _texts("--roi", "Outline only this region.")] = None,
    no_rois: Annotated[bool, typer.Option("--no-rois", help="Outline no regions.")] = False,
    zoom: Annotated[list[str] | None, _texts("--zoom", "A region to fill the picture.")] = None,
    view: Annotated[list[str] | None, _texts("--view", _VIEW)] = None,
    hemisphere: Annotated[str | None, typer.Option(help="Only the left or the right.")] = None,
    title: Annotated[str | None, typer.Option(help="Text above the map.")] = None,
    label: Annotated[str | None, typer.Option(help="Text under the colour bar.")] = None,
    height: Annotated[int | None, typer.Option(help="Of the cortex, in pixels.")] = None,
    table: Annotated[Path | None, typer.Option(help="A .tsv or .csv of values by region.")] = None,
    rate: Annotated[float | None, typer.Option(help="A movie's frames a second.")] = None,
    standardise: Annotated[bool, typer.Option(help="Show a time series as z-scores.")] = True,
    overwrite: Overwrite = False,
) -> None:
    """Draw a map or a fit's scores on the cortex."""
    with user_errors("surface", "transform", "flat", "coordinates", "atlas"):
        from calcarine.jobs.flatmaps import draw_files, film_files, one_or_both
        from calcarine.jobs.placement import placed_as_fitted
        from encoding.cortex.drawing.colours import is_cyclic
        from encoding.cortex.surfaces.catalogue import read_surface
        from streams.storage.files import refuse_existing

        is_movie = out.suffix.lower() == ".mp4"
        if not is_movie and out.suffix.lower() not in _PICTURES:
            raise InputError(f"{out}: end the name in {', '.join(_PICTURES)} or .mp4")
        if is_movie and (maps or table or fdr is not None):
            raise InputError("--map, --fdr and --table are for pictures, and not for movies")
        if table and table.suffix.lower() not in (".tsv", ".csv"):
            raise InputError(f"{table}: end the table's name in .tsv or .csv")
        written = [refuse_existing(path, overwrite) for path in (out, table) if path]
        if folders := [path for path in written if path.is_dir()]:
            raise InputError(f"{folders[0]} is a folder; name a file")
        cyclic = is_cyclic(cmap, cyclic or None)
        settings: dict[str, Any] = {"flat": one_or_both(flat), "coordinates": coordinates}
        fitted = {} if surface or flat or coordinates else placed_as_fitted(source[0])
        options: dict[str, Any] = {
            "surface": fitted.get("surface") or read_surface(surface or "fsaverage5", **settings),
            "transform": transform or fitted.get("transform"),
            "atlas": one_or_both(atlas),
            "rois": False if no_rois else roi,
            "threshold": threshold,
            "cmap": cmap,
            "vmin": vmin,
            "vmax": vmax,
            "cyclic": cyclic or None,
            "zoom": zoom,
            "view": view,
            "hemisphere": hemisphere,
            "title": title,
            "label": label,
            "height": height,
        }
        options = {key: value for key, value in options.items() if value is not None}
        if is_movie:
            with progress_bars() as bars:
                options |= {
                    "rate": rate,
                    "standardise": standardise and not cyclic,
                    "progress": bars,
                }
                film_files(source, out, overwrite, options)
        else:
            draw_files(source, maps or [], fdr, out, table, overwrite, options)
        for path in written:
            typer.echo(f"Wrote {path}")
