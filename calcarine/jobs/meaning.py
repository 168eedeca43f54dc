"""Jobs that decode meaning from a study's held-out runs: categories, passages and words."""

from collections.abc import Collection, Mapping
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calcarine.jobs.decoding import require_held_out, write_identification
from calcarine.jobs.job import Job
from calcarine.jobs.results import Destination
from calcarine.study.finding import find_runs
from calcarine.study.history import RunEntry, listed
from calcarine.study.kinds import WORD_SPACES
from decoding.backward.model import BackwardModel
from decoding.categories.decoder import decode_categories
from decoding.retrieval.passages import retrieve_passages
from decoding.retrieval.words import retrieve_words
from encoding.lags import Lags
from streams.errors import InputError
from streams.io.tables.writer import write_frame
from streams.run import Run


@dataclass(frozen=True)
class _SpaceRuns:
    """A study's runs with one feature space's stimulus, and that space's settings."""

    train: list[Run]
    test: list[Run]
    entries: list[RunEntry]
    settings: dict[str, Any]

    @classmethod
    def of(cls, job: Job, name: str | None, kinds: Collection[str]) -> "_SpaceRuns":
        study = job.study
        suited = [space for space in study.settings.features if study.kind(space) in kinds]
        if not suited:
            raise InputError(f"{study.path} has no feature space of the kind {' or '.join(kinds)}")
        if name not in suited and (name or len(suited) > 1):
            raise InputError(f"{study.path}: choose among {', '.join(suited)} with --features")
        name = name or suited[0]
        require_held_out(job)
        runs = job.open(find_runs(study))
        lags = (study.lags() or {}).get(name)
        settings = {
            "features": study.space(name),
            # A decoder needs a weight for each lag, so a basis gives way to the default.
            "lags": Lags(lags.first, lags.last) if isinstance(lags, Lags) else None,
            "cleaning": study.encoder(runs.train[0].response).cleaning,
            "device": job.device,
        }
        train, test = ([_with_only(run, name) for run in part] for part in (runs.train, runs.test))
        return cls(train, test, runs.held_out, settings)


def _with_only(run: Run, name: str) -> Run:
    assert isinstance(run.stimulus, Mapping)
    narrowed = copy(run)
    narrowed.stimulus = run.stimulus[name]
    return narrowed


def decode_study_categories(
    job: Job,
    name: str | None,
    channels: int | None,
    permutations: int,
    destination: Destination,
) -> dict[str, Any]:
    task = _SpaceRuns.of(job, name, ("categories", "events"))
    with job.stage("Fitting and scoring the decoder"):
        found = decode_categories(
            task.train,
            task.test,
            **task.settings,
            n_channels=channels,
            n_permutations=permutations,
            memory=job.memory,
        )
    scored = int(found.table["auc"].count())
    figures = {
        "mean_auc": found.mean_auc if scored else None,  # JSON has no NaN
        "chance": 0.5,
        "categories": len(found.names),
        "scored": scored,
        "significant": int(found.significant().sum()),
        "lags": found.decoder.info()["lags"],
    }

    def write(draft: Path) -> None:
        found.write(draft / "categories.tsv")
        found.decoder.save(draft / "decoder")
        if scored:
            found.plot().savefig(draft / "timeline.png")

    return destination.deliver(write, figures, held_out=listed(task.entries))


def retrieve_study(
    job: Job, name: str | None, seconds: float, destination: Destination
) -> dict[str, Any]:
    task = _SpaceRuns.of(job, name, WORD_SPACES)
    with job.stage("Fitting the decoder"):
        decoder = BackwardModel(**task.settings).fit(task.train, memory=job.memory)
    with job.stage("Retrieving"):
        passages = retrieve_passages(decoder, task.test, seconds)
        words = retrieve_words(decoder, task.test)
    figures = {
        "lags": decoder.info()["lags"],
        "passages": {
            "accuracy": passages.accuracy,
            "chance": passages.chance,
            "candidates": passages.n_candidates,
        },
        "words": {
            "percentile": words.percentile,
            "chance": words.chance_percentile,
            "p": words.p,
            "candidates": words.n_candidates,
        },
    }

    def write(draft: Path) -> None:
        write_identification(draft, passages, task.entries)
        table = words.table.assign(run=[task.entries[run].name for run in words.run])
        write_frame(draft / "words.tsv", table)
        decoder.save(draft / "decoder")

    return destination.deliver(write, figures, held_out=listed(task.entries))
