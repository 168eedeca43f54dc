"""Finding a study's runs among its files."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from calcarine.study.file import Study
from calcarine.study.inputs import Input
from calcarine.study.kinds import TIME_FILES, SettingError, advice
from calcarine.study.patterns import Pattern, fill, subject_fields
from calcarine.study.runs import RunFiles
from calcarine.study.schema import ConfoundsTable, FileTable, RunTable
from streams.errors import InputError
from streams.io.bids import runs as bids
from streams.io.bids.files import BidsRun, Label, NoRunsError, find_bids, label_of
from streams.io.identities import read_identity
from streams.storage.files import path_from
from streams.subjects import RELABEL, first_clash, names_subjects, subject_of


def find_runs(study: Study, *, partial: bool = False) -> list[RunFiles]:
    """The runs in order. Unless some may be gone or yet to come, each one named must be there."""
    finder, settings = _Finder(study), study.settings
    with study.blamed():
        try:
            runs = list(finder.from_bids(partial) if settings.bids else finder.from_tables())
        except NoRunsError:
            if partial:
                return []
            raise
        if settings.parts:
            runs = [part for run in runs for part in _parts(run, settings.parts)]
        excluded = _selected(runs, settings.exclude, "exclude", insist=False)
        runs = [run for run in runs if run not in excluded]
        _refuse_pooling(study, runs)
        selectors = [] if settings.cross_validated else settings.held_out
        held_out = _selected(runs, selectors, "held_out", insist=not partial)
        names = [run.name for run in runs]
        if twice := [name for at, name in enumerate(names) if name in names[:at]]:
            raise SettingError("runs", f"has {twice[0]} twice; give each run its own file or `run`")
        return [replace(run, held_out=run.held_out or run in held_out) for run in runs]


def _refuse_pooling(study: Study, runs: Sequence[RunFiles]) -> None:
    subjects = (subject_of(run.labels, str(run.response.paths[0])) for run in runs)
    if clash := first_clash(zip((f"({run.name})" for run in runs), subjects, strict=True)):
        raise InputError(
            f"{study.path}: {clash}, and one model is of one brain; write a study for each "
            f"subject, with the subject in its paths or the others in `exclude`. {RELABEL}"
        )


def _with_subject(
    labels: dict[str, Label], responses: Iterable[FileTable | None]
) -> dict[str, Label]:
    """`labels`, with a `subject` if one that has another name stands for it in the path."""
    fields = [f for each in responses if each for text in each.path for f in subject_fields(text)]
    if not fields or fields[-1] not in labels or any(map(names_subjects, labels)):
        return labels
    return {"subject": labels[fields[-1]], **labels}


def _parts(run: RunFiles, count: int) -> Iterator[RunFiles]:
    if "part" in run.labels:
        raise SettingError("parts", "adds the label `part`, which the runs have already")
    for number in range(1, count + 1):
        labels = {**run.labels, "part": number}
        name = f"{run.name}, part {number}" if run.labels else _name(labels)
        yield replace(run, name=name, labels=labels, part=(number, count))


def _selected(
    runs: list[RunFiles], selectors: list[dict[str, list[Label]]], key: str, *, insist: bool
) -> list[RunFiles]:
    chosen: list[RunFiles] = []
    known = list(dict.fromkeys(label for run in runs for label in run.labels))
    for selector in selectors if runs else ():
        matching = runs
        for label, values in selector.items():
            label = label or ("run" if "run" in known or not known else known[-1])
            if label not in known:
                raise SettingError(
                    f"{key}.{label}", f"is no label of a run; {advice(label, known)}"
                )
            present = list(dict.fromkeys(run.labels.get(label) for run in matching))
            wanted = [label_of(value) for value in values]
            missing = [value for value in wanted if value not in present]
            if mistyped := [value for value in missing if insist or _mistyped(value, present)]:
                choices = ", ".join(str(each) for each in present if each is not None)
                raise SettingError(
                    key, f"names {label} {mistyped[0]}, but there are only {choices}"
                )
            matching = [run for run in matching if run.labels.get(label) in wanted]
        chosen += matching
    return chosen


def _mistyped(value: Label, present: Sequence[Label | None]) -> bool:
    """A run that is excluded may have been deleted, but then its label looks like the others."""
    names = [each.casefold() for each in present if isinstance(each, str)]
    return isinstance(value, str) and value.casefold() in names


def _name(labels: Mapping[str, Label]) -> str:
    return ", ".join(f"{key} {value}" for key, value in sorted(labels.items()))


def _tables(name: str, shared: FileTable, key: str, own: FileTable) -> dict[str, FileTable | None]:
    return {name: shared, f"{key}{name}": own} if key else {name: shared}


class _Finder:
    def __init__(self, study: Study) -> None:
        self.study, self.settings = study, study.settings
        self._patterns: dict[str, Pattern] = {}

    def pattern(self, text: str) -> Pattern:
        return self._patterns.setdefault(text, Pattern(self.study.path.parent, text))

    def path(self, text: str, labels: Mapping[str, Label], key: str) -> Path:
        pattern = self.pattern(text)
        if unknown := [field for field in pattern.fields if field not in labels]:
            field = unknown[0]
            raise SettingError(key, f"has {{{field}}}, which is no label; {advice(field, labels)}")
        return pattern.path(labels)

    def input(
        self,
        tables: Mapping[str, FileTable | None],
        labels: Mapping[str, Label],
        use: str,
        default: Sequence[Path] = (),
    ) -> Input:
        """From tables by their keys, of which each adds to or overrules those before it."""
        given = {key: table for key, table in tables.items() if table and table.model_fields_set}
        paths, reader, options = list(default), None, dict[str, Any]()
        for table in given.values():
            reader, options = table.reader or reader, options | table.options
        for key, table in [(key, table) for key, table in given.items() if table.path][-1:]:
            paths = [self.path(text, labels, key) for text in table.path]
        if not paths:
            raise SettingError(f"{list(tables)[-1]}.path", "is missing")
        for key in ("key", "times", "sorting"):
            if isinstance(options.get(key), str):
                options[key] = fill(options[key], labels)
        for key in TIME_FILES:
            if isinstance(times := options.get(key), str):
                options[key] = self.path(times, labels, f"response.{key}")
        if isinstance(mask := options.get("mask"), str):
            options["mask"] = self.study.resolve(mask)
        elif isinstance(mask, list):
            options["mask"] = [self.study.resolve(str(each)) for each in mask]
        with_options = [key for key, table in given.items() if table.options]
        return Input(paths, reader, options, (with_options or [next(iter(tables))])[-1], use)

    def run(
        self,
        labels: dict[str, Label],
        table: RunTable,
        key: str,
        known: BidsRun | None = None,
    ) -> RunFiles:
        """`key` is the place of the run's own `table`, which is empty for one that was found."""
        settings, stimuli = self.settings, {}
        for name, space in settings.features.items():
            tables = _tables("stimulus", settings.stimulus, key, table.stimulus)
            own = {f"features.{name}.stimulus": space.stimulus}
            own[f"{key}stimuli.{name}"] = table.stimuli.get(name)
            # A space that names its own file inherits no settings from the [stimulus] table.
            own = {place: each for place, each in own.items() if each}
            merged = own if any(each and each.path for each in own.values()) else tables | own
            events = [known.events] if known and known.events else []
            if known and not events and not any(each and each.path for each in merged.values()):
                raise SettingError("bids.raw", "is missing: the folder that holds the events")
            stimuli[name] = self.input(merged, labels, self.study.kind(name), events)
        sources = _tables("response", settings.response, key, table.response)
        response = self.input(sources, labels, "response", known.bold if known else ())
        chosen = [
            t.model_dump(exclude_unset=True) for t in (settings.confounds, table.confounds) if t
        ]
        nuisance = ConfoundsTable(**{k: v for each in chosen for k, v in each.items()})
        confounds = known.confounds if known else None
        if nuisance.path:
            confounds = self.path(nuisance.path, labels, "confounds")
        elif chosen and not known:
            raise SettingError(f"{key}confounds.path", "is missing")
        return RunFiles(
            _name(labels),
            _with_subject(labels, sources.values()),
            response,
            stimuli,
            confounds,
            nuisance,
            sorted({*settings.censor, *table.censor}),
            settings.trim if table.trim is None else table.trim,
            table.held_out,
            identity=self.identity(labels),
        )

    def identity(self, labels: Mapping[str, Label]) -> Input | str | None:
        table = self.settings.identity
        if table is None:
            return None
        if table.label is not None:
            if table.label not in labels:
                raise SettingError("identity", f"is no label; {advice(table.label, labels)}")
            return str(labels[table.label])
        path = self.path(str(table.path), labels, "identity")
        options = {"column": table.column, "onsets": table.onsets}
        return Input([path], "array", options, "identity", function=read_identity)

    def from_tables(self) -> Iterator[RunFiles]:
        for number, table in enumerate(self.settings.runs, 1):
            given = {**table.labels, "day": table.day, "run": table.run}
            labels = {key: label_of(value) for key, value in given.items() if value is not None}
            run = self.run({"run": number} | labels, table, f"runs[{number}].")
            if "run" not in labels:  # its place in the list can change, so it goes by its file
                file = path_from(self.study.path.parent, run.response.files[-1])
                key = run.response.options.get("key")
                run = replace(run, name=file + (f" [{key}]" if key else ""))
            yield run
        if self.settings.runs:
            return
        pattern = self.pattern(self.settings.response.path[0])
        # One file of spikes may span several runs, each with its own frame times.
        for key in TIME_FILES:
            times = self.pattern(str(self.settings.response.options.get(key, "")))
            pattern = times if set(times.fields) > set(pattern.fields) else pattern
        if not pattern.matches:
            raise NoRunsError(
                f"{self.study.path}: `response` matches no file: {pattern.folder / pattern.text}"
            )
        for values in pattern.matches:
            run = self.run(dict(zip(pattern.fields, values, strict=True)), RunTable(), "")
            yield run if values else replace(run, name=pattern.text)

    def from_bids(self, partial: bool) -> Iterator[RunFiles]:
        table = self.settings.bids
        assert table is not None
        for known in find_bids(
            self.study.resolve(table.fmriprep),
            table.subject,
            table.task,
            space=table.space,
            sessions=table.sessions,
            raw=self.study.resolve(table.raw) if table.raw else None,
            entities=table.entities,
            all_sessions=not partial,
        ):
            run = self.run(known.labels, RunTable(), "", known)
            yield replace(
                run,
                response=replace(run.response, function=bids.read_preprocessed),
                brain_mask=None if "mask" in run.response.options else known.mask,
                sidecar=known.sidecar,
            )
