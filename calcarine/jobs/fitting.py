"""Fitting a study, and adding runs to its fit."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from typing import Any

import calcarine
from calcarine.jobs import results
from calcarine.jobs.job import Job, Opened
from calcarine.jobs.pictures import add_pictures
from calcarine.jobs.placement import flatmap_settings, placement
from calcarine.jobs.report.writing import report_fit, report_name
from calcarine.jobs.results import MODEL, StudyResult
from calcarine.reports.assessment import Assessment
from calcarine.reports.maps import training_scores
from calcarine.study import history
from calcarine.study.file import Study
from calcarine.study.finding import find_runs
from calcarine.study.history import RunEntry, entries
from calcarine.study.runs import RunFiles, split
from encoding.design.plan import Plan
from encoding.design.recipe import channels_of
from encoding.design.resources import IfNeeded
from encoding.model import Model
from encoding.results import standard
from encoding.scorer import refuse_seen_stimuli
from streams.compute.devices import Device
from streams.compute.progress import Progress
from streams.compute.spool import spooling
from streams.compute.stages import JobPlan, planned_by
from streams.storage.files import PathLike
from streams.storage.fingerprints import recall_hashes


def plans_of(job: Job) -> tuple[Plan, JobPlan]:
    """Of a study's model, and of all that `fit_study` does."""
    runs = _checked_runs(job)
    with spooling(job.memory):
        return job.assessor.plans(runs.train, runs.test)


def _checked_runs(job: Job) -> Opened:
    runs = job.open(find_runs(job.study))
    flatmap_settings(job.study, channels_of(runs.train[0].response))
    job.check(runs)
    return runs


def _plan(study: Study | PathLike, device: Any, memory: Any) -> JobPlan:
    return plans_of(Job.of(study, None, device, memory))[1]


@planned_by(_plan)
def fit_study(
    study: Study | PathLike,
    *,
    out: PathLike | None = None,
    overwrite: bool = False,
    device: str | Device | None = None,
    memory: str | float | None = None,
    progress: Progress | None = None,
) -> StudyResult:
    """Fit a study file, score its held-out runs, and write the output folder whole or not at all.

    `out`, `device` and `memory` overrule the file. A long fit keeps its finished steps beside the
    output until that is complete, so that the same call carries on after any interruption.
    """
    job = Job.of(study, out, device, memory, progress)
    with job.output.locked():
        results.claim(job.output, overwrite)
        return fit(job, find_runs(job.study), overwrite)


def update_study(
    study: Study | PathLike,
    *,
    out: PathLike | None = None,
    device: str | Device | None = None,
    memory: str | float | None = None,
    progress: Progress | None = None,
) -> StudyResult:
    """Add the study's runs that the model in its output folder lacks, and score it again.

    Old recordings may be gone, and the study's folder may have moved.
    """
    job = Job.of(study, out, device, memory, progress)
    with job.output.locked():
        return update(job, find_runs(job.study, partial=True))


def plan_study(
    study: Study | PathLike,
    *,
    device: str | Device | None = None,
    memory: str | float | None = None,
) -> Plan:
    """How the study's model would be fitted. Every run is opened, and nothing is written.

    `plan(fit_study, study)` covers its features and statistics too.
    """
    job = Job.of(study, None, device, memory)
    runs = _checked_runs(job)
    return job.study.encoder(runs.train[0].response).plan(runs.train, **job.resources)


def fit(
    job: Job, found: Sequence[RunFiles], overwrite: bool = False, *, partial: bool = False
) -> StudyResult:
    """If the runs are `partial`, statistics wait for their held-out runs."""
    study, assessor = job.study, replace(job.assessor, checkpoint=IfNeeded(job.output.steps))
    replaced, runs = results.claim(job.output, overwrite), job.open(found)
    picture = flatmap_settings(study, channels_of(runs.train[0].response))
    if not partial:
        job.check(runs)
    summary: dict[str, Any] = {
        "settings": history.model_settings(study),
        "settle": study.usual_settle,
        "stimuli": history.stimulus_readers(split(found, found)[0][0]),
    }
    with job.output.fitting() as steps:
        folds = assessor.cross_validate(runs.train) if study.settings.cross_validated else None
        if folds is not None:
            summary["folds"] = folds.folds
        model = study.encoder(runs.train[0].response).fit(
            runs.train, **job.resources, checkpoint=IfNeeded(steps), progress=job.progress
        )
    with job.stage("Scoring"):
        scored = assessor.assess(folds or model, runs.test, runs.train)
    return _write(job, model, scored, runs, picture, summary, replaced, runs.fitted)


