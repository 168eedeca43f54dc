"""What the command line does with a study file, as functions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import calcarine
from calcarine.jobs import results
from calcarine.jobs.assessment import Assessment, Assessor
from calcarine.jobs.output import Output
from calcarine.jobs.placement import flatmap_settings, placement
from calcarine.jobs.report import report_fit, report_name
from calcarine.jobs.results import MODEL, StudyResult, entries, read_summary
from calcarine.reports.maps import training_scores
from calcarine.study import history
from calcarine.study.file import Study, read_study
from calcarine.study.history import RunEntry
from calcarine.study.runs import RunFiles, find_runs, split
from encoding.design import channels_of
from encoding.model import Model
from encoding.solvers.plan import Plan
from streams.devices import Device
from streams.errors import InputError
from streams.files import PathLike
from streams.progress import Progress
from streams.run import Run


@dataclass(frozen=True)
class Job:
    """A study, with where and how it is to be run."""

    study: Study
    output: Output
    device: str | Device
    memory: str | float | None
    progress: Progress | None

    @classmethod
    def of(
        cls,
        study: Study | PathLike,
        out: PathLike | None = None,
        device: str | Device | None = None,
        memory: str | float | None = None,
        progress: Progress | None = None,
    ) -> "Job":
        study = read_study(study)
        output = Output(study.output if out is None else Path(out))
        memory = study.settings.memory if memory is None else memory
        return cls(study, output, device or study.settings.device, memory, progress)

    @property
    def resources(self) -> dict[str, Any]:
        return {"device": self.device, "memory": self.memory}

    @property
    def assessor(self) -> Assessor:
        return Assessor(self.study, self.resources, self.progress)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        report = self.progress or (lambda *_: None)
        report(name, 0, 1)
        yield
        report(name, 1, 1)

    def claim(self, overwrite: bool) -> list[str]:
        """The files of an earlier output that are to be replaced."""
        folder = self.output.folder
        if not self.output.taken:
            return []
        if (summary := read_summary(folder)) is None:
            raise FileExistsError(f"{folder} exists and is no calcarine output; choose another")
        if not overwrite:
            raise FileExistsError(f"{folder} exists; choose another name, or pass --overwrite")
        return list(summary["files"])

    def open(self, found: Sequence[RunFiles]) -> "_Opened":
        """Open the runs, and make every check that does not need a fit."""
        if all(run.held_out for run in found):
            raise InputError(f"{self.study.path}: `held_out` and `exclude` leave no run to fit")
        with self.stage("Opening runs"):
            runs, opened = history.open_entries(self.study, found)
            history.refuse_repeats(self.study, opened)
            _check_alike(runs)
            picture = flatmap_settings(self.study, channels_of(runs[0].response))
        (train, test), (fitted, held_out) = split(found, runs), split(found, opened)
        return _Opened(train, test, fitted, held_out, picture)

    def fit(
        self, found: Sequence[RunFiles], overwrite: bool = False, *, partial: bool = False
    ) -> StudyResult:
        """If the runs are `partial`, statistics wait for their held-out runs."""
        replaced, runs, assessor = self.claim(overwrite), self.open(found), self.assessor
        if not partial:
            assessor.check(runs.test)
        summary: dict[str, Any] = {
            "settings": history.model_settings(self.study),
            "stimuli": history.stimulus_readers(split(found, found)[0][0]),
        }
        folds = assessor.cross_validate(runs.train) if self.study.settings.cross_validated else None
        if folds is not None:
            summary["folds"] = folds.folds
        with self.output.fitting() as steps:
            model = self.study.encoder(runs.train[0].response).fit(
                runs.train, **self.resources, checkpoint=steps, progress=self.progress
            )
        with self.stage("Scoring"):
            scored = assessor.assess(folds or model, runs.test, runs.train)
        return self._write(model, scored, runs, summary, replaced, runs.fitted)

    def previous(self) -> dict[str, Any]:
        """The summary of the fit that is to be added to."""
        folder = self.output.folder
        summary = read_summary(folder)
        if summary is None or "settings" not in summary:
            raise InputError(f"{folder} holds no fit to add to; run `calcarine fit` first")
        history.refuse_other_settings(self.study, summary["settings"], folder)
        return summary

    def update(self, found: Sequence[RunFiles]) -> StudyResult:
        summary = self.previous()
        model = self.study.with_files_here(results.open_model(self.output.folder)[0])
        fitted, (train, test) = entries(summary, "fitted"), split(found, found)
        new = list(history.new_runs(self.study, train, fitted, model.channels))
        added = [entry for _, entry in new]
        before = {entry.name: entry.stamp for entry in entries(summary, "held_out")}
        test = [files for files in test if files.complete or files.name not in before]
        same = [before.get(files.name) == history.stamp(files) for files in test]
        if not new and all(same):
            return StudyResult(self.output.folder, summary)
        runs, held_out = history.open_entries(self.study, test, model.channels)
        history.refuse_fitted(self.study, held_out, fitted)
        history.refuse_repeats(self.study, [*added, *held_out])
        picture = flatmap_settings(self.study, model.channels)
        if new:
            with self.output.fitting() as steps:
                model = model.update(
                    [run for run, _ in new],
                    **self.resources,
                    checkpoint=steps,
                    progress=self.progress,
                )
        with self.stage("Scoring"):
            scored = self.assessor.assess(model, runs)
        table = self.study.settings.statistics
        if self.study.settings.cross_validated or (table and table.partition):
            scored.findings.append(
                "Cross-validation and variance partitioning read every run, so an update leaves "
                "them out; `calcarine fit --overwrite` includes them."
            )
        kept = {key: summary[key] for key in ("settings", "stimuli")}
        opened = _Opened([], runs, fitted + added, held_out, picture)
        return self._write(model, scored, opened, kept, summary["files"], added)

    def _write(
        self,
        model: Model,
        scored: Assessment,
        runs: "_Opened",
        summary: Mapping[str, Any],
        replaced: Sequence[str],
        added: Sequence[RunEntry],
    ) -> StudyResult:
        scored.maps |= training_scores(model)
        folder = self.output.folder
        record = {
            "calcarine": calcarine.__version__,
            "study": self.study.path.name,
            "model": dict(model.info()),
            **summary,
            "fitted": [asdict(entry) for entry in runs.fitted],
            "held_out": [asdict(entry) for entry in runs.held_out],
            "placement": placement(self.study, folder),
            "report": report_name(folder, replaced),
        }
        with self.stage("Writing results"), self.output.drafting(replaced) as draft:
            model.save(draft / MODEL)
            written = results.write_results(draft, record, scored, model.channels, runs.picture)
        with self.stage("Writing the report"):
            written = report_fit(folder, written, self.study, scored, runs.picture, self.resources)
        names = [entry.name for entry in added]
        return StudyResult(folder, written, scored.scores, scored.maps, names)


@dataclass(frozen=True)
class _Opened:
    train: list[Run]
    test: list[Run]
    fitted: list[RunEntry]
    held_out: list[RunEntry]
    picture: Mapping[str, Any] | None


def _check_alike(runs: Sequence[Run]) -> None:
    """Held-out runs are first used after the fit, which is too late to find that they differ."""
    first = channels_of(runs[0].response)
    for run in runs:
        if difference := first.difference(channels_of(run.response)):
            raise InputError(f"{run} has other channels than {runs[0]}: {difference}")
        if not math.isclose(run.response.rate, runs[0].response.rate, rel_tol=1e-3):
            steps = [float(1 / each.response.rate) for each in (run, runs[0])]
            raise InputError(
                f"{run} is sampled every {steps[0]:g} s, but {runs[0]} every {steps[1]:g} s; "
                "check their `tr` or `rate`"
            )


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

    `out`, `device` and `memory` overrule the file. Finished steps are kept beside the output until
    it is complete, so that the same call carries on after any interruption.
    """
    job = Job.of(study, out, device, memory, progress)
    with job.output.locked():
        job.claim(overwrite)
        return job.fit(find_runs(job.study), overwrite)


def plan_study(
    study: Study | PathLike,
    *,
    device: str | Device | None = None,
    memory: str | float | None = None,
) -> Plan:
    """How `fit_study` would go about it. Every run is opened, and nothing is fitted or written."""
    job = Job.of(study, None, device, memory)
    runs = job.open(find_runs(job.study))
    job.assessor.check(runs.test)
    return job.study.encoder(runs.train[0].response).plan(runs.train, **job.resources)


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
        return job.update(find_runs(job.study, partial=True))
