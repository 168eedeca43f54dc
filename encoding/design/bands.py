"""Lagged features, which are only ever built a block at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.features.maps import FeatureMap
from streams.cleaning import centred
from streams.compute.devices import HOST, Array, Device, dtype_of
from streams.compute.resident import fetch
from streams.matrices import Matrix
from streams.storage.records import storable


@storable("band")
@dataclass(frozen=True, eq=False)
class Band:
    """One feature space's place in the design: `width` features at lags `first` to `last`.

    Its columns are ordered by term, then by feature. A term is a lag or, with a `basis` of shape
    (lags, terms), a weighted sum of lags.
    """

    name: str
    width: int
    first: int = 0
    last: int = 0
    basis: NDArray[np.float64] | None = None
    scaling: str = "none"
    """How features are scaled: "each" to unit variance, each by the "robust" rules of `scaling.py`,
    all "together" by one factor, or "none"."""
    categorical: bool = False
    """Whether the features are zero outside a run. Otherwise they rest at their mean."""
    identifies: bool = True
    """Whether samples with the same features are repeats, to be held out together."""
    resolution: float = 3e-7
    """The smallest spread, relative to the mean, that is more than rounding."""
    floor: float = 0.0
    """The least robust scale, as a share of the root mean square of them all."""
    reach: NDArray[np.float64] | None = None
    """How far from its centre each feature counts in full. Beyond, it fades back to the centre."""
    maps: tuple[FeatureMap, ...] = ()
    """How all the features lie over the frame, for a regressor that `reads_maps`."""

    @property
    def lags(self) -> range:
        return range(self.first, self.last + 1)

    @property
    def n_lags(self) -> int:
        return len(self.lags)

    @property
    def n_terms(self) -> int:
        return self.n_lags if self.basis is None else self.basis.shape[1]

    @property
    def size(self) -> int:
        return self.n_terms * self.width

    def terms(self, at_lag: Callable[[int], Array]) -> list[Array]:
        """Each term, from a function that gives the values at a lag."""
        if self.basis is None:
            return [at_lag(lag) for lag in self.lags]
        sums: list[Any] = [0.0] * self.n_terms
        for lag, weights in zip(self.lags, self.basis.tolist(), strict=True):
            values = at_lag(lag)
            for term, weight in enumerate(weights):
                sums[term] = sums[term] + weight * values
        return sums

    def terms_of(self, window: Array) -> list[Array]:
        """Each term, (samples, features), from a `window`."""
        length = window.shape[0] - self.n_lags + 1
        return self.terms(lambda lag: window[self.last - lag : self.last - lag + length, :])

    def by_lag(self, weights: NDArray[Any]) -> NDArray[Any]:
        """Weights by term on their first axis, as weights by lag."""
        if self.basis is None:
            return weights
        return np.tensordot(np.asarray(self.basis, weights.dtype), weights, axes=1)

    def steady(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """The band's columns when its features hold still at `values`."""
        gains = np.ones(self.n_lags) if self.basis is None else self.basis.sum(axis=0)
        return np.outer(gains, values).ravel()

    def window(
        self,
        features: Matrix,
        start: int,
        stop: int,
        centre: NDArray[np.float64],
        rest: NDArray[np.float64],
        dtype: Any,
        columns: slice = slice(None),
        device: Device = HOST,
    ) -> Array:
        """What samples [start, stop) see through the lags, less `centre`.

        That is feature rows [start − last, stop − first). Rows outside the run hold `rest`.
        """
        first, last = start - self.last, stop - self.first
        low, high = (min(max(edge, 0), len(features)) for edge in (first, last))
        centre = centre[columns]
        before = min(max(low - first, 0), last - first)
        after = before + high - low
        values = fetch(features, device, slice(low, high), columns)
        if high - low == last - first:
            inside = window = centred(values, centre, dtype, device=device)
        else:
            window = device.empty((last - first, len(centre)), dtype)
            outside = device.put(-centre if self.categorical else rest[columns] - centre, dtype)
            for edge in (slice(0, before), slice(after, last - first)):
                if edge.start < edge.stop:
                    window[edge, :] = outside
            if low == high:
                return window
            inside = centred(values, centre, dtype, window[before:after, :], device)
        if self.reach is not None:
            _fade(inside, self.reach[columns], device)
        return window


def _fade(values: Array, reach: NDArray[np.float64], device: Device) -> None:
    """x ↦ reach² / x beyond the reach, in place. Infinities stay, to be refused."""
    xp, limit = device.xp, device.put(reach, dtype_of(values))
    if xp.any(far := xp.abs(values) > limit):
        faded = limit * (limit / xp.where(far, values, xp.ones_like(limit)))
        values[...] = xp.where(far & xp.isfinite(values), faded, values)


def band_slices(bands: Sequence[Band]) -> list[slice]:
    """Each band's columns in the design."""
    edges = np.cumsum([0, *(band.size for band in bands)]).tolist()
    return [slice(edges[index], edges[index + 1]) for index in range(len(bands))]


def design_rows(bands: Sequence[Band], windows: Sequence[Array], device: Device) -> Array:
    """(samples, all columns), from each band's window."""
    terms = [t for band, window in zip(bands, windows, strict=True) for t in band.terms_of(window)]
    return terms[0] if len(terms) == 1 else device.xp.concat(terms, axis=1)


def reach_of(bands: Sequence[Band]) -> dict[str, tuple[int, int]]:
    """Each band's first and last lag, by its name."""
    return {band.name: (band.first, band.last) for band in bands}
