"""Jobs that start from saved models: scoring, comparing and predicting."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from calcarine.jobs import results
from calcarine.jobs.assessment import Assessment
from calcarine.jobs.fitting import Job
from calcarine.jobs.placement import flatmap_settings
from calcarine.jobs.results import StudyResult
from calcarine.study import history
from calcarine.study.file import Study
from calcarine.study.history import RunEntry
from calcarine.study.inputs import Input
from calcarine.study.kinds import FEATURES, SettingError
from calcarine.study.runs import find_runs
from encoding.model import Model
from streams.channels import Channels
from streams.devices import Device
from streams.errors import InputError
from streams.files import PathLike, refuse_existing
from streams.io.maps import write_stream
from streams.progress import Progress
from streams.run import Run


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
    job = Job.of(study, out, device, memory, progress)
    if out is not None:
        claim_output(job, overwrite)
    loaded, runs, opened = runs_to_score(job, model)
    picture = flatmap_settings(job.study, loaded.channels) if out else None
    with job.stage("Scoring"):
        found = job.assessor.assess(loaded, runs)
    summary = {"held_out": [asdict(entry) for entry in opened]}
    if out is None:
        return StudyResult(Path(model), results.outcome(found) | summary, found.scores, found.maps)
    return _write(job, overwrite, summary, found, loaded.channels, picture)


def compare_studies(
    a: Study | PathLike,
    b: Study | PathLike,
    *,
    metric: Literal["r", "r2"] = "r",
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
    report = Job.of(a, out, device, memory, progress)
    if out is not None:
        claim_output(report, overwrite)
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
        found, channels = report.assessor.compare(first, second, [], metric), first.channels
        summary["folds"] = first.folds
    else:
        for job in jobs:
            job.previous()
        (model, runs, held_out), (other, its_runs, its_held_out) = (
            runs_to_score(job, job.output.folder) for job in jobs
        )
        _require_same(names, held_out, its_held_out)
        if model.design.cleaning != other.design.cleaning:
            raise InputError(f"{names} clean the responses differently; give both one `cleaning`")
        # Each model is shown its own study's stimuli.
        predicted = [other.predict(run, device=report.device) for run in its_runs]
        found, channels = report.assessor.compare(model, predicted, runs, metric), model.channels
        summary["held_out"] = [asdict(entry) for entry in held_out]
    if out is None:
        return StudyResult(report.output.folder, results.outcome(found) | summary, None, found.maps)
    return _write(report, overwrite, summary, found, channels, None)


def _require_same(names: str, first: Sequence[RunEntry], second: Sequence[RunEntry]) -> None:
    if [entry.recording for entry in first] != [entry.recording for entry in second]:
        raise InputError(
            f"{names} are not scored on the same recordings; give both the same responses, in one "
            "order, with one mask and one `held_out`"
        )


def runs_to_score(job: Job, path: PathLike) -> tuple[Model, list[Run], list[RunEntry]]:
    model, summary = results.open_model(path)
    model = job.study.with_files_here(model)
    found = find_runs(job.study)
    test = [run for run in found if run.held_out] or found
    runs, opened = history.open_entries(job.study, test, model.channels)
    history.refuse_fitted(job.study, opened, results.entries(summary, "fitted"))
    # A model that was saved from Python knows its runs only by their files.
    fitted = set() if summary else {record.response for record in model.runs}
    for run in (run for run in runs if run.response.name in fitted):
        raise InputError(f"{path} was fitted on {run.response.name}; hold out other runs")
    return model, runs, opened


def claim_output(job: Job, overwrite: bool) -> list[str]:
    if (job.output.folder / results.MODEL).exists():
        raise FileExistsError(f"{job.output.folder} holds a model; write the scores elsewhere")
    return job.claim(overwrite)


def _write(
    job: Job,
    overwrite: bool,
    summary: Mapping[str, Any],
    found: Assessment,
    channels: Channels,
    picture: Mapping[str, Any] | None,
) -> StudyResult:
    with job.output.locked(), job.output.drafting(claim_output(job, overwrite)) as draft:
        written = results.write_results(draft, summary, found, channels, picture)
    return StudyResult(job.output.folder, written, found.scores, found.maps)


def predict_files(
    model: PathLike,
    stimuli: Sequence[str],
    out: PathLike,
    options: Mapping[str, Any],
    *,
    duration: float | None = None,
    space: str | None = None,
    overwrite: bool = False,
    device: str | Device = "auto",
) -> list[Path]:
    """Write the response predicted for `stimuli`: one path, or `name=path` for feature spaces.

    A file is read as the study read its like, unless the reader's `options` say otherwise.
    """
    refuse_existing(out, overwrite)
    loaded, summary = results.open_model(model)
    read = {}
    for name, path in _by_space(stimuli, list(loaded.design.spaces)).items():
        public = type(loaded.design.spaces[name].features).__name__
        use = next((kind for kind in FEATURES if FEATURES[kind] == public), "")
        before = (summary or {}).get("stimuli", {}).get(name, {})
        settings, reader = {}, before.get("reader")
        if before.get("ending") == path.suffix.lower():
            settings = {k: v for k, v in before["options"].items() if k != "start"}
        else:
            reader = None
        if "rate" in options:
            settings.pop("tr", None)
        try:
            read[name] = Input([path], reader, settings | dict(options), "stimulus", use).read()
        except SettingError as error:
            option = error.key.rpartition(".")[2]
            raise InputError(f"{path}: --{option} {error.problem.partition(';')[0]}") from None
    predicted = loaded.predict(read, duration=duration, space=space, device=device)
    return write_stream(out, predicted, overwrite)


def _by_space(stimuli: Sequence[str], spaces: Sequence[str]) -> dict[str, Path]:
    named, shared = {}, []
    for text in stimuli:
        name, _, path = text.partition("=")
        if path and name in spaces:
            named[name] = path
        else:
            shared.append(text)
    if len(shared) > 1 or (not shared and len(named) < len(spaces)):
        raise InputError(f"give one stimulus, or NAME=FILE for each of {', '.join(spaces)}")
    return {name: Path(named.get(name) or shared[0]).expanduser() for name in spaces}
