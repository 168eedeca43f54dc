"""What a fit was made from, so that a later job knows which runs are new and what has changed."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from calcarine.study.file import Study
from calcarine.study.kinds import PATHS, REGRESSORS, TIME_FILES, maker
from calcarine.study.runs import RunFiles, open_runs
from calcarine.study.spikes import SpikeFiles
from encoding.model import Model
from streams.channels import Channels
from streams.ephys.frames import SETTLE
from streams.errors import InputError
from streams.run import Run
from streams.sources import SlicedSource
from streams.storage.fingerprints import file_stamp, fingerprint, known_hashes, outwait_tick


@dataclass(frozen=True)
class RunEntry:
    """Only its stamps depend on where the study's folder is."""

    name: str
    recording: str
    """A hash of the response, by which it is known under any name."""
    content: str
    """A hash of all that the fit took from the run."""
    stamp: str
    hashes: dict[str, str] = field(default_factory=dict)
    """Those of its files, by their stamps, so that touching one has no other read again."""

    @classmethod
    def of(cls, files: RunFiles, run: Run, stamped: str, each_file: list[str]) -> "RunEntry":
        assert isinstance(run.stimulus, Mapping)
        stimuli = {name: each.fingerprint() for name, each in sorted(run.stimulus.items())}
        source, clock = run.response.source, run.response.clock
        while isinstance(source, SlicedSource):
            source = source.parent
        recording = source.fingerprint()
        if files.part:
            recording = fingerprint(recording, files.part)
        rest = (clock.rate, clock.start, clock.length, run.valid, run.confounds)
        content = fingerprint(recording, stimuli, rest, run.labels.get("day"))
        return cls(files.name, str(recording), content, stamped, known_hashes(each_file))


def entries(summary: Mapping[str, Any] | None, key: str) -> list[RunEntry]:
    """A fit's "fitted" or "held_out" runs."""
    return [RunEntry(**entry) for entry in (summary or {}).get(key, [])]


def listed(runs: Sequence[RunEntry]) -> list[dict[str, str]]:
    """The inverse of `entries`."""
    return [asdict(entry) for entry in runs]


def following(study: Study, summary: Mapping[str, Any] | None) -> Study:
    """`study`, reading runs as the fit did. A fit that does not give its `settle` had the least."""
    return replace(study, fitted_settle=summary.get("settle", SETTLE)) if summary else study


def stamp(run: RunFiles) -> str:
    """Sizes, times and settings, which tell without reading it that a run has not changed."""
    options = [_portable(each.options) for each in (run.response, *run.stimuli.values())]
    nuisance = run.nuisance.model_dump(exclude={"path"})
    settings = repr((options, nuisance, run.censor, run.trim, run.labels.get("day")))
    return fingerprint([file_stamp(path) for path in run.all_read()], settings)


def open_entries(
    study: Study,
    found: Sequence[RunFiles],
    like: Channels | None = None,
    spikes: SpikeFiles | None = None,
) -> tuple[list[Run], list[RunEntry]]:
    # First, so that a change while reading shows later.
    stamps = [stamp(files) for files in found]
    each_file = [[file_stamp(path) for path in files.files if path.is_file()] for files in found]
    outwait_tick(path for files in found for path in files.all_read())
    runs = open_runs(study, found, like, spikes)
    return runs, [RunEntry.of(*each) for each in zip(found, runs, stamps, each_file, strict=True)]


def refuse_repeats(study: Study, entries: Sequence[RunEntry]) -> None:
    first: dict[str, RunEntry] = {}
    for entry in entries:
        if (other := first.setdefault(entry.recording, entry)) is not entry:
            raise InputError(
                f"{study.path}: {other.name} and {entry.name} hold the same recording, which "
                "would make the scores too good; remove one, or name it in `exclude`"
            )


def refuse_fitted(study: Study, entries: Sequence[RunEntry], fitted: Sequence[RunEntry]) -> None:
    known = {entry.recording: entry.name for entry in fitted}
    if reused := [entry for entry in entries if entry.recording in known]:
        entry = reused[0]
        raise InputError(
            f"{study.path}: {entry.name} cannot be scored, as the model was fitted on that "
            f"recording ({known[entry.recording]}); hold out other runs"
        )


