"""What a run shows: the marks of each of its stimuli, made once and only when they are needed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from encoding.holdout.marks import LOSSY, Marks, marker, of_identity, of_rows
from streams.clock import Clock
from streams.compute.work import Workspace
from streams.matrices import Matrix
from streams.run import Run, Stimuli
from streams.storage.records import storable

DECLARED = "the declared identity"


@storable("shown")
@dataclass(frozen=True, eq=False)
class Shown:
    """The marks of a run of `length` samples, by name. A name in place of marks refers to those."""

    length: int
    marks: dict[str, Marks | str]

    def of(self, name: str) -> Marks | None:
        marks = self.marks.get(name)
        return self.of(marks) if isinstance(marks, str) else marks

    @property
    def is_lossy(self) -> bool:
        return any(isinstance(each, Marks) and each.kind in LOSSY for each in self.marks.values())


class LazyShown:
    """A `Shown` to come. Made before features are computed and read after, it decodes nothing."""

    def __init__(self, length: int, markers: Mapping[str, Callable[[], Marks] | Marks | str]):
        self.length, self.markers = length, dict(markers)
        self.on_disk = False

    @classmethod
    def of(cls, run: Run, names: Iterable[str]) -> "LazyShown":
        """The stimuli that feature spaces of these `names` would get."""
        clock, names = run.response.clock, list(names)
        if isinstance(run, _MarkedRun) and run.knows(names):
            return run.shown
        shown = cls.of_stimuli(run.stimulus, clock, names)
        if run.identity is not None:
            shown.markers[DECLARED] = of_identity(run.identity, clock)
        return shown

    @classmethod
    def of_stimuli(cls, stimuli: Stimuli, clock: Clock, names: Iterable[str]) -> "LazyShown":
        first: dict[int, str] = {}
        markers: dict[str, Callable[[], Marks] | Marks | str] = {}
        for name in names:
            stimulus = stimuli.get(name) if isinstance(stimuli, Mapping) else stimuli
            if stimulus is not None:
                earlier = first.setdefault(id(stimulus), name)
                markers[name] = marker(stimulus, clock) if earlier == name else earlier
        return cls(clock.length, markers)

    @classmethod
    def of_matrices(cls, matrices: Mapping[str, Matrix]) -> "LazyShown":
        """Where there is no stimulus, but only features with a row a sample."""
        length = len(next(iter(matrices.values())))
        return cls(length, {name: partial(of_rows, each) for name, each in matrices.items()})

    @property
    def declared(self) -> Marks | None:
        marks = self.markers.get(DECLARED)
        return marks if isinstance(marks, Marks) else None

    def read(self) -> Shown:
        marks = {name: each() if callable(each) else each for name, each in self.markers.items()}
        return self.keep(Shown(self.length, marks), self.on_disk)

    def keep(self, shown: Shown, on_disk: bool = False) -> Shown:
        """Take what a worker or a checkpoint has read. If `on_disk`, it stays in their files."""
        marks = {name: m if on_disk else _in_memory(m) for name, m in shown.marks.items()}
        self.on_disk = on_disk
        self.markers = dict(marks)
        return Shown(self.length, marks)


def _in_memory(marks: Marks | str) -> Marks | str:
    if isinstance(marks, str):
        return marks
    lazy = {
        field: np.asarray(values)
        for field in ("sketches", "times", "examples", "standard")
        if not isinstance(values := getattr(marks, field), np.ndarray | None)
    }
    return replace(marks, **lazy) if lazy else marks  # type: ignore[arg-type]


class _MarkedRun(Run):
    def __init__(self, run: Run, shown: LazyShown) -> None:
        vars(self).update(vars(run))
        self.shown, self.marked = shown, (run.stimulus, run.response.clock)

    def knows(self, names: list[str]) -> bool:
        stimulus, clock = self.marked
        same = stimulus is self.stimulus and clock == self.response.clock
        return same and set(names) <= self.shown.markers.keys()


def marked(runs: Sequence[Run], names: Iterable[str]) -> list[Run]:
    """Private copies of the runs, which remember their marks from one fit or score to the next."""
    names = list(names)
    return [_MarkedRun(run, LazyShown.of(run, names)) for run in runs]


def read_on_workers(shown: Iterable[LazyShown | None], work: Workspace) -> None:
    """On a cluster, have the workers make the marks that are still to come."""
    if work.client is not None:
        waiting = [each for each in shown if each and any(map(callable, each.markers.values()))]
        found = work.run("Looking for repeats", LazyShown.read, [(each,) for each in waiting])
        for each, marks in zip(waiting, found, strict=True):
            each.keep(marks)
