"""What the command line does with a study file, as functions."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import calcarine
from calcarine import study_history as history
from calcarine import study_results as results
from calcarine.study import Study, read_study
from calcarine.study_history import RunEntry
from calcarine.study_output import Output
from calcarine.study_results import MODEL, Maps, StudyResult, entries, read_summary
from calcarine.study_runs import RunFiles, find_runs, open_runs, require_training, split
from encoding.design import channels_of
from encoding.model import Model
from encoding.scores import Scores
from encoding.solvers.plan import Plan
from encoding.solvers.solution import Solution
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

    def report(self, stage: str, done: int) -> None:
        if self.progress:
            self.progress(stage, done, 1)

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

    def fit(self, found: Sequence[RunFiles], overwrite: bool = False) -> StudyResult:
        replaced = self.claim(overwrite)
        require_training(self.study, found)
        self.report("Opening runs", 0)
        runs, opened = history.open_entries(self.study, found)
        history.refuse_repeats(self.study, opened)
        (train, test), (fitted, held_out) = split(found, runs), split(found, opened)
        check_alike(runs)
        picture = results.flatmap_settings(self.study, channels_of(train[0].response))
        self.report("Opening runs", 1)
        with self.output.fitting() as steps:
            encoder = self.study.encoder(train[0].response)
            model = encoder.fit(train, **self.resources, checkpoint=steps, progress=self.progress)
        first = split(found, found)[0][0]
        readers = {
            name: {
                "reader": each.kind,
                "ending": each.paths[0].suffix.lower(),
                "options": each.options,
            }
            for name, each in first.stimuli.items()
        }
        record = {"fitted": fitted, "held_out": held_out}
        summary = {"settings": history.model_settings(self.study), "stimuli": readers}
        return self._finish(model, test, record, summary, picture, replaced, fitted)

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
        model, _ = results.open_model(self.output.folder)
        fitted, (train, test) = entries(summary, "fitted"), split(found, found)
        new = list(history.new_runs(self.study, train, fitted, model.channels))
        added = [entry for _, entry in new]
        scored = {entry.name: entry for entry in entries(summary, "held_out")}
        test = [files for files in test if files.complete or files.name not in scored]
        same = [f.name in scored and scored[f.name].stamp == history.stamp(f) for f in test]
        if not new and all(same):
            return StudyResult(self.output.folder, summary)
        runs, held_out = history.open_entries(self.study, test, model.channels)
        history.refuse_fitted(self.study, held_out, fitted)
        history.refuse_repeats(self.study, [*added, *held_out])
        picture = results.flatmap_settings(self.study, model.channels)
        if new:
            with self.output.fitting() as steps:
                model = model.update(
                    [run for run, _ in new],
                    **self.resources,
                    checkpoint=steps,
                    progress=self.progress,
                )
        record = {"fitted": fitted + added, "held_out": held_out}
        kept = {key: summary[key] for key in ("settings", "stimuli")}
        return self._finish(model, runs, record, kept, picture, summary["files"], added)

    def score(self, model: Model, runs: Sequence[Run]) -> tuple[Scores | None, Maps]:
        if not runs:
            return None, {}
        self.report("Scoring", 0)
        scores = model.score(runs, **self.resources)
        self.report("Scoring", 1)
        parts = {f"r2_{name}": values for name, values in scores.r2_by_space.items()}
        return scores, {"r": scores.r, "r2": scores.r2, **parts}

    def _finish(
        self,
        model: Model,
        test: Sequence[Run],
        runs: Mapping[str, list[RunEntry]],
        summary: Mapping[str, Any],
        picture: Mapping[str, Any] | None,
        replaced: Sequence[str],
        added: Sequence[RunEntry],
    ) -> StudyResult:
        scores, maps = self.score(model, test)
        if isinstance(model.solution, Solution):
            maps["cv_r2"] = model.cv_r2
        self.report("Writing results", 0)
        with self.output.drafting(replaced) as draft:
            model.save(draft / MODEL)
            if picture:
                results.write_flatmap(draft, picture, scores, maps, model.channels)
            record = {
                "calcarine": calcarine.__version__,
                "study": self.study.path.name,
                "model": dict(model.info()),
                **summary,
                **{key: [asdict(entry) for entry in each] for key, each in runs.items()},
            }
            written = results.write_results(draft, record, maps, model.channels)
        self.report("Writing results", 1)
        return StudyResult(self.output.folder, written, scores, maps, [e.name for e in added])


def check_alike(runs: Sequence[Run]) -> None:
    """Held-out runs are first used after the fit, which is too late to find that they differ."""
    first = channels_of(runs[0].response)
    for run in runs:
        if difference := first.difference(channels_of(run.response)):
            raise InputError(f"{run} has other channels than {runs[0]}: {difference}")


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
    found = find_runs(job.study)
    require_training(job.study, found)
    runs = open_runs(job.study, found)
    check_alike(runs)
    train, _ = split(found, runs)
    results.flatmap_settings(job.study, channels_of(train[0].response))
    return job.study.encoder(train[0].response).plan(train, **job.resources)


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
