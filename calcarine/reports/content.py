"""What a report says of a model, as plain data."""

import platform
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

import numpy as np

import calcarine
from calcarine.reports.checks import Check, checks_of
from calcarine.reports.maps import pack_maps, penalties_of, training_scores
from calcarine.reports.packing import pack, pack_column
from calcarine.reports.paths import folders_to_keep, without_folders
from calcarine.reports.sections import flatten
from calcarine.reports.traces import Traces, best_channels
from calcarine.reports.tuning import tuning_of
from calcarine.reports.views import views_of
from encoding.model import Model
from encoding.results import Maps, Quantities
from streams.channels import Channels
from streams.errors import InputError
from streams.geometry import Grayordinates, Vertices, Voxels

_LIBRARIES = ("numpy", "scipy", "scikit-learn", "dask", "zarr", "nibabel", "av", "matplotlib")
_NOUNS: dict[type[Channels], tuple[str, str]] = {
    Voxels: ("voxel", "voxels"),
    Vertices: ("vertex", "vertices"),
    Grayordinates: ("grayordinate", "grayordinates"),
}
_LISTED_RUNS = 500


@dataclass(frozen=True, eq=False)
class ReportedModel:
    """A model, with what is known of it.

    `picture` has a flatmap's arguments, and `settings` a record for each heading.
    """

    model: Model
    title: str
    maps: Maps
    traces: Traces | None
    fitted: Sequence[str]
    held_out: Sequence[str]
    picture: Mapping[str, Any] | None = None
    findings: Sequence[str] = ()
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    cross_validated: bool = False
    quantities: Quantities = field(default_factory=dict)


def content_of(fit: ReportedModel, resources: Mapping[str, Any]) -> dict[str, Any]:
    """All but the `sections` of other results."""
    model, traces = fit.model, fit.traces
    noun, plural = _NOUNS.get(type(model.channels), ("channel", "channels"))
    maps = {**fit.maps, **training_scores(model), **penalties_of(model), **model.solution.fields}
    checks: list[Check] = list(checks_of(model, maps, traces, plural))
    views = views_of(model.channels, fit.picture)
    reached = views[0].get("reached") if views else None
    if reached is not None and reached < len(model.channels):
        share = f"{reached:,} of the {len(model.channels):,} {plural}"
        others = "the slices and the table" if len(views) > 1 else "the table"
        checks.append(("note", f"The surface shows {share}. The others are in {others}."))
    elif reached is None and isinstance(model.channels, Vertices | Grayordinates):
        checks.append(("note", "There is no flatmap, as no surface was named."))

    score = np.asarray(maps.get("r", maps.get("cv_r2", np.zeros(len(model.channels)))))
    best = best_channels(score) if traces is None else traces.channels
    try:
        tuning = tuning_of(model, best[model.solution.faults[best] == 0], score, resources)
    except (InputError, MemoryError) as error:
        tuning = []
        checks.append(("warning", f"Tuning is left out: {error}"))
    if not model.solution.has_slopes and len(model.unfitted) < len(model.channels):
        checks.append(("note", f"A {model.solution.solver} has no weights to show as tuning."))

    packed, colours = pack_maps(maps, fit.quantities, model)
    settings = {"Model": model.info(), **fit.settings, "Versions": _versions()}
    described = model.channels.describe()
    kept = folders_to_keep([*fit.fitted, *fit.held_out])
    fitted, held_out = without_folders([list(fit.fitted), list(fit.held_out)], kept)
    return {
        "title": fit.title,
        "written": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        "noun": noun,
        "plural": plural,
        "count": len(model.channels),
        "described": [{"name": str(k), **pack_column(np.asarray(v))} for k, v in described.items()],
        "maps": packed,
        "colours": colours,
        "views": views,
        "best": pack(best, "int32"),
        "tuning": tuning,
        "traces": None if traces is None else traces.packed(model.rate, held_out),
        "cross_validated": fit.cross_validated,
        "checks": without_folders(checks, kept),
        "findings": without_folders(list(fit.findings), kept),
        "runs": [
            {"role": role, "count": len(names), "names": list(names[:_LISTED_RUNS])}
            for role, names in (("Fitted", fitted), ("Held out", held_out))
        ],
        "settings": [(heading, list(flatten(record))) for heading, record in settings.items()],
        "sections": [],
    }


def _versions() -> dict[str, str]:
    found = {"calcarine": calcarine.__version__, "Python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found | {"system": f"{platform.system()} {platform.machine()}"}
