"""Scoring a saved model on a study, and comparing two studies."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from calcarine.jobs import results
from calcarine.jobs.job import Job
from calcarine.jobs.placement import flatmap_settings
from calcarine.jobs.results import Destination, StudyResult
from calcarine.reports.assessment import Assessment
from calcarine.study import history
from calcarine.study.file import Study
from calcarine.study.finding import find_runs
from calcarine.study.history import RunEntry
from encoding.model import Model
from encoding.scorer import Scorer
from encoding.scores import ScoreName
from streams.channels import Channels
from streams.compute.devices import Device
from streams.compute.progress import Progress
from streams.compute.spool import spooling
from streams.errors import InputError
from streams.run import Run
from streams.storage.files import PathLike


def score_study(
    model: PathLike,
    study: Study | PathLike,
    *,
    out: PathLike | None = None,
    overwrite: bool = False,
    device: str | Device | None = None,
    memory: str | float | None = None,
    progress: Progress | None = None,
) -> StudyResult:
    """Score a saved model on a study's held-out runs, or on all its runs if none are held out.

    Nothing is written unless `out` names a folder.
    """
    job, destination = Job.of(study, None, device, memory, progress), Destination(out, overwrite)
    loaded, runs, opened = job.to_score(model)
    picture = flatmap_settings(job.study, loaded.channels) if out else None
    with job.stage("Scoring"):
        found = job.assessor.assess(loaded, runs)
    summary = {"held_out": history.listed(opened), "marks": [results.mark_of(loaded)]}
    return _result(destination, Path(model), summary, found, loaded.channels, picture)


def compare_studies(
    a: Study | PathLike,
    b: Study | PathLike,
    *,
    metric: ScoreName = "r",
    out: PathLike | None = None,
    overwrite: bool = False,
    device: str | Device | None = None,
    memory: str | float | None = None,
    progress: Progress | None = None,
) -> StudyResult:
    """Whether study `a` predicts the recordings that both hold out better than `b` does.

    Both must have been fitted, unless both are cross-validated, which is then done afresh.
    """
    jobs = [Job.of(study, None, device, memory, progress) for study in (a, b)]
    assessor, destination = jobs[0].assessor, Destination(out, overwrite)
    names = " and ".join(str(job.study.path) for job in jobs)
    crossed = {job.study.settings.cross_validated for job in jobs}
    if len(crossed) > 1:
        raise InputError(f"only one of {names} is cross-validated; give both one `held_out`")
    summary: dict[str, Any] = {"a": jobs[0].study.path.name, "b": jobs[1].study.path.name}
    if crossed.pop():
        opened = [job.open(find_runs(job.study)) for job in jobs]
        _require_same(names, opened[0].fitted, opened[1].fitted)
        first, second = (
            j.assessor.cross_validate(o.train) for j, o in zip(jobs, opened, strict=True)
        )
        found, channels = assessor.compare(first, second, [], metric), first.channels
        summary["folds"] = first.folds
        summary["held_out"] = history.listed(opened[0].fitted)
    else:
        for job in jobs:
            job.previous()
        (model, runs, held_out), (other, its_runs, its_held_out) = map(_only_to_predict, jobs)
        _require_same(names, held_out, its_held_out)
        if model.design.cleaning != other.design.cleaning:
            raise InputError(f"{names} clean the responses differently; give both one `cleaning`")
        # Each model is shown its own study's stimuli.
        predicted = Scorer.of(other).predicted(its_runs, allow_fitted=True, device=jobs[0].device)
        found, channels = assessor.compare(model, predicted, runs, metric), model.channels
        summary["held_out"] = history.listed(held_out)
    return _result(destination, jobs[0].output.folder, summary, found, channels, None)


def _only_to_predict(job: Job) -> tuple[Model, list[Run], list[RunEntry]]:
    """`Job.to_score`, without what `update` needs, which can be most of a model."""
    with spooling(job.memory):
        model, runs, held_out = job.to_score(job.output.folder)
    return replace(model, solution=model.solution.without_history()), runs, held_out


def _require_same(names: str, first: Sequence[RunEntry], second: Sequence[RunEntry]) -> None:
    if [entry.recording for entry in first] != [entry.recording for entry in second]:
        raise InputError(
            f"{names} are not scored on the same recordings; give both the same responses, in one "
            "order, with one mask and one `held_out`"
        )


def _result(
    destination: Destination,
    source: Path,
    summary: Mapping[str, Any],
    found: Assessment,
    channels: Channels,
    picture: Mapping[str, Any] | None,
) -> StudyResult:
    """Its folder is the `source` of the scores, unless they are written."""
    summary = {**results.outcome(found), **summary}
    written = destination.fill(lambda to: results.write_maps(to, found, channels, picture), summary)
    folder = destination.output.folder if destination.output else source
    return StudyResult(
        folder, written or summary, found.scores, found.maps, [], channels, found.quantities
    )
