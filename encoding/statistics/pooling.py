"""One prediction of each run, from the rows that each fold of a cross-validation held out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.model import Model
from streams.compute.devices import Device
from streams.matrices import Flattened, LazyMatrix, Matrix, Values
from streams.run import Run
from streams.sources import spans

_PROBES, _PROBE_ROWS = 16, 48
_COUNTED = 2**16


def prediction_scale(model: Model, runs: Sequence[Run], device: Device) -> Values:
    """(2, channels): of its predictions of stretches from all the runs. No response is read."""
    starts = np.cumsum([0, *(len(run.response) for run in runs)])
    counts, means, variances = [], [], []
    for place in np.unique(np.arange(_PROBES) * starts[-1] // _PROBES).tolist():
        run = int(np.searchsorted(starts, place, "right")) - 1
        predicted = Flattened(model.predict(runs[run], fill_gaps=True, device=device))
        first = place - starts[run]
        block = predicted[first : first + _PROBE_ROWS]
        counts.append(len(block))
        means.append(block.mean(axis=0, dtype=np.float64))
        variances.append(block.var(axis=0, dtype=np.float64))
    level = np.average(means, axis=0, weights=counts)
    variance = np.average(np.add(variances, (means - level) ** 2), axis=0, weights=counts)
    # What is left of a constant is rounding.
    varies = variance > (np.finfo(block.dtype).eps * level) ** 2
    return np.array([level, np.sqrt(variance * varies)])


@dataclass(frozen=True, eq=False)
class OneScale:
    """Brings each fold's predictions to the folds' mean level and spread.

    Folds choose penalties decades apart, so the least shrunk would otherwise decide a pooled r.
    And those are the folds whose held-out part agrees least with the rest, which lowers it.
    """

    levels: Values
    spreads: Values

    def __call__(self, rows: NDArray[Any], fold: int, columns: slice) -> NDArray[Any]:
        levels, spreads = self.levels[:, columns], np.nan_to_num(self.spreads[:, columns])
        gain = spreads.mean(axis=0) / np.where(spreads[fold] > 0, spreads[fold], np.inf)
        return np.asarray((rows - levels[fold]) * gain + np.nan_to_num(levels).mean(axis=0))


class ChosenRows(LazyMatrix):
    """Some rows of a matrix, in rising order."""

    def __init__(self, matrix: Matrix, rows: NDArray[np.intp]) -> None:
        self.matrix, self.rows = matrix, rows
        self.shape, self.dtype = (len(rows), matrix.shape[1]), matrix.dtype

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        rows = self.rows[start:stop]
        window = (rows - rows[0]) // max(len(rows), 256)  # scattered rows are read in bounded spans
        groups = np.split(rows, np.flatnonzero(np.diff(window)) + 1)
        return np.concatenate([self.matrix[g[0] : g[-1] + 1, columns][g - g[0]] for g in groups])


class Merged(LazyMatrix):
    """The `pieces` by fold, at the rows that `labels` gives to each. Other rows are zero."""

    def __init__(
        self,
        pieces: Mapping[int, Matrix],
        labels: NDArray[Any],
        width: int,
        scale: OneScale | None = None,
    ) -> None:
        self.pieces, self.labels, self.scale = pieces, labels, scale
        self.shape = (len(labels), width)
        self.dtype = np.result_type(np.float32, *(piece.dtype for piece in pieces.values()))
        self._totals: dict[int, NDArray[np.intp]] = {}

    def _before(self, fold: int, row: int) -> int:
        """How many of the fold's rows come before `row`."""
        if fold not in self._totals:
            parts = (self.labels[first:last] for first, last in spans(0, len(self), _COUNTED))
            self._totals[fold] = np.cumsum([0, *(np.count_nonzero(each == fold) for each in parts)])
        rest = self.labels[row - row % _COUNTED : row]
        return int(self._totals[fold][row // _COUNTED] + np.count_nonzero(rest == fold))

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        values = np.zeros((stop - start, len(range(self.shape[1])[columns])), self.dtype)
        for fold, piece in self.pieces.items():
            here = self.labels[start:stop] == fold
            first = self._before(fold, start)
            rows = piece[first : first + np.count_nonzero(here), columns]
            values[here] = rows if self.scale is None else self.scale(rows, fold, columns)
        return values
