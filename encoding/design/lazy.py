"""The lagged design a block at a time, after one first pass over the runs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band, design_rows, reach_of
from encoding.design.baselines import group_means
from encoding.design.observation import spread, spread_origins, whole_lengths
from encoding.design.plan import Plan
from encoding.design.recording import Recording
from encoding.design.resources import Resources
from encoding.design.scaling import all_scaled, column_factors, feature_statistics
from encoding.design.survey import FAULTS, find_faults, survey_runs, where_observed, with_copies
from encoding.design.task import Task
from encoding.holdout import format_1
from encoding.holdout.folds import Folds, by_run, lone_folds
from encoding.holdout.showings import Showings
from encoding.holdout.spread import never_recurs
from streams.compute.algebra import zeroed
from streams.compute.devices import HOST, Array, Device
from streams.compute.work import Workspace
from streams.errors import InputError
from streams.sources import spans

_COUNTED = 2**18


@dataclass(frozen=True, eq=False)
class LazyDesign:
    """X = lagged(features − centres) / scales and its targets Y, read by consecutive rows.

    A sample is named by its run and its place in the run. Blocks include invalid samples, which
    `cells` and `observed` mark. Y has a column for each target without a fault. The design can be
    an argument of a step, wherever that runs.

    Attributes
    ----------
    cells : For each run, each sample's cell in `folds`, or −1 if it is invalid.
    folds : Those with something to train and to test on.
    origins : Where, among all samples, each one's stimulus is first shown. None with given folds.
    identities : The first release's hashes of the runs, if its fit is being continued.
    dtype : The features' own precision, and at least float32.
    plan : What the regressor's `plan_design` gave.
    work : Runs steps, with `work.map(stage, function, {name: arguments})`.
    name, scaled : The regressor's, and whether it `scales_features`.
    """

    bands: list[Band]
    recordings: list[Recording]
    cells: list[NDArray[np.integer]]
    folds: Folds
    faults: NDArray[np.int8]
    centres: list[NDArray[np.float64]]
    scales: list[NDArray[np.float64]]
    origins: NDArray[np.intp] | None
    identities: list[format_1.Identities | None]
    dtype: np.dtype[Any]
    task: Task
    plan: Plan
    work: Workspace
    name: str
    scaled: bool

    @classmethod
    def survey(
        cls,
        task: Task,
        plan: Plan,
        work: Workspace,
        name: str,
        scaled: bool,
        tests_all: bool = False,
    ) -> "LazyDesign":
        """Read the runs for their means, faults and folds.

        For counts, or if it `tests_all` targets, a run that alone has some is cut into blocks.
        """
        bands, earlier, origins = task.bands, task.earlier, None
        inputs = with_copies(work, task.inputs, plan)
        surveyed = all_scaled(bands) if scaled else bands
        added, shown = survey_runs(
            work, inputs, surveyed, task.folds is None, task.resources.device
        )
        if task.folds is None and not earlier.identities:
            inputs, added = where_observed(work, inputs, added, surveyed, task.resources.device)
            task = replace(task, inputs=inputs) if any(each.piece for each in added) else task
        recordings, identities = earlier.recordings + added, earlier.identities
        lengths, span = whole_lengths(recordings), max(b.n_lags for b in bands) - 1
        if task.folds is not None:
            labels, folds = [task.folds[0]], task.folds[1]
        else:
            if identities:
                identities = identities + [format_1.identify(i.features, bands) for i in inputs]
                origins = format_1.origins(identities, lengths)
            elif never_recurs([*earlier.shown, *shown], work):
                origins = np.arange(sum(lengths), dtype=np.min_scalar_type(-sum(lengths)))
            else:
                origins = Showings([*earlier.shown, *shown], reach_of(bands)).origins()
            divide = partial(by_run, lengths, origins, span)
            labels, folds = divide(format_1=bool(identities))  # type: ignore[assignment]
            cuts = (tests_all or inputs[0].kind == "counts") and not identities
            if cuts and (lone := _lone(recordings, labels)):
                labels, folds = divide(blocked=lone)  # type: ignore[assignment]
            if any(each.piece for each in recordings):
                labels, origins = spread(labels, recordings), spread_origins(origins, recordings)
        faults = find_faults(recordings)
        if (count := sum(each.count for each in recordings)) < 2:
            raise InputError(f"cross-validation needs more data than {count} sample")
        pairs = zip(recordings, labels, strict=True)
        cells = [own if r.valid is None else np.where(r.valid, own, -1) for r, own in pairs]
        parts = (own[slice(*span)] for own in cells for span in spans(0, len(own), _COUNTED))
        used = np.concatenate([np.flatnonzero(np.bincount(part + 1)[1:]) for part in parts])
        folds = folds.among(used)
        centres, scales, _ = feature_statistics(bands, recordings, fit_intercept=True)
        bands, centres, scales = earlier.scaling or (bands, centres, scales)
        found = (bands, recordings, cells, folds, faults, centres, scales, origins, identities)
        return cls(*found, task.dtype, task, plan, work, name, scaled)

    def __getstate__(self) -> dict[str, Any]:
        """A worker gets the data and the device, but not the means to give out more work."""
        resources = Resources(self.resources.device, self.resources.budget)
        return vars(self) | {"task": Task((), self.bands, resources), "work": Workspace()}

    def only_run(self, run: int) -> "LazyDesign":
        """With that run as run 0, for a step that reads its X and need be sent nothing else."""
        return replace(self, recordings=[self.recordings[run]], cells=[], origins=None)

    def only_added(self) -> "LazyDesign":
        """Without the task's earlier runs. A target that all the others lack has a fault."""
        first = len(self.task.earlier.recordings)
        assert self.origins is not None
        origins = self.origins[sum(map(len, self.cells[:first])) :]
        _, firsts, which = np.unique(origins, return_index=True, return_inverse=True)
        faults = self.faults.copy()
        lacking = np.flatnonzero(faults == 0)[~self.present[first:].any(axis=0)]
        faults[lacking] = FAULTS.index("absent from every run")
        recordings, cells = self.recordings[first:], self.cells[first:]
        return replace(
            self, recordings=recordings, cells=cells, origins=firsts[which], faults=faults
        )

    def without_absent(self) -> "LazyDesign":
        """With a fault for each target that some run lacks."""
        faults = self.faults.copy()
        faults[np.flatnonzero(faults == 0)[~self.present.all(axis=0)]] = FAULTS.index("not finite")
        return replace(self, faults=faults)

    @property
    def resources(self) -> Resources:
        return self.task.resources

    @cached_property
    def groups(self) -> NDArray[np.intp]:
        """A number for each run's baseline."""
        return np.unique([each.group for each in self.recordings], return_inverse=True)[1]

    @property
    def shape(self) -> tuple[int, int]:
        """Valid samples, and columns."""
        return sum(r.count for r in self.recordings), sum(band.size for band in self.bands)

    @property
    def factors(self) -> NDArray[np.float64]:
        """What each lagged column is multiplied by."""
        return column_factors(self.bands, self.scales, np.ones(len(self.bands)))

    @cached_property
    def present(self) -> NDArray[np.bool_]:
        """(runs, targets): whether a target was recorded in a run."""
        absent = np.array([each.response.summary.absent for each in self.recordings])
        return np.asarray(~absent[:, self.faults == 0])

    @cached_property
    def _levels(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Each run's mean, and how many samples it comes from, both (runs, targets)."""
        levels = np.array([each.response.level()[self.faults == 0] for each in self.recordings])
        return levels, self.present * np.array([[each.count] for each in self.recordings], float)

    @cached_property
    def level(self) -> NDArray[np.float64]:
        """Each target's mean over all runs, which `targets` leaves out and a fit must add back."""
        levels, counts = self._levels
        return np.asarray((levels * counts).sum(axis=0) / counts.sum(axis=0))

    @cached_property
    def _offsets(self) -> NDArray[np.float64]:
        levels, counts = self._levels
        return np.asarray((levels - group_means(levels, counts, self.groups)) * self.present)

    def blocks(self, rows: int) -> Iterator[tuple[int, int, int]]:
        """(run, start, stop), covering every run in order."""
        for run, each in enumerate(self.recordings):
            yield from ((run, start, stop) for start, stop in spans(0, each.length, rows))

    def windows(self, run: int, start: int, stop: int, dtype: Any = None) -> list[Array]:
        """Each band's scaled window on the samples, on the device, as `Band.window` defines it."""
        device, dtype = self.resources.device, dtype or self.dtype
        windows = self.recordings[run].windows(self.bands, start, stop, device, dtype, self.centres)
        for index, scale in enumerate(self.scales):
            if np.any(scale != 1):
                windows[index] *= device.put(1 / scale, dtype)
        return windows

    def rows(self, run: int, start: int, stop: int, dtype: Any = None) -> Array:
        """X, (samples, columns), on the device."""
        return design_rows(self.bands, self.windows(run, start, stop, dtype), self.resources.device)

    def observed(
        self, run: int, start: int, stop: int, which: slice | NDArray[np.intp] = slice(None)
    ) -> NDArray[np.bool_]:
        """(samples, targets): which values of `targets` count."""
        return np.outer(self.cells[run][start:stop] >= 0, self.present[run, which])

    def targets(
        self,
        run: int,
        start: int,
        stop: int,
        dtype: Any = None,
        which: slice | NDArray[np.intp] = slice(None),
        device: Device = HOST,
    ) -> Array:
        """Y, (samples, targets), cleaned and about its baseline. Zero where it is not observed.

        It is NumPy's, unless a `device` is given.
        """
        dtype, columns = dtype or self.dtype, np.flatnonzero(self.faults == 0)[which]
        span = slice(columns[0], columns[-1] + 1)
        values = self.recordings[run].response.read(start, stop, span, dtype, device)
        if len(columns) < values.shape[1]:
            values = device.xp.take(values, device.put(columns - columns[0]), axis=1)
        values += device.put(self._offsets[run, which], dtype)
        values = zeroed(values, self.cells[run][start:stop] < 0, device)
        return zeroed(values, ~self.present[run, which], device, axis=1)

    def whole_run(self, run: int) -> tuple[NDArray[Any], NDArray[np.float64]]:
        """X and Y at a run's valid samples, on the host, both less its drift and confounds.

        Unlike `targets`, Y is at each target's `level`.
        """
        each = self.recordings[run]
        rows = each.design(self.bands, 0, each.length, Device(), self.dtype)[each.flags()]
        projected = each.response.nuisance is not None
        rows += -rows.mean(axis=0) if projected else each.feature_level(self.bands, self.centres)
        targets = self.targets(run, 0, each.length, np.float64)[each.flags()]
        return rows * self.factors.astype(self.dtype), targets + self.level


def _lone(recordings: list[Recording], cells: list[NDArray[np.integer]]) -> list[int]:
    """The folds that must be cut into blocks, as some unit is in hardly any other."""
    present = ~np.array([each.response.summary.absent for each in recordings])
    return [] if present.all() else lone_folds(spread(cells, recordings), present)