def update(job: Job, found: Sequence[RunFiles]) -> StudyResult:
    summary = job.previous()
    study = history.following(job.study, summary)
    model = study.with_files_here(job.open_model(job.output.folder)[0])
    fitted, (train, test) = entries(summary, "fitted"), split(found, found)
    before = {entry.name: entry for entry in entries(summary, "held_out")}
    for entry in (*fitted, *before.values()):
        recall_hashes(entry.hashes)
    new, fitted = history.new_runs(study, train, fitted, model.channels)
    added = [entry for _, entry in new]
    test = [files for files in test if files.complete or files.name not in before]
    if not new and all(f.name in before and before[f.name].stamp == history.stamp(f) for f in test):
        return _restamped(job, summary, fitted, before)
    runs, held_out = history.open_entries(study, test, model.channels)
    if not new and all(e.name in before and before[e.name].content == e.content for e in held_out):
        return _restamped(job, summary, fitted, before | {e.name: e for e in held_out})
    history.refuse_fitted(study, held_out, fitted)
    history.refuse_repeats(study, [*added, *held_out])
    refuse_seen_stimuli(model.design.feature_spaces, runs)
    picture = flatmap_settings(study, model.channels)
    if new:
        with job.output.fitting() as steps:
            model = model.update(
                [run for run, _ in new],
                **job.resources,
                checkpoint=IfNeeded(steps),
                progress=job.progress,
            )
    with job.stage("Scoring"):
        scored = job.assessor.assess(model, runs)
    table = study.settings.statistics
    if study.settings.cross_validated or (table and table.partition):
        scored.findings.append(
            "Cross-validation and variance partitioning read every run, so an update leaves "
            "them out; `calcarine fit --overwrite` includes them."
        )
    kept = {key: summary[key] for key in ("settings", "stimuli")} | {"settle": study.usual_settle}
    opened = Opened([], runs, fitted + added, held_out)
    return _write(job, model, scored, opened, picture, kept, summary["files"], added)


def _restamped(
    job: Job, summary: dict[str, Any], fitted: Sequence[RunEntry], held_out: Mapping[str, RunEntry]
) -> StudyResult:
    """Nothing has changed. Files that were only touched or copied need not be hashed next time."""
    now = {"fitted": list(fitted), "held_out": list(held_out.values())}
    if any(entries(summary, key) != runs for key, runs in now.items()):
        stamped = {key: history.listed(runs) for key, runs in now.items()}
        summary = results.write_summary(job.output.folder, summary | stamped)
    return StudyResult(job.output.folder, summary)


def _write(
    job: Job,
    model: Model,
    scored: Assessment,
    runs: Opened,
    picture: Mapping[str, Any] | None,
    summary: Mapping[str, Any],
    replaced: Sequence[str],
    added: Sequence[RunEntry],
) -> StudyResult:
    scored.maps |= training_scores(model)
    add_pictures(scored, model, job.study, runs.train)
    folder = job.output.folder
    record = {
        **results.outcome(scored),
        "calcarine": calcarine.__version__,
        "study": job.study.path.name,
        "model": dict(model.info()),
        **summary,
        "fitted": history.listed(runs.fitted),
        "held_out": history.listed(runs.held_out),
        "placement": placement(job.study, folder),
        "report": report_name(folder, replaced),
    }
    import zarr  # noqa: F401 - here, as imports on two threads at once can deadlock

    # Saving mostly waits for the disk, so the rest is made meanwhile.
    with (
        spooling(job.memory),
        job.output.drafting(replaced) as draft,
        ThreadPoolExecutor(1) as beside,
    ):
        with job.stage("Writing results"):
            saving = beside.submit(copy_context().run, model.save, draft / MODEL)
            results.write_maps(draft, scored, model.channels, picture)
        try:
            with job.stage("Writing the report"):
                faults = report_fit(draft, model, record, job.study, scored, picture, job.resources)
        except KeyboardInterrupt:  # the fit may have taken hours, and its results are all there
            faults = ["The report was interrupted; `calcarine report` makes it."]
        saving.result()
        written = results.finish(draft, {**record, "findings": [*scored.findings, *faults]})
    names = [entry.name for entry in added]
    quantities = scored.quantities | standard("cv_r2")
    return StudyResult(
        folder, written, scored.scores, scored.maps, names, model.channels, quantities
    )
