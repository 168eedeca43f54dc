"""One prediction of each run, from the rows that each fold of a cross-validation held out."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.model import Model
from streams.devices import Device
from streams.matrices import Flattened, LazyMatrix, Matrix
from streams.run import Run

_PROBES, _PROBE_ROWS = 16, 64


def spread_of_predictions(model: Model, runs: Sequence[Run], device: Device) -> NDArray[np.float64]:
    """Each channel's standard deviation over stretches from all the runs. No response is read."""
    starts = np.cumsum([0, *(len(run.response) for run in runs)])
    count, (total, squares) = 0, np.zeros((2, len(model.channels)))
    origin = None
    for place in np.unique(np.arange(_PROBES) * starts[-1] // _PROBES).tolist():
        run = int(np.searchsorted(starts, place, "right")) - 1
        predicted, first = Flattened(model.predict(runs[run], device=device)), place - starts[run]
        block = predicted[first : first + _PROBE_ROWS].astype(np.float64)
        origin = block[0].copy() if origin is None else origin
        block -= origin
        count, total, squares = (
            count + len(block),
            total + block.sum(0),
            squares + (block**2).sum(0),
        )
    return np.asarray(np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0)))


def even_gains(spreads: NDArray[np.float64]) -> NDArray[np.float64]:
    """(folds, channels): what gives each fold's predictions the folds' mean spread."""
    spreads = np.nan_to_num(spreads)
    return np.asarray(spreads.mean(axis=0) / np.where(spreads > 0, spreads, np.inf))


class Rows(LazyMatrix):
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
        gains: NDArray[np.float64] | None = None,
    ) -> None:
        self.pieces, self.labels, self.gains = pieces, labels, gains
        self.shape = (len(labels), width)
        self.dtype = np.result_type(np.float32, *(piece.dtype for piece in pieces.values()))

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        values = np.zeros((stop - start, len(range(self.shape[1])[columns])), self.dtype)
        for fold, piece in self.pieces.items():
            here = self.labels[start:stop] == fold
            first = np.count_nonzero(self.labels[:start] == fold)
            rows = piece[first : first + np.count_nonzero(here), columns]
            values[here] = rows if self.gains is None else rows * self.gains[fold, columns]
        return values
