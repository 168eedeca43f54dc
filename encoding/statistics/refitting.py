"""Fitting one encoder several times, with its features computed once.

Each fit is a step. On a cluster a worker makes a whole one, unless that would leave most workers
idle. The fits then take turns, and the workers share each one's own steps.
"""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from encoding.design.extraction import extraction_stages
from encoding.design.plan import Plan
from encoding.design.recipe import Design, stimulus_for
from encoding.design.recording import Inputs
from encoding.design.resources import Checkpoint, IfNeeded, Resources
from encoding.design.task import Task
from encoding.encoder import Encoder, contracted, setting_of
from encoding.features.base import Stimulus, WrappedSpace
from encoding.features.function.traits import known_by
from encoding.holdout.shown import LazyShown, marked, read_on_workers
from encoding.model import Model
from encoding.solvers.contract import Fit
from encoding.solvers.driver import takes_long, work_name
from encoding.solvers.parts import TaskPart, fit_parts, plan_parts
from streams.clock import Clock
from streams.compute.crew import alone
from streams.compute.devices import Device
from streams.compute.progress import Progress
from streams.compute.spool import spooling
from streams.compute.stages import JobPlan, Stage
from streams.compute.work import Workspace, on_cluster
from streams.io.arrays import read_array
from streams.matrices import Flattened
from streams.run import Run
from streams.sources import ArraySource
from streams.storage.cache import compute_cached
from streams.storage.fingerprints import fingerprint
from streams.stream import Stream

T = TypeVar("T")
# One fit makes about half the use of several workers that fits side by side do.
_MOST_WORKERS_A_FIT = 2


@dataclass(frozen=True, eq=False)
class _Remembered(WrappedSpace):
    """A feature space that keeps its results on disk for as long as it learns nothing new.

    Without `work`, it keeps only what it is told to `remember`.
    """

    work: Workspace | None
    known: dict[tuple[int, Clock], tuple[Stimulus, Stream]] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return _recalled, (self.space, list(self.known.values()), [c for _, c in self.known])

    def learn(self, stimuli: Sequence[Stimulus]) -> Any:
        learnt = self.space.learn(stimuli)
        return self if learnt is self.space else learnt

    def on_clock(self, stimulus: Stimulus, clock: Clock, device: Device) -> Stream:
        if self.work is not None:
            self.remember([(stimulus, clock)], device, self.work)
        known = self.known.get((id(stimulus), clock))
        return known[1] if known else self.space.on_clock(stimulus, clock, device)

    def remember(
        self, wanted: Sequence[tuple[Stimulus, Clock]], device: Device, work: Workspace
    ) -> None:
        new = {(id(stimulus), clock): stimulus for stimulus, clock in wanted}
        for key in new.keys() & self.known.keys():
            del new[key]
        streams = {key: self.space.on_clock(each, key[1], device) for key, each in new.items()}
        computed = [
            key for key, each in streams.items() if not isinstance(each.source, ArraySource)
        ]
        named = {str(at): Flattened(streams[key]) for at, key in enumerate(computed)}
        files = work.copy("Computing features", named) if named else []
        for key, file in zip(computed, files, strict=True):
            # Not a map, which stays open: macOS lets a process open only 256 files.
            stored = read_array(file.path, streams[key].rate).source
            stored.name = streams[key].name
            streams[key] = replace(streams[key], source=stored)
        self.known.update({key: (new[key], stream) for key, stream in streams.items()})


def _recalled(space: Any, known: list[tuple[Stimulus, Stream]], clocks: list[Clock]) -> _Remembered:
    pairs = zip(known, clocks, strict=True)
    return _Remembered(space, None, {(id(each[0]), clock): each for each, clock in pairs})


def checked_encoder(encoder: Encoder) -> Encoder:
    if not isinstance(encoder, Encoder):
        raise TypeError(f"expected an Encoder to fit, not a {type(encoder).__name__}")
    return encoder


