"""What a fit's features and responses call for: tuning curves, sound fields and trials' courses."""

from collections.abc import Iterator, Sequence

import calcarine as cal
from calcarine.reports.assessment import Assessment, left_out
from calcarine.study.file import Study
from calcarine.study.finding import find_runs
from calcarine.study.runs import open_runs
from calcarine.study.spikes import SpikeFiles, trials_for
from encoding.features.bases.space import Basis
from encoding.model import Model
from encoding.results import Result
from encoding.tuning.course import is_by_time
from encoding.tuning.curves import signals_of
from encoding.tuning.spectrotemporal import is_spectral
from streams.run import Run

# Fields are held for all channels at once, and a panel for each says little of a whole brain.
_MOST_CHANNELS, _MOST_CURVES = 5000, 8


def add_pictures(found: Assessment, model: Model, study: Study, runs: Sequence[Run]) -> None:
    """Each goes into the report and into a file. `runs` give the curves their measured points."""
    with left_out("A picture of the tuning", found.findings):
        for name, title, result in _pictures(found, model, study, runs):
            found.results[title] = found.pictures[f"{name}.png"] = result


def _pictures(
    found: Assessment, model: Model, study: Study, runs: Sequence[Run]
) -> Iterator[tuple[str, str, Result]]:
    if is_by_time(model.channels):
        if found.scores is not None:
            yield "time_course", "Prediction over time", cal.scores_over_time(found.scores)
        yield from _rasters(model, study)
        return
    for name, space in model.design.spaces.items() if len(model.channels) <= _MOST_CHANNELS else ():
        if is_spectral(space.columns) and model.solution.has_slopes:
            yield f"strf_{name}", f"Receptive fields: {name}", cal.strf(model, name)
        signals = signals_of(model, name) if isinstance(space.features, Basis) else []
        for at, signal in enumerate(signals[:_MOST_CURVES]):
            curves = cal.tuning_curves(model, runs or None, space=name, signal=at)
            if len(signals) == 1:
                yield f"tuning_{name}", f"Tuning: {name}", curves
            else:
                yield f"tuning_{name}_{at + 1}", f"Tuning: {name}, {signal}", curves


def _rasters(model: Model, study: Study) -> Iterator[tuple[str, str, Result]]:
    """Of the first run that is held out."""
    held_out = (each for each in find_runs(study, partial=True) if each.held_out and each.complete)
    if (files := next(held_out, None)) is None or (
        files.part and "average" in files.response.options
    ):
        return
    spikes, options = SpikeFiles(study.usual_settle), files.response.options
    (run,) = open_runs(study, [files], model.channels, spikes)
    assert isinstance(run.stimulus, dict)
    trials = trials_for(spikes[files.response], run.stimulus, options["trial_table"])
    trials, (first, last) = trials[files.rows(len(trials))], options["window"]
    drawn = cal.rasters(trials, first, last, options["width"], model=model, shown=run)
    yield "rasters", f"Rasters: {files.name}", drawn