def new_runs(
    study: Study, found: Sequence[RunFiles], fitted: Sequence[RunEntry], like: Channels
) -> tuple[list[tuple[Run, RunEntry]], list[RunEntry]]:
    """Those of `found` that are not among `fitted`, and `fitted` with the stamps that it has now.

    An old run is opened only if it was touched.
    """
    by_name = {entry.name: entry for entry in fitted}
    by_recording = {entry.recording: entry for entry in fitted}
    new = []
    for files in found:
        old = by_name.get(files.name)
        if old and (not files.complete or stamp(files) == old.stamp):
            continue
        (run,), (entry,) = open_entries(study, [files], like)
        old = by_recording.get(entry.recording, old)
        if old is None:
            new.append((run, entry))
        elif old.content != entry.content:
            raise InputError(
                f"{study.path}: {files.name} ({run.response.name}) is in the model as {old.name}, "
                "but its files or settings have changed since; fit again with --overwrite, or "
                "give a new recording a new run number"
            )
        elif old.name == entry.name:
            by_name[old.name] = entry
    return new, [by_name[entry.name] for entry in fitted]


def _portable(options: Mapping[str, Any]) -> dict[str, Any]:
    """Without paths. What their files hold is checked as channels, and as the runs' content."""
    paths = ("mask", *TIME_FILES)
    return {
        k: v for k, v in sorted(options.items()) if k not in paths or isinstance(v, int | float)
    }


def model_settings(study: Study) -> dict[str, Any]:
    """All that must stay the same for new runs to be treated as the old ones were, by key."""
    settings, lags = study.settings, study.lags() or {}
    record: dict[str, Any] = {
        "features": list(settings.features),
        "regressor": REGRESSORS[study.regressor_kind],
        "parts": settings.parts,
        "standardize": settings.standardize,
        "repeats": settings.repeats,
        "nonlinearity": settings.nonlinearity or None,
        "identity": settings.identity and (settings.identity.label or settings.identity.column),
        "censor": sorted(set(settings.censor)),
    }
    tables = {
        "regressor": settings.regressor.options,
        "cleaning": settings.cleaning.model_dump(exclude_unset=True),
        "stimulus": _portable(settings.stimulus.options),
        "response": _portable(settings.response.options),
    }
    if settings.confounds:
        tables["confounds"] = settings.confounds.model_dump(exclude_defaults=True)
        record["confounds"] = bool(tables["confounds"].pop("path", None)) or None
    if settings.bids:
        tables["bids"] = settings.bids.model_dump(exclude={"fmriprep", "raw", "sessions"})
    for name, space in study.features().items():
        record[f"features.{name}"] = repr(space)
        if (kind := study.kind(name)) in PATHS:  # as written, so that the folder may move
            record[f"features.{name}"] = {"kind": kind, **settings.features[name].options}
            record[f"features.{name}"].pop("shared_images", None)  # it changes no fit
        record[f"features.{name}.lags"] = vars(lags[name]) if lags else None
        if own := settings.features[name].stimulus:
            tables[f"features.{name}.stimulus"] = _portable(own.options)
    record |= {f"{table}.{k}": v for table, values in tables.items() for k, v in values.items()}
    if record.get("cleaning.drift", 0) is None:
        record["cleaning.drift"] = False
    return {key: value for key, value in record.items() if value is not None}


def stimulus_readers(run: RunFiles) -> dict[str, Any]:
    """How each feature space's stimulus was read, so that a new one can be read alike."""
    return {
        name: {"reader": each.kind, "ending": each.paths[0].suffix.lower(), "options": each.options}
        for name, each in run.stimuli.items()
    }


def _plain(record: Mapping[str, Any]) -> dict[str, Any]:
    """As it would be read back from a summary."""
    return dict(json.loads(json.dumps(record, default=str)))


def refuse_other_settings(
    study: Study, summary: Mapping[str, Any], folder: Path, model: Callable[[], Model]
) -> None:
    """The fit's `model` is opened only if there seems to be a difference."""
    now, then = _plain(model_settings(study)), summary["settings"]
    if study.settings.regressor.kind is None and now["regressor"] == "GaussianReadout":
        # A network's default used to be ridge, and such a model carries on as it was fitted.
        now["regressor"] = then["regressor"] if "RidgeCV" in then["regressor"] else now["regressor"]
    if now != then:  # a default may be spelt out on one side only
        known = inspect.signature(maker(REGRESSORS, study.regressor_kind)).parameters.values()
        usual = _plain({f"regressor.{each.name}": each.default for each in known})
        usual["response.settle"] = following(study, summary).usual_settle
        usual["response.time_axis"] = 0
        lags = {f"features.{k}.lags": vars(v.lags) for k, v in model().design.spaces.items()}
        spelt = _plain({key: value for key, value in lags.items() if key in now})
        now, then = {**usual, **now}, {**usual, **spelt, **then}
    if changed := [key for key in {**now, **then} if now.get(key) != then.get(key)]:
        key = changed[0]
        here, there = ("not set" if each.get(key) is None else each[key] for each in (now, then))
        raise InputError(
            f"{study.path}: `{key}` is {here}, but the model in {folder} was "
            f"fitted with it {there}; change it back, or fit again"
        )