def for_refitting(encoder: Encoder, eager: bool = True) -> Encoder:
    """A copy whose fits share their features. If `eager`, each is kept when first asked for."""
    shared, work = copy(encoder), Workspace().on_scratch() if eager else None
    shared.features = {
        name: space if space.costly else _Remembered(space, work)  # costly ones are cached
        for name, space in encoder.features.items()
    }
    return shared


@dataclass(frozen=True, eq=False)
class Refitting:
    """An encoder and its runs, as the steps that fit them need them.

    Attributes
    ----------
    design : What all the `runs` lead to.
    test : More runs, which are only predicted.
    asked, memory : The user's device and budget.
    resources : What those are where the steps run.
    """

    encoder: Encoder
    design: Design
    runs: list[Run]
    test: list[Run]
    asked: str | Device | None
    memory: str | float | None
    resources: Resources
    _files: list[Workspace] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        encoder: Encoder,
        runs: Sequence[Run],
        test: Sequence[Run],
        device: str | Device | None,
        memory: str | float | None,
        checkpoint: Checkpoint = False,
        progress: Progress | None = None,
        planning: bool = False,
    ) -> "Refitting":
        """With the features and the marks made, unless it is only for `planning`."""
        work = on_cluster(progress)
        named = device or setting_of(encoder, "device") or "auto"
        budget = setting_of(encoder, "memory") if memory is None else memory
        resources = Resources.on(work, named, budget, checkpoint)
        encoder = for_refitting(encoder, eager=work.client is None and not planning)
        runs, test = (marked(each, encoder.features) for each in (runs, test))
        design = encoder.design(runs, resources.device, planning=planning)
        refitting = cls(encoder, design, runs, test, device, memory, resources)
        if not planning:
            refitting._compute(work)
        return refitting

    def __getstate__(self) -> dict[str, Any]:
        resources = Resources(self.device, self.resources.budget)
        return vars(self) | {"resources": resources, "_files": []}

    @property
    def device(self) -> Device:
        return self.resources.device

    def inputs(self, runs: Sequence[Run]) -> list[Inputs]:
        return self.design.inputs(runs, self.device)

    def _compute(self, work: Workspace) -> None:
        runs = self.runs + self.test
        compute_cached((matrix for each in self.inputs(runs) for matrix in each.features), work)
        if work.client is None:
            return
        self._files.append(files := work.on_scratch())
        for name, space in self.design.feature_spaces.items():
            if isinstance(space, _Remembered):
                wanted = [(stimulus_for(name, r.stimulus), r.response.clock) for r in runs]
                space.remember(wanted, self.device, files)
        if self.design.tracks_repeats:
            read_on_workers((LazyShown.of(run, self.design.spaces) for run in runs), work)

    def fit(self, encoder: Encoder, runs: list[Run], checkpoint: Checkpoint) -> Model:
        return encoder.fit(runs, device=self.asked, memory=self.memory, checkpoint=checkpoint)

    def task(self, runs: list[Run], spaces: Sequence[str] | None = None) -> Task:
        """Of a fit on some `runs`, with all the feature spaces or some."""
        kept = {name: self.design.spaces[name] for name in spaces or self.design.spaces}
        design = replace(self.design, spaces=kept)
        inputs = design.inputs(runs, self.device)
        return Task(inputs, design.bands, self.resources, updatable=True, rate=design.rate)

    def is_design_of(self, runs: list[Run]) -> bool:
        """Whether some `runs` lead to the same feature spaces, lags and cleaning as all do."""

        def traits(design: Design) -> Any:
            bands = [(b.first, b.last, b.basis, b.scaling, b.floor) for b in design.bands]
            return fingerprint(bands, design.cleaning)

        # Had any feature been made of the response, its lags would now differ.
        own = self.encoder.design(runs, self.device, vetted=True)
        pairs = zip(own.feature_spaces.values(), self.design.feature_spaces.values(), strict=True)
        return traits(own) == traits(self.design) and all(
            a is b or fingerprint(known_by(_unwrapped(a))) == fingerprint(known_by(_unwrapped(b)))
            for a, b in pairs
        )

    def plan_shared(self, parts: Sequence[TaskPart]) -> Plan | None:
        """Of fits that share their work, if these can."""
        if self.encoder.nonlinearity:  # each needs its own held-out predictions
            return None
        return plan_parts(contracted(self.encoder), self.task(self.runs), parts)

    def fit_shared(self, work: Workspace, parts: Sequence[TaskPart]) -> Sequence[Fit] | None:
        if self.encoder.nonlinearity:
            return None
        return fit_parts(contracted(self.encoder), self.task(self.runs), parts, work)

    def job_plan(self, *stages: Stage) -> JobPlan:
        """The features, and then the `stages`."""
        work = self.resources.work
        features = extraction_stages(self.design, self.runs + self.test, self.device, work)
        return JobPlan([*features, *stages], work.workers)

    def stage(
        self, name: str, fits: Sequence[Plan], parts: Sequence[TaskPart], disk: int = 0
    ) -> Stage:
        """Of some `fits`, or those `parts` together, which write `disk` bytes besides their own."""
        if shared := self.plan_shared(parts):
            note = f"{len(parts)} fits that share their work ({shared.solver})"
            return Stage(name, None, shared.seconds, shared.memory, disk + shared.disk, note)
        work = self.resources.work
        side_by_side = work.workers <= _MOST_WORKERS_A_FIT * len(fits)
        own = max(each.disk * each.spills for each in fits)
        chunks = max(each.chunks for each in fits)
        return Stage(
            name,
            len(fits) if side_by_side else None,
            sum(each.seconds_at(fits[0].pace) for each in fits),
            max(each.memory for each in fits),
            disk + chunks + own * (min(work.workers, len(fits)) if side_by_side else 1),
            f"{len(fits)} fits ({', '.join(dict.fromkeys(each.solver for each in fits))})",
        )

    @contextmanager
    def workspace(self, largest: Plan, fits: int, *settings: Any) -> Iterator[Workspace]:
        """For so many `fits`. The `settings` are all else that their steps depend on."""
        encoder, runs = self.encoder, self.runs + self.test

        def name() -> str:
            spaces = [(key, known_by(_unwrapped(each))) for key, each in encoder.features.items()]
            given = [encoder.lags, encoder.cleaning, encoder.standardize, encoder.repeats]
            given.append(encoder.nonlinearity)
            found = [(str(run.labels), run.response.kind, run.response.rate) for run in runs]
            recipe = [spaces, given, found, len(self.runs), self.design.bands, settings]
            return work_name(contracted(encoder), self.inputs(runs), self.resources, recipe)

        long = takes_long(fits * largest.operations, self.device)
        resources = self.resources
        if isinstance(resources.checkpoint, IfNeeded) and not long:
            resources = replace(resources, checkpoint=False)
        with resources.workspace(name, long, spills=True) as work:
            yield work

    def map(
        self, work: Workspace, stage: str, function: Callable[..., T], steps: Mapping[str, Any]
    ) -> list[T]:
        """`function(step, checkpoint)` for each, where the last is for its own fit's steps."""
        root = work.folder
        assert root is not None
        if work.workers > _MOST_WORKERS_A_FIT * len(steps):
            work = replace(work, client=None)
        given = self.resources.checkpoint
        own = {name: root / f"fitting-{name}" for name in steps}
        checkpoints: dict[str, Checkpoint] = dict.fromkeys(steps, given and None)
        if given is not None and not isinstance(given, bool):
            checkpoints = {name: IfNeeded(folder) for name, folder in own.items()}
        calls = {
            name: (function, step, checkpoints[name], own[name], self.memory)
            for name, step in steps.items()
        }
        return work.map(stage, _refit, calls)


def _refit(
    function: Callable[..., T], step: Any, checkpoint: Checkpoint, folder: Path, memory: Any
) -> T:
    with alone(), spooling(memory):
        result = function(step, checkpoint)
    shutil.rmtree(folder, ignore_errors=True)
    return result


def _unwrapped(space: Any) -> Any:
    return space.space if isinstance(space, _Remembered) else space
