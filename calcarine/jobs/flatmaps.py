"""Flatmaps from files to files, as the command line asks for them."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from calcarine.jobs.results import read_summary
from encoding.cortex.flatmap import flatmap
from encoding.cortex.movie import flatmap_movie
from encoding.cortex.panels import flatmap_panels
from encoding.cortex.summaries import roi_table
from encoding.cortex.surfaces.surface import SIDES
from encoding.results import quantity_named
from streams.errors import InputError
from streams.io.brain.fmri import read_fmri
from streams.io.brain.scans import side_in_name
from streams.io.tables.writer import write_table
from streams.storage.files import atomic, existing

_ENDINGS = (".dscalar.nii", ".nii.gz", "_hemi-L.func.gii", "_hemi-R.func.gii", ".func.gii")
_TABLE_OPTIONS = (
    "surface",
    "transform",
    "atlas",
    "rois",
    "significance",
    "fdr",
    "cyclic",
    "vmin",
    "vmax",
)


def one_or_both(files: Sequence[Any] | None) -> Any:
    """One file, or a (left, right) pair: by their names if those say, or else in that order."""
    if not files or len(files) == 1:
        return files[0] if files else None
    if len(files) > 2:
        raise InputError(f"give one file, or a left and a right one, not {len(files)}")
    swapped = [side_in_name(Path(file)) for file in files] == list(SIDES[::-1])
    return tuple(files[::-1] if swapped else files)


def film_files(source: Sequence[Path], out: Path, overwrite: bool, options: dict[str, Any]) -> None:
    flatmap_movie(read_fmri(one_or_both(source)), out, overwrite=overwrite, **options)


def draw_files(
    source: Sequence[Path],
    names: Sequence[str],
    fdr: float | None,
    out: Path,
    table: Path | None,
    overwrite: bool,
    options: dict[str, Any],
) -> None:
    """Draw map files, or the maps of these `names` in a fit's output folder."""
    if len(source) == 1 and existing(source[0], "map or folder").is_dir():
        known = _maps_in(source[0])
        names = list(dict.fromkeys(names)) or ["r" if "r" in known else "cv_r2"]
        for name in [*names, *["q"] * (fdr is not None)]:
            if name not in known:
                advice = "; --fdr needs a fit with [statistics]" * (name not in names)
                raise InputError(f"{source[0]} has no map {name!r}, but {', '.join(known)}{advice}")
        maps = {name: known[name] for name in names}
        if fdr is not None:
            options = {**options, "significance": known["q"], "fdr": fdr}
        if all(quantity_named(name).scale == "accuracy" for name in names):
            options = {"vmin": 0, "cmap": "inferno", **options}
        if len(names) == 1:
            options = {"label": quantity_named(names[0]).label, **options}
    elif names or fdr is not None:
        raise InputError("--map and --fdr choose from a fit's output folder, not from a file")
    else:
        maps = {source[0].name: one_or_both(source)}

    if len(maps) == 1:
        figure = flatmap(*maps.values(), **options)
    elif "title" in options:
        raise InputError("several maps are titled by their names; leave out --title")
    else:
        figure = flatmap_panels(maps, shared=all(n.startswith("r2") for n in maps), **options)
    with ExitStack() as stack:  # neither file appears unless both can be made
        if table:
            _write_regions(stack.enter_context(atomic(table, overwrite=overwrite)), maps, options)
        figure.savefig(stack.enter_context(atomic(out, overwrite=overwrite)))


def _maps_in(folder: Path) -> dict[str, Any]:
    summary, files = read_summary(folder), dict[str, list[Path]]()
    if summary is None:
        raise InputError(f"{folder} is not the output folder of a fit; give that, or a map's file")
    for name in summary.get("files", []):
        if ending := next((ending for ending in _ENDINGS if name.endswith(ending)), None):
            files.setdefault(name.removesuffix(ending), []).append(folder / name)
    if not files:
        raise InputError(f"{folder} holds no map of voxels or vertices, and so nothing to draw")
    return {name: one_or_both(paths) for name, paths in files.items()}


def _write_regions(path: Path, maps: dict[str, Any], options: dict[str, Any]) -> None:
    settings = {key: options[key] for key in _TABLE_OPTIONS if options.get(key, False) is not False}
    tables = {name: roi_table(values, **settings).reset_index() for name, values in maps.items()}
    rows = ([name, *row] for name, each in tables.items() for row in each.itertuples(index=False))
    write_table(path, ["map", *next(iter(tables.values())).columns], rows)
