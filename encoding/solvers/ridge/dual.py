"""Inner products between lagged samples, without the lagged matrix.

The kernel of lagged features is a sum of shifted copies of the kernel of the features themselves.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from encoding.design.bands import Band
from encoding.design.recording import Recording
from streams.compute.devices import Array, Device, to_host
from streams.matrices import Indices, Values
from streams.sources import block_bytes, spans


@dataclass(frozen=True, eq=False)
class Windows:
    """A band's windows, one under the other, and the row at which each sample's own begins."""

    read: Callable[[slice], Array]
    """Some columns, on `device`."""
    height: int
    rows: Indices
    device: Device

    @classmethod
    def of(cls, window: Array, length: int, device: Device) -> "Windows":
        return cls(lambda columns: window[:, columns], window.shape[0], np.arange(length), device)

    def at_lag(self, band: Band, values: Array, lag: int, axis: int = 0) -> Array:
        """The samples' rows of `values`, which has a row for each row of the windows."""
        if len(self.rows) == self.height:
            return values
        return self.device.xp.take(values, self.device.put(self.rows + band.last - lag), axis=axis)

    def terms(self, band: Band, values: Array) -> list[Array]:
        return band.terms(lambda lag: self.at_lag(band, values, lag))

    def cuts(self, band: Band, itemsize: int) -> list[slice]:
        """The band's features, as many at a time as make a block."""
        step = max(64, self.device.tile(block_bytes() // itemsize) // self.height)
        return [slice(*span) for span in spans(0, band.width, step)]

    def term_sums(self, band: Band, dtype: Any) -> Values:
        """Each term's sum over the samples, (terms, features)."""
        uses = band.terms(lambda lag: np.bincount(self.rows + band.last - lag, None, self.height))
        counts = self.device.put(np.array(uses), dtype)
        sums = [counts @ self.read(cut) for cut in self.cuts(band, 8)]
        return to_host(self.device.xp.concat(sums, axis=1)).astype(np.float64)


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
    device: Device,
) -> Windows:
    """The valid samples of every run, each about its `centres`."""

    def read(columns: slice) -> Array:
        windows = []
        for each, centre in zip(recordings, centres, strict=True):
            features, rest = each.features[index], each.feature_means[index]
            windows.append(
                band.window(features, 0, each.length, centre[index], rest, dtype, columns, device)
            )
        return windows[0] if len(windows) == 1 else device.xp.concat(windows)

    starts = np.cumsum([0, *(each.length + band.n_lags - 1 for each in recordings)])
    rows = [np.flatnonzero(each.flags()) + starts[run] for run, each in enumerate(recordings)]
    return Windows(read, int(starts[-1]), np.concatenate(rows), device)


def lagged_kernel(
    band: Band,
    scale: Values,
    left: Windows,
    right: Windows,
    dtype: Any,
) -> Array:
    """X_left X_rightᵀ for the band's scaled columns."""
    device, taller = left.device, max(left, right, key=lambda windows: windows.height)
    unlagged = device.zeros((left.height, right.height), dtype)
    for columns in taller.cuts(band, np.dtype(dtype).itemsize):
        factors = device.put(1 / scale[columns], dtype)
        block = left.read(columns) * factors
        unlagged += block @ (block if right is left else right.read(columns) * factors).T
    kernel = device.zeros((len(left.rows), len(right.rows)), dtype)
    # Lags i and j meet with the weight that the basis gives them together.
    together = np.eye(band.n_lags) if band.basis is None else band.basis @ band.basis.T
    for lag, weights in zip(band.lags, together.tolist(), strict=True):
        terms = (
            weight * left.at_lag(band, unlagged, other)
            for other, weight in zip(band.lags, weights, strict=True)
            if weight
        )
        if any(weights):
            kernel += right.at_lag(band, sum(terms, next(terms)), lag, axis=1)
    return kernel
