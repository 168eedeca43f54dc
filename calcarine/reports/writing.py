"""A report from Python."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from calcarine.reports.assessment import Assessment
from calcarine.reports.content import ReportedModel, content_of
from calcarine.reports.maps import checked_map
from calcarine.reports.page import write_page
from calcarine.reports.paths import without_folders
from calcarine.reports.sections import sections_of
from calcarine.reports.traces import Traces
from encoding.cortex.surfaces.catalogue import open_surface
from encoding.cortex.surfaces.registration import Registration
from encoding.cortex.surfaces.surface import Surface
from encoding.cortex.values import place
from encoding.design.recipe import as_runs
from encoding.model import Model
from encoding.scorer import Scorer
from encoding.scores import Scores
from encoding.statistics.validation import CrossValidation
from streams.compute.devices import Device
from streams.compute.spool import spooled
from streams.errors import InputError
from streams.storage.files import PathLike, refuse_existing


@spooled
def report(
    model: Model,
    held_out: Any = None,
    path: PathLike = "report.html",
    *,
    surface: Surface | PathLike | None = None,
    transform: Registration = None,
    atlas: Any = None,
    view: str | Sequence[str] = "flat",
    maps: Mapping[str, Any] | None = None,
    results: Any = (),
    title: str = "Encoding model",
    overwrite: bool = False,
    device: str | Device = "auto",
    memory: str | float | None = None,
) -> Path:
    """Write one HTML file, which works offline, for exploring a model. Returns its path.

    Parameters
    ----------
    held_out : runs, a CrossValidation, or Scores
        What the model is scored on. Scores alone give no predicted and measured responses.
    surface, transform, atlas, view
        As for `flatmap`. Without them volumes are shown as slices, and vertices on fsaverage5 if
        they are as many as it has.
    maps : mapping
        More values for the map and the table, by name, with one value a channel.
    results : list, or mapping by title
        Any `Result`, calcarine's or your own, the folders that commands write,
        Matplotlib figures, DataFrames, or dicts of figures.
    """
    if not isinstance(model, Model):
        raise TypeError(f"a report starts from a Model, not a {type(model).__name__}; see `load`")
    if isinstance(held_out, str | Path):
        raise TypeError(f"the second argument is the held-out runs; write path={str(held_out)!r}")
    if refuse_existing(path, overwrite).is_dir():
        raise InputError(f"{path} is a folder; name a file, such as report.html")
    picture = None
    if surface is not None or transform is not None or atlas is not None or view != "flat":
        surface = open_surface("fsaverage5" if surface is None else surface)
        picture = {"surface": surface, "transform": transform, "atlas": atlas, "view": view}
        place(np.zeros(len(model.channels)), model.channels, surface, transform)
    own = {str(k): checked_map(k, values, model.channels) for k, values in (maps or {}).items()}
    sections = sections_of(results, model)

    resources: dict[str, Any] = {"device": device, "memory": memory}
    found, names = _assess(model, held_out, resources)
    if taken := sorted(own.keys() & {*found.maps, "r", "cv_r2", "penalty"}):
        raise InputError(f"the report has a map of its own named {taken[0]!r}; choose another name")
    fitted = [run.response or f"run {number}" for number, run in enumerate(model.runs)]
    about = (picture, (), dict[str, Any](), isinstance(held_out, CrossValidation), found.quantities)
    fit = ReportedModel(model, title, found.maps | own, found.traces, fitted, names, *about)
    content = content_of(fit, resources)
    content["checks"] += [("warning", without_folders(doubt)) for doubt in found.findings]
    return write_page(path, {**content, "sections": sections}, overwrite)


def _assess(
    model: Model, held_out: Any, resources: Mapping[str, Any]
) -> tuple[Assessment, list[str]]:
    """The scores, and the names of the runs that they are from."""
    if held_out is None:
        return Assessment(), []
    if isinstance(held_out, Scores):
        if difference := model.channels.difference(held_out.channels):
            raise InputError(f"the scores are not of this model's channels: {difference}")
        scores, paired = (
            held_out,
            held_out.paired if isinstance(held_out, CrossValidation) else None,
        )
        names = (
            [str(run) for run in held_out.predicted.runs]
            if isinstance(held_out, CrossValidation)
            else []
        )
    else:
        runs = as_runs(held_out)
        Scorer.of(model).refuse_fitted(
            runs, "its scores would not be held-out; pass other runs, or none"
        )
        scores, paired = Scorer.of(model).score_paired(runs, **resources)
        names = [str(run) for run in runs]
    found = Assessment.of(scores)
    found.traces = None if paired is None else Traces.of(paired, scores.r)
    return found, names
