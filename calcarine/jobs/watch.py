"""Adding runs to a model as they are finished."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from time import monotonic, sleep

from calcarine.jobs.fitting import fit, update
from calcarine.jobs.job import Job
from calcarine.jobs.output import BusyError
from calcarine.jobs.results import StudyResult
from calcarine.study import history
from calcarine.study.file import Study
from calcarine.study.finding import find_runs
from calcarine.study.runs import RunFiles, open_runs
from streams.compute.devices import Device
from streams.compute.progress import Progress
from streams.errors import InputError
from streams.storage.files import PathLike
from streams.stream import Stream


@dataclass(frozen=True)
class Skipped:
    """A run that cannot be used. It is tried again when its files change."""

    name: str
    reason: str


def watch_study(
    study: Study | PathLike,
    *,
    out: PathLike | None = None,
    interval: float = 10.0,
    settle: float = 30.0,
    checks: int | None = None,
    device: str | Device | None = None,
    memory: str | float | None = None,
    progress: Progress | None = None,
) -> Iterator[StudyResult | Skipped]:
    """Look for new runs every `interval` seconds, `checks` times or for ever. Yields the news.

    A run counts once all its files exist, have not changed for `settle` seconds and between two
    looks, and read to their ends. With no model yet, the first runs are fitted afresh.
    """
    watcher = _Watcher(Job.of(study, out, device, memory, progress), settle)
    opened = watcher.job.study
    if opened.regressor_kind == "kernel_ridge" and not opened.regressor().n_centers:
        raise InputError(
            f"{opened.path}: an exact kernel_ridge takes no more runs; set its n_centers below the "
            "first runs' number of samples, or use `calcarine fit` once the runs are there"
        )
    for check in itertools.islice(itertools.count(), checks):
        if check:
            sleep(interval)
        try:
            with watcher.job.output.locked():
                events = watcher.check()
        except BusyError:
            continue
        yield from events


class _Watcher:
    def __init__(self, job: Job, settle: float) -> None:
        self.job, self.settle = job, settle
        self.since: dict[str, tuple[str, float]] = {}
        """Each run's stamp, and when it was first seen."""
        self.judged: dict[str, tuple[str, bool]] = {}
        """The stamp at which each run was tried, and whether it could be used."""
        self.listing_fault: str | None = None

    def check(self) -> list[StudyResult | Skipped]:
        summary = self.job.previous() if self.job.output.taken else None
        try:
            found = find_runs(self.job.study, partial=True)
        except InputError as error:
            if not self.since and self.listing_fault is None:
                raise  # from the start, it is more likely the study file than a passing state
            told, self.listing_fault = self.listing_fault == str(error), str(error)
            return [] if told else [Skipped("every new run", str(error))]
        self.listing_fault = ""
        known = {
            e.name: e.stamp for key in ("fitted", "held_out") for e in history.entries(summary, key)
        }
        stamps = {files.name: self._settled_stamp(files) for files in found}
        events: list[StudyResult | Skipped] = []
        fresh, held_out = [], []
        for files in found:
            stamp = stamps[files.name]
            if files.held_out and files.name in known and stamp is None and files.complete:
                return []  # a run that is being scored on has not settled
            if stamp is None:
                continue
            if stamp == known.get(files.name) or self.judged.get(files.name) == (stamp, True):
                held_out += [files] * files.held_out
            elif self.judged.get(files.name) != (stamp, False):
                fresh.append(files)
        if self._can_start(fresh):
            self._add(
                [files for files in fresh if self._reads_whole(files, events)], held_out, events
            )
        return events

    def _can_start(self, runs: Sequence[RunFiles]) -> bool:
        """Held-out runs wait until there is a model."""
        return any(self.job.output.taken or not files.held_out for files in runs)

    def _settled_stamp(self, files: RunFiles) -> str | None:
        try:
            stamp = history.stamp(files) if files.complete else None
        except FileNotFoundError:
            stamp = None
        before, since = self.since.pop(files.name, (None, 0.0))
        if stamp is not None:
            self.since[files.name] = (stamp, since if stamp == before else monotonic())
        return stamp if stamp == before and monotonic() - since >= self.settle else None

    def _judge(self, files: RunFiles, usable: bool) -> None:
        self.judged[files.name] = (self.since[files.name][0], usable)

    def _reads_whole(self, files: RunFiles, events: list[StudyResult | Skipped]) -> bool:
        try:
            (run,) = open_runs(self.job.study, [files])
            assert isinstance(run.stimulus, dict)
            for stream in {run.response, *run.stimulus.values()}:
                for _ in stream.blocks() if isinstance(stream, Stream) else ():
                    pass
        except (InputError, FileNotFoundError, PermissionError) as error:
            self._judge(files, False)
            events.append(Skipped(files.name, str(error)))
            return False
        return True

    def _add(
        self,
        runs: Sequence[RunFiles],
        held_out: list[RunFiles],
        events: list[StudyResult | Skipped],
    ) -> None:
        """All at once if that works, or else one by one, so that a fault stops only its run."""
        if not self._can_start(runs):
            return
        job, found = self.job, [*runs, *held_out]
        try:
            result = update(job, found) if job.output.taken else fit(job, found, partial=True)
        except (InputError, FileNotFoundError) as error:
            if isinstance(error, MemoryError):
                raise
            if len(runs) == 1:
                self._judge(runs[0], False)
                events.append(Skipped(runs[0].name, str(error)))
            for files in sorted(runs, key=lambda each: each.held_out) if len(runs) > 1 else ():
                self._add([files], held_out, events)
            return
        for files in runs:
            self._judge(files, True)
            held_out += [files] * files.held_out
        if result.maps or result.added:
            events.append(result)
