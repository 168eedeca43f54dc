"""Jobs that decode a study's held-out runs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from calcarine.jobs.job import Job
from calcarine.jobs.results import Destination, mark_of
from calcarine.study.finding import find_runs
from calcarine.study.history import RunEntry, listed
from calcarine.study.runs import open_runs
from decoding.decoder import Decoder
from decoding.likelihood.identification import Identification
from decoding.prior.library import Prior
from decoding.prior.screen import Screen
from encoding.model import Model
from streams.compute.stages import JobPlan, Stage, plan
from streams.errors import InputError
from streams.io.tables.writer import write_frame
from streams.run import Run
from streams.storage.files import PathLike


def require_held_out(job: Job) -> None:
    if len({run.held_out for run in find_runs(job.study)}) < 2:
        raise InputError(
            f"{job.study.path}: decoding needs runs to decode and others to learn from; "
            "list some of its runs in `held_out`, or cut one recording into `parts`"
        )


def open_held_out(job: Job, path: PathLike) -> tuple[Model, list[Run], list[RunEntry]]:
    require_held_out(job)
    return job.to_score(path)


def _training_runs(job: Job, model: Model) -> list[Run]:
    found = [run for run in find_runs(job.study) if not run.held_out]
    return open_runs(job.study, found, model.channels)


def fit_decoder(job: Job, model: Model, channels: int) -> Decoder:
    """On the study's runs that are not held out."""
    decoder = Decoder(model, channels, device=job.device)
    return decoder.fit(_training_runs(job, model), memory=job.memory, progress=job.progress)


def plan_decoding(job: Job, path: PathLike, channels: int, prior: Prior | None = None) -> JobPlan:
    """Of calibrating the decoder and, to reconstruct, of indexing a `prior`."""
    model, stages = open_held_out(job, path)[0], list[Stage]()
    if prior is not None:
        _require_pictures(model, path)
        stages += plan(prior.index, model, device=job.device).stages
    runs = _training_runs(job.following(path), model)
    found = plan(Decoder(model, channels, device=job.device).fit, runs, memory=job.memory)
    return JobPlan([*found.stages, *stages], found.workers)


def _require_pictures(model: Model, path: PathLike) -> None:
    if not Screen.of(model).pictures:  # refused before any wait, as a model of events is
        raise InputError(
            f"{path} was not fitted on pictures, so there is no movie to write; use `calcarine "
            "decode`, or `Decoder.reconstruct` with a prior of Streams"
        )


def identify_study(
    job: Job, path: PathLike, channels: int, tolerance: float, destination: Destination
) -> dict[str, Any]:
    model, runs, entries = open_held_out(job, path)
    decoder = fit_decoder(job.following(path), model, channels)
    with job.stage("Identifying"):
        found = decoder.identify(runs, tolerance)
    figures = {
        "accuracy": found.accuracy,
        "chance": found.chance,
        "tolerance": tolerance,
        "candidates": found.n_candidates,
        "samples": len(found.rank),
        "channels": len(decoder.channels),
    }
    return destination.deliver(
        lambda draft: write_identification(draft, found, entries),
        figures,
        held_out=listed(entries),
        marks=[mark_of(model)],
    )


def write_identification(folder: Path, found: Identification, entries: list[RunEntry]) -> None:
    write_frame(folder / "ranks.tsv", found.table.assign(run=[entries[k].name for k in found.run]))
    found.plot().savefig(folder / "identification.png")


def reconstruct_study(
    job: Job,
    path: PathLike,
    channels: int,
    settings: Mapping[str, Any],
    gif: bool,
    destination: Destination,
) -> dict[str, Any]:
    """`settings` are arguments of `Decoder.reconstruct`."""
    model, runs, entries = open_held_out(job, path)
    _require_pictures(model, path)
    decoder = fit_decoder(job.following(path), model, channels)
    figures: dict[str, Any] = {}

    def write(draft: Path) -> None:
        for number, (run, entry) in enumerate(zip(runs, entries, strict=True), 1):
            found = decoder.reconstruct(run, **settings, progress=job.progress)
            scores, stem = found.score(), draft / f"held-out-{number}"
            found.save(stem.with_suffix(".gif" if gif else ".mp4"))
            found.save(stem.with_suffix(".png"), title=entry.name)
            write_frame(stem.with_suffix(".tsv"), found.table)
            figures[stem.name] = {"name": entry.name, **scores.summary()}
            figures[stem.name]["excluded_clips"] = len(found.excluded)

    return destination.deliver(write, figures, held_out=listed(entries), marks=[mark_of(model)])
