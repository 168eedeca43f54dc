"""What `calcarine semantics` writes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from calcarine.jobs.placement import placed_as_fitted
from calcarine.jobs.results import MODEL, SEMANTICS, Destination, mark_of, open_model
from encoding.cortex.surfaces.catalogue import open_surface
from encoding.cortex.values import place
from encoding.features.categories.space import Categories
from encoding.features.words.space import WordRate, WordSpace
from encoding.model import Model
from encoding.semantics.space import SemanticSpace, colour_numbers
from streams.compute.progress import Progress
from streams.errors import InputError
from streams.io.brain.maps import map_suffix, write_map
from streams.io.tables.writer import write_frame


def write_semantics(
    paths: Sequence[Path],
    out: Path,
    settings: Mapping[str, Any],
    *,
    colours: Sequence[int] | None,
    transcripts: Sequence[Path],
    surfaces: Sequence[str],
    transforms: Sequence[str],
    overwrite: bool,
    progress: Progress,
) -> dict[str, Any]:
    """Write the folder whole or not at all, and return its summary."""
    destination, notes = Destination(out, overwrite, SEMANTICS), list[str]()
    colour_numbers(colours, settings["n_components"])
    models = {name: open_model(path)[0] for name, path in zip(_names(paths), paths, strict=True)}
    settings = {**settings, "space": settings["space"] or _meaningful_space(models)}
    cortices = _cortices(models, paths, surfaces, transforms, notes)
    summary: dict[str, Any] = {
        "models": dict(zip(models, map(str, paths), strict=True)),
        "marks": [mark_of(model) for model in models.values()],
    }

    def write(draft: Path) -> None:
        progress("Finding the components", 0, 1)
        space = SemanticSpace(models, words=transcripts or None, **settings)
        space.save(draft / "space.zarr")
        try:
            items = space.items
        except InputError:
            notes.append("No ends or graph: give a language model's words with --words FILE.")
        else:
            write_frame(draft / "items.csv", items.reset_index())
            write_frame(draft / "ends.csv", space.ends())
            space.graph(colours).savefig(draft / "graph.png")
        progress("Testing them", 0, 1)
        significant: list[int] | str = "not tested"
        try:
            test = space.test()
        except InputError as error:
            notes.append(f"No test: {error}.")
        else:
            significant = (np.flatnonzero(test.significant) + 1).tolist() or "none"
            write_frame(draft / "test.csv", test.table.reset_index())
            test.plot().savefig(draft / "test.png")
        for done, (name, model) in enumerate(models.items()):
            progress("Mapping subjects", done, len(models))
            maps = space.project(model, device=settings["device"])
            file = draft / f"{name}_components{map_suffix(maps.channels)}"
            write_map(file, maps.values, maps.channels, names=maps.names)
            if name in cortices:
                figure = space.flatmap(maps, colours, title=name, **cortices[name])
                figure.savefig(draft / f"{name}_flatmap.png")
        summary.update(
            channels={name: len(chosen) for name, chosen in space.chosen.items()},
            explained=space.explained.tolist(),
            significant=significant,
            sharpened=space.sharpened,
            notes=notes,
        )

    destination.fill(write, summary)
    return summary


def _names(paths: Sequence[Path]) -> list[str]:
    """Each subject's name: that of its model, or of the nearest folders above that differ."""
    full = [path.expanduser().absolute() for path in paths]
    full = [path.parent if path.name == MODEL else path for path in full]
    for up in range(1, min(len(path.parts) for path in full)):
        names = [path.parts[-up].removesuffix(".zarr") for path in full]
        if len({name.casefold() for name in names}) == len(names) and ".." not in names:
            return names
    return [f"subject-{number}" for number in range(1, len(paths) + 1)]


def _meaningful_space(models: Mapping[str, Model]) -> str | None:
    """The one feature space of categories or words, where the models have several spaces."""
    spaces = next(iter(models.values())).design.spaces
    if len(spaces) == 1:
        return None
    meaningful = [
        name
        for name, space in spaces.items()
        if isinstance(space.features, Categories | WordSpace)
        and not isinstance(space.features, WordRate)
    ]
    if len(meaningful) != 1:
        raise InputError(f"choose among the feature spaces {', '.join(spaces)} with --features")
    return meaningful[0]


def _cortices(
    models: Mapping[str, Model],
    paths: Sequence[Path],
    surfaces: Sequence[str],
    transforms: Sequence[str],
    notes: list[str],
) -> dict[str, dict[str, Any]]:
    """Where each subject is drawn, checked before any wait."""
    for option, given in (("--surface", surfaces), ("--transform", transforms)):
        if len(given) not in (0, 1, len(models)):
            raise InputError(f"give {option} once, or once for each of the {len(models)} models")
    found = {}
    for at, (name, model) in enumerate(models.items()):
        fitted = {} if surfaces else placed_as_fitted(paths[at])
        surface = open_surface(
            surfaces[at % len(surfaces)] if surfaces else fitted.get("surface", "fsaverage5")
        )
        transform = transforms[at % len(transforms)] if transforms else fitted.get("transform")
        try:
            place(np.zeros(len(model.channels)), model.channels, surface, transform)
        except InputError as error:
            if surfaces or transforms:
                raise InputError(f"{name} cannot be drawn: {error}") from None
        else:
            found[name] = {"surface": surface, "transform": transform}
    if left := [name for name in models if name not in found]:
        notes.append(
            f"No flatmap for {', '.join(left)}: not on fsaverage5. For other fMRI data, give "
            "--surface and --transform."
        )
    return found
