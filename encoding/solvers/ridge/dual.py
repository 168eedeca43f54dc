"""Inner products between lagged samples, without the lagged matrix.

The kernel of lagged features is a sum of shifted copies of the kernel of the features themselves.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band
from encoding.design.recording import Recording
from streams.compute.devices import Array, Device
from streams.matrices import Indices, Values
from streams.sources import BLOCK_BYTES, spans


@dataclass(frozen=True, eq=False)
class Windows:
    """A band's windows, one under the other, and the row at which each sample's own begins."""

    read: Callable[[slice], NDArray[Any]]
    height: int
    rows: Indices

    @classmethod
    def of(cls, window: NDArray[Any], length: int) -> "Windows":
        return cls(lambda columns: window[:, columns], len(window), np.arange(length))

    def terms(self, band: Band, values: NDArray[Any]) -> list[NDArray[Any]]:
        """Each term's rows of `values`, which has a row for each row of the windows."""
        return band.terms(lambda lag: values[self.rows + band.last - lag])

    def term_sums(self, band: Band, dtype: Any) -> Values:
        """Each term's sum over the samples, (terms, features)."""
        uses = band.terms(lambda lag: np.bincount(self.rows + band.last - lag, None, self.height))
        cuts = spans(0, band.width, max(64, BLOCK_BYTES // (8 * self.height)))
        sums = [np.array(uses, dtype) @ self.read(slice(*cut)) for cut in cuts]
        return np.concatenate(sums, axis=1, dtype=np.float64)


def dual_centres(recordings: Sequence[Recording], fixed: list[Values] | None) -> list[list[Values]]:
    """What each run's features are taken about: `fixed`, or the means of its group's first run.

    Baselines make any such shift free, and a near one keeps the products from cancelling.
    """
    if fixed is not None:
        return [fixed] * len(recordings)
    first: dict[str, Recording] = {}
    return [first.setdefault(each.group, each).feature_means for each in recordings]


def training_windows(
    band: Band,
    index: int,
    recordings: Sequence[Recording],
    centres: Sequence[Sequence[Values]],
    dtype: Any,
) -> Windows:
    """The valid samples of every run, each about its `centres`."""

    def read(columns: slice) -> NDArray[Any]:
        windows = []
        for each, centre in zip(recordings, centres, strict=True):
            features, rest = each.features[index], each.feature_means[index]
            windows.append(
                band.window(features, 0, each.length, centre[index], rest, dtype, columns)
            )
        return np.concatenate(windows)

    starts = np.cumsum([0, *(each.length + band.n_lags - 1 for each in recordings)])
    rows = [np.flatnonzero(each.flags()) + starts[run] for run, each in enumerate(recordings)]
    return Windows(read, int(starts[-1]), np.concatenate(rows))


def lagged_kernel(
    band: Band,
    scale: Values,
    left: Windows,
    right: Windows,
    device: Device,
    dtype: Any,
) -> Array:
    """X_left X_rightᵀ for the band's scaled columns."""
    xp = device.xp
    unlagged = device.zeros((left.height, right.height), dtype)
    step = max(64, BLOCK_BYTES // (max(left.height, right.height) * np.dtype(dtype).itemsize))
    for first, last in spans(0, band.width, step):
        columns = slice(first, last)
        factors = device.put(1 / scale[columns], dtype)
        block = device.put(left.read(columns)) * factors
        unlagged += (
            block @ (block if right is left else device.put(right.read(columns)) * factors).T
        )

    def shifted(matrix: Array, windows: Windows, lag: int, axis: int) -> Array:
        if len(windows.rows) == windows.height:
            return matrix
        return xp.take(matrix, device.put(windows.rows + band.last - lag), axis=axis)

    kernel = device.zeros((len(left.rows), len(right.rows)), dtype)
    # Lags i and j meet with the weight that the basis gives them together.
    together = np.eye(band.n_lags) if band.basis is None else band.basis @ band.basis.T
    for lag, weights in zip(band.lags, together.tolist(), strict=True):
        terms = (
            weight * shifted(unlagged, left, other, 0)
            for other, weight in zip(band.lags, weights, strict=True)
            if weight
        )
        if any(weights):
            kernel += shifted(sum(terms, next(terms)), right, lag, 1)
    return kernel
