"""The lagged design a block at a time, for regressors other than ridge."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band, design_rows
from encoding.design.recording import Inputs, Recording
from encoding.design.resources import Resources
from encoding.design.scaling import all_scaled, feature_statistics
from encoding.design.survey import default_folds, find_faults, survey_runs, with_copies
from encoding.holdout.folds import Folds
from encoding.solvers.ridge.engine import GivenFolds
from encoding.solvers.ridge.problem import Penalties, Problem
from streams.compute.devices import Array
from streams.compute.work import Workspace
from streams.errors import InputError
from streams.sources import spans

# Features that are slow to read again are kept if they take no more of the budget than this.
_KEPT_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class LazyDesign:
    """X = lagged(features − centres) / scales and its targets Y, read by consecutive rows.

    A sample is named by its run and its place in the run. Blocks include invalid samples, which
    `cells` and `observed` mark. Y has a column for each target without a fault.
    """

    problem: Problem
    cells: list[NDArray[np.integer]]
    """For each run, each sample's cell in `folds`, or −1 if it is invalid."""
    faults: NDArray[np.int8]
    resources: Resources
    origins: NDArray[np.intp] | None
    """Where, among all samples, each one's stimulus is first shown. None if folds were given."""

    @classmethod
    def survey(
        cls,
        inputs: Sequence[Inputs],
        bands: list[Band],
        resources: Resources,
        folds: GivenFolds | None = None,
    ) -> "LazyDesign":
        """Read the runs for their means, faults and folds. Without `folds`, runs are held out."""
        work = Workspace(progress=resources.progress)
        matrices = [matrix for each in inputs for matrix in (*each.features, each.response)]
        size = sum(len(matrix) * matrix.shape[1] * matrix.dtype.itemsize for matrix in matrices)
        inputs = with_copies(work, inputs, size < _KEPT_SHARE * resources.budget, False, False)
        recordings, shown = survey_runs(work, inputs, all_scaled(bands), find_repeats=folds is None)
        if folds is None:
            labels, chosen, origins = default_folds(shown, bands)
        else:
            labels, chosen, origins = [folds[0]], folds[1], None
        count = sum(each.count for each in recordings)
        if count < 2:
            raise InputError(f"a fit needs more data than {count} sample")
        cells = [
            np.where(r.flags(), label, -1) for r, label in zip(recordings, labels, strict=True)
        ]
        chosen = chosen.among(np.concatenate([np.unique(each[each >= 0]) for each in cells]))
        centres, scales, _ = feature_statistics(bands, recordings, fit_intercept=True)
        dtype = np.result_type(np.float32, *(matrix.dtype for matrix in inputs[0].features))
        runs = list(range(len(recordings)))
        problem = Problem(
            bands,
            recordings,
            runs,
            chosen,
            Penalties(),
            centres,
            scales,
            dtype,
            resources.device,
            False,
        )
        return cls(problem, cells, find_faults(recordings), resources, origins)

    @property
    def bands(self) -> list[Band]:
        return self.problem.bands

    @property
    def recordings(self) -> list[Recording]:
        return self.problem.recordings

    @property
    def folds(self) -> Folds:
        """Those with something to train and to test on."""
        return self.problem.folds

    @property
    def groups(self) -> NDArray[np.intp]:
        """A number for each run's baseline."""
        return self.problem.groups

    @property
    def dtype(self) -> np.dtype[Any]:
        """The features' own precision, and at least float32."""
        return self.problem.dtype

    @property
    def shape(self) -> tuple[int, int]:
        """Valid samples, and columns."""
        return sum(each.count for each in self.recordings), self.problem.size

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
        together = self.groups == self.groups[:, None]
        baselines = together @ (levels * counts) / np.maximum(together @ counts, 1)
        return np.asarray((levels - baselines) * self.present)

    def blocks(self, rows: int) -> Iterator[tuple[int, int, int]]:
        """(run, start, stop), covering every run in order."""
        for run, each in enumerate(self.recordings):
            yield from ((run, start, stop) for start, stop in spans(0, each.length, rows))

    def windows(self, run: int, start: int, stop: int, dtype: Any = None) -> list[Array]:
        """Each band's scaled window on the samples, on the device, as `Band.window` defines it."""
        device, dtype = self.resources.device, dtype or self.dtype
        windows = self.recordings[run].windows(
            self.bands, start, stop, device, dtype, self.problem.centres
        )
        for index, scale in enumerate(self.problem.scales):
            if np.any(scale != 1):
                windows[index] *= device.put(1 / scale, dtype)
        return windows

    def rows(self, run: int, start: int, stop: int, dtype: Any = None) -> Array:
        """X, (samples, columns), on the device."""
        return design_rows(self.bands, self.windows(run, start, stop, dtype), self.resources.device)

    def observed(
        self, run: int, start: int, stop: int, which: slice = slice(None)
    ) -> NDArray[np.bool_]:
        """(samples, targets): which values of `targets` count."""
        return np.outer(self.cells[run][start:stop] >= 0, self.present[run, which])

    def targets(
        self, run: int, start: int, stop: int, dtype: Any = None, which: slice = slice(None)
    ) -> NDArray[Any]:
        """Y, (samples, targets), cleaned and about its baseline. Zero where it is not observed."""
        dtype, columns = dtype or self.dtype, np.flatnonzero(self.faults == 0)[which]
        span = slice(columns[0], columns[-1] + 1)
        values = self.recordings[run].response.read(start, stop, span, dtype)
        values = values[:, columns - columns[0]] + self._offsets[run, which].astype(dtype)
        return np.where(self.observed(run, start, stop, which), values, 0)
