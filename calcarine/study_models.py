"""Jobs that start from a saved model: scoring a study's runs, and predicting from files."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from calcarine import study_history as history
from calcarine import study_results as results
from calcarine.jobs import Job
from calcarine.study import Study
from calcarine.study_files import Input
from calcarine.study_kinds import FEATURES, SettingError
from calcarine.study_results import Maps, StudyResult
from calcarine.study_runs import find_runs, split
from encoding.model import Model
from encoding.scores import Scores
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
        _claim(job, overwrite)
    loaded, runs, summary = _test_runs(job, model)
    picture = results.flatmap_settings(job.study, loaded.channels) if out else None
    scores, maps = job.score(loaded, runs)
    if out is None:
        return StudyResult(Path(model), {"scores": results.figures(maps), **summary}, scores, maps)
    return _write(job, overwrite, summary, scores, maps, loaded.channels, picture)


def _test_runs(job: Job, path: PathLike) -> tuple[Model, list[Run], dict[str, Any]]:
    model, summary = results.open_model(path)
    found = find_runs(job.study)
    runs, opened = history.open_entries(job.study, split(found, found)[1] or found, model.channels)
    history.refuse_fitted(job.study, opened, results.entries(summary, "fitted"))
    # A model that was saved from Python knows its runs only by their files.
    fitted = set() if summary else {record.response for record in model.runs}
    for run in (run for run in runs if run.response.name in fitted):
        raise InputError(f"{path} was fitted on {run.response.name}; hold out other runs")
    return model, runs, {"held_out": [asdict(entry) for entry in opened]}


def _claim(job: Job, overwrite: bool) -> list[str]:
    if (job.output.folder / results.MODEL).exists():
        raise FileExistsError(f"{job.output.folder} holds a model; write the scores elsewhere")
    return job.claim(overwrite)


def _write(
    job: Job,
    overwrite: bool,
    summary: Mapping[str, Any],
    scores: Scores | None,
    maps: Maps,
    channels: Channels,
    picture: Mapping[str, Any] | None,
) -> StudyResult:
    with job.output.locked(), job.output.drafting(_claim(job, overwrite)) as draft:
        if picture:
            results.write_flatmap(draft, picture, scores, maps, channels)
        written = results.write_results(draft, summary, maps, channels)
    return StudyResult(job.output.folder, written, scores, maps)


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
