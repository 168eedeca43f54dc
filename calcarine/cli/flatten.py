"""The command that flattens cortex."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from calcarine.cli.display import progress_bars, show_figures, user_errors
from calcarine.cli.options import Overwrite
from streams.errors import InputError
from streams.storage.files import atomic, refuse_existing

commands = typer.Typer()


class Side(StrEnum):
    left = "left"
    right = "right"


_SURFACE = "A surface file, a FreeSurfer subject's folder, a pycortex subject, or fsaverage5."
_WALL = "A .label, .annot, .gii or .npy file of the medial wall or the cortex."
_PATCH = "Cut as this flat .gii or .patch.3d file is cut; 'own' is the subject's."


@commands.command()
def flatten(
    surface: Annotated[str, typer.Argument(help=_SURFACE)],
    out: Annotated[Path, typer.Option(help="The folder for flat_lh.gii and flat_rh.gii.")],
    side: Annotated[Side | None, typer.Option(help="By default, both of a subject.")] = None,
    wall: Annotated[str | None, typer.Option(metavar="FILE", help=_WALL)] = None,
    cuts: Annotated[str | None, typer.Option(metavar="FILE", help="The vertices to cut.")] = None,
    patch: Annotated[str | None, typer.Option(metavar="FILE", help=_PATCH)] = None,
    overwrite: Overwrite = False,
) -> None:
    """Cut and flatten a hemisphere, and measure distortion.

    The medial wall and the cuts are found unless given. In a FILE, {hemi} stands for lh or rh.
    """
    with user_errors("side", "wall", "cuts", "patch"):
        from encoding.cortex.flattening.hemisphere import flatten_hemisphere
        from encoding.cortex.flattening.sources import SHORT, find_files, is_one_hemisphere

        if out.is_file() or out.suffix == ".gii":
            raise InputError(f"{out}: --out names a folder, in which flat_lh.gii is written")
        asked = [side.value] if side else [None] if is_one_hemisphere(surface) else list(SHORT)
        sides = [find_files(surface, each).side for each in asked]
        given = {"wall": wall, "cuts": cuts, "patch": patch}
        files = {option: name for option, name in given.items() if name is not None}
        for option, name in files.items():
            if len(sides) > 1 and "{hemi}" not in name and name != "own":
                raise InputError(
                    f"--{option} {name} can fit one hemisphere only; add --side, or write {{hemi}} "
                    "in place of lh and rh"
                )

        def outputs(each: str) -> list[Path]:
            names = ("flat_{}.gii", "distortion_{}.png", "distortion_{}.json")
            return [refuse_existing(out / name.format(SHORT[each]), overwrite) for name in names]

        for known in filter(None, sides):
            outputs(known)
        # A fault in the second hemisphere must not leave a new left map beside an old right one.
        flats = []
        for each in sides:
            hemi = SHORT[each] if each else "{hemi}"
            named: dict[str, Any] = {
                key: name.replace("{hemi}", hemi) for key, name in files.items()
            }
            with progress_bars() as bars:
                flats.append(flatten_hemisphere(surface, each, **named, progress=bars))
        for flat in flats:
            mesh, picture, table = outputs(flat.side)
            summary = flat.summary()
            with atomic(picture, overwrite=overwrite) as draft:
                flat.plot().savefig(draft)
            with atomic(table, overwrite=overwrite) as draft:
                draft.write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
            flat.save(mesh, overwrite=overwrite)
            shares = {key: f"{summary[key]:.1%}" for key in ("distance_error", "area_error")}
            shares["overlap"] = f"{summary['overlap']:.3%}"
            show_figures(summary | shares | {"wrote": mesh})
