"""One prediction of each run, from the rows that each fold of a cross-validation held out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.model import Model
from encoding.solvers.contract import PenalisedFit
from streams.compute.devices import Device
from streams.matrices import Flattened, LazyMatrix, Matrix, Values
from streams.run import Run
from streams.sources import block_bytes, spans

_PROBES, _PROBE_ROWS = 16, 48
# With more weights than this, full probes would cost more than a fold's own predictions.
_MANY_WEIGHTS, _SHORT_PROBE_ROWS = 10**7, 16
_COUNTED = 2**16


def prediction_scale(model: Model, runs: Sequence[Run], device: Device) -> Values:
    """(2, channels): of its predictions of stretches from all the runs. No response is read."""
    counts, means, variances = [], [], []
    for block in _probed(model, runs, device):
        counts.append(len(block))
        means.append(block.mean(axis=0, dtype=np.float64))
        variances.append(block.var(axis=0, dtype=np.float64))
    level = np.average(means, axis=0, weights=counts)
    variance = np.average(np.add(variances, (means - level) ** 2), axis=0, weights=counts)
    # What is left of a constant is rounding.
    varies = variance > (np.finfo(block.dtype).eps * level) ** 2
    return np.array([level, np.sqrt(variance * varies)])


def _probed(model: Model, runs: Sequence[Run], device: Device) -> Iterator[NDArray[Any]]:
    starts, probes = np.cumsum([0, *(len(run.response) for run in runs)]), []
    fit = model.solution
    many = len(fit.faults) * sum(band.size for band in fit.bands) > _MANY_WEIGHTS
    for place in np.unique(np.arange(_PROBES) * starts[-1] // _PROBES).tolist():
        run = int(np.searchsorted(starts, place, "right")) - 1
        last = min(place + (_SHORT_PROBE_ROWS if many else _PROBE_ROWS), starts[run + 1])
        probes.append((runs[run], int(place - starts[run]), int(last - starts[run])))
    before, after = max(0, *(b.last for b in fit.bands)), -min(0, *(b.first for b in fit.bands))
    width = 4 * len(fit.faults) + 2 * sum(band.width for band in fit.bands)
    together = block_bytes() // (width * (before + after + max(b - a for _, a, b in probes)))
    if not isinstance(fit, PenalisedFit) or together < 2 or before + after > _PROBE_ROWS:
        for own, first, last in probes:
            yield Flattened(model.predict(own, fill_gaps=True, device=device))[first:last]
        return
    # Each call reads all the weights, so stretches go end to end, with what their lags see.
    for some in (probes[slice(*span)] for span in spans(0, len(probes), together)):
        pieces = [
            [
                _padded(features, first - before, last + after, centre)
                for features, centre in zip(
                    model.design.features(own.stimulus, own.response.clock, device),
                    fit.centres,
                    strict=True,
                )
            ]
            for own, first, last in some
        ]
        joined = [np.concatenate(band) for band in zip(*pieces, strict=True)]
        values, top = fit.predict(joined, 0, len(joined[0]), device), 0
        for _, first, last in some:
            yield values[top + before : top + before + last - first]
            top += before + last - first + after


def _padded(features: Matrix, start: int, stop: int, centre: Values) -> Values:
    rows = np.tile(centre, (stop - start, 1))
    first, last = max(start, 0), min(stop, len(features))
    rows[first - start : last - start] = features[first:last]
    return rows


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
