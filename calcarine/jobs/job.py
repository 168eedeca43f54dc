"""A study, with the resources to run it and the checks that every job on it makes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from calcarine.jobs import results
from calcarine.jobs.output import Output
from calcarine.jobs.statistics import Assessor
from calcarine.study import history
from calcarine.study.file import Study, read_study
from calcarine.study.finding import find_runs
from calcarine.study.history import RunEntry
from calcarine.study.runs import RunFiles, split
from calcarine.study.spikes import SpikeFiles
from encoding.design.recipe import channels_of
from encoding.model import Model
from encoding.scorer import Scorer, refuse_seen_stimuli
from streams.compute.devices import Device, resolve_device
from streams.compute.progress import Progress
from streams.compute.spool import spooling
from streams.errors import InputError
from streams.run import Run
from streams.storage.files import PathLike
from streams.stream import Stream


@dataclass(frozen=True)
class Opened:
    train: list[Run]
    test: list[Run]
    fitted: list[RunEntry]
    held_out: list[RunEntry]


@dataclass(frozen=True)
class Job:
    """A study, with where and how it is to be run. `output` is its fit's folder."""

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

    def open(self, found: Sequence[RunFiles], spikes: SpikeFiles | None = None) -> Opened:
        """Open the runs, and refuse those that do not belong in one fit."""
        if all(run.held_out for run in found):
            raise InputError(f"{self.study.path}: `held_out` and `exclude` leave no run to fit")
        with self.stage("Opening runs"):
            runs, opened = history.open_entries(self.study, found, spikes=spikes)
            history.refuse_repeats(self.study, opened)
            _check_alike(runs)
        return Opened(*split(found, runs), *split(found, opened))

    def check(self, runs: Opened) -> None:
        """Refuse now what scoring the held-out runs would refuse only after the fit."""
        self.assessor.check(runs.test)
        scored = runs.train if self.study.settings.cross_validated else runs.test
        refuse_seen_stimuli(self.study.features(), scored)
        # Frames of another size may or may not give the same features, and it costs to find out.
        if not set(map(_layout, runs.test)) <= set(map(_layout, runs.train)):
            encoder, device = self.study.encoder(runs.train[0].response), resolve_device("cpu")
            encoder.design(runs.train, device).inputs(runs.test, device, first=len(runs.train))

    def open_model(self, path: PathLike) -> tuple[Model, dict[str, Any] | None]:
        """With its summary. Arrays that would take much of the budget stay in their files."""
        with spooling(self.memory):
            return results.open_model(path)

    def previous(self) -> dict[str, Any]:
        """The summary of the fit that is to be added to."""
        folder = self.output.folder
        summary = results.read_summary(folder)
        if summary is None or "settings" not in summary:
            raise InputError(f"{folder} holds no fit to add to; run `calcarine fit` first")
        history.refuse_other_settings(
            self.study, summary, folder, lambda: self.open_model(folder)[0]
        )
        return summary

    def following(self, path: PathLike) -> "Job":
        """This job, reading runs as the fit of the model at `path` did."""
        return replace(self, study=history.following(self.study, results.summary_of(path)))

    def to_score(self, path: PathLike) -> tuple[Model, list[Run], list[RunEntry]]:
        """A saved model, with the held-out runs, or all the runs if none are held out."""
        model, summary = self.open_model(path)
        model = self.study.with_files_here(model)
        found = find_runs(self.study)
        test = [run for run in found if run.held_out] or found
        runs, opened = history.open_entries(
            history.following(self.study, summary), test, model.channels
        )
        history.refuse_fitted(self.study, opened, history.entries(summary, "fitted"))
        # A model that was saved from Python has no summary, and knows its runs by their samples or,
        # failing that, by their files.
        Scorer.of(model).refuse_fitted(runs, "it cannot be scored; hold out other runs")
        named = set() if summary else {each.response for each in model.runs if not each.stretches}
        if fitted := [run for run in runs if run.response.name in named]:
            raise InputError(f"{path} was fitted on {fitted[0].response.name}; hold out other runs")
        return model, runs, opened


def _layout(run: Run) -> tuple[Any, ...]:
    assert isinstance(run.stimulus, dict)
    return tuple(each.shape[1:] for each in run.stimulus.values() if isinstance(each, Stream))


def _check_alike(runs: Sequence[Run]) -> None:
    """Held-out runs are first used after the fit, which is too late to find that they differ."""
    first = channels_of(runs[0].response)
    for run in runs:
        if difference := first.difference(channels_of(run.response)):
            raise InputError(
                f"{run} has other channels than {runs[0]}: {difference}. One model needs the same "
                "channels in every run: give one `mask` or one list of `units`, or write a study "
                "for each set of channels"
            )
        if not math.isclose(run.response.rate, runs[0].response.rate, rel_tol=1e-3):
            steps = [float(1 / each.response.rate) for each in (run, runs[0])]
            raise InputError(
                f"{run} is sampled every {steps[0]:g} s, but {runs[0]} every {steps[1]:g} s; "
                "check their `tr` or `rate`"
            )
