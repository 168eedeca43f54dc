"""The instants of a stimulus as candidates: which are complete, and which are the same stimulus."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band
from streams.matrices import Matrix

_DIMENSIONS = 8
# Features count as equal within this share of their spread, which allows for rounding.
_SAME = 1e-4
_SAMPLED_VALUES = 2**22


def complete(bands: Sequence[Band], length: int) -> range:
    """The samples whose lags stay inside a run. Events are known to be absent outside it."""
    known = [band for band in bands if not band.categorical]
    before = max([0, *(band.last for band in known)])
    after = max([0, *(-band.first for band in known)])
    return range(before, max(before, length - after))


class Signatures:
    """A few random projections of all that a sample's lags see. Equal stimuli get equal ones."""

    def __init__(self, bands: Sequence[Band], examples: Sequence[Sequence[Matrix]]) -> None:
        generator = np.random.default_rng(0)
        self.bands, self.centres, self.directions, self.mixing = bands, [], [], []
        for index, band in enumerate(bands):
            rows = max(16, _SAMPLED_VALUES // (band.width * len(examples)))
            sample = np.concatenate([each[index][:rows] for each in examples], dtype=np.float64)
            spread = sample.std(axis=0)
            # What hardly varies is judged by its size, as rounding is in proportion to that.
            spread = np.maximum(spread, 0.01 * np.abs(sample).max(axis=0))
            spread = np.where(spread > 0, spread, 1) * np.sqrt(band.width * band.n_lags)
            self.centres.append(sample.mean(axis=0))
            self.directions.append(generator.normal(size=(band.width, _DIMENSIONS)))
            self.directions[-1] /= spread[:, None]
            self.mixing.append(generator.normal(size=(band.n_lags, _DIMENSIONS)))

    def __call__(self, features: Sequence[Matrix], start: int, stop: int) -> NDArray[np.float64]:
        signatures = np.zeros((stop - start, _DIMENSIONS))
        for band, matrix, centre, directions, mixing in zip(
            self.bands, features, self.centres, self.directions, self.mixing, strict=True
        ):
            projected = band.window(matrix, start, stop, centre, centre, np.float64) @ directions
            for lag, weights in enumerate(mixing):
                signatures += projected[lag : lag + stop - start] * weights
        return signatures


class Distinct:
    """The distinct stimuli among some instants.

    Attributes
    ----------
    of_instant : Each instant's stimulus, numbered in the order of first showing.
    first : Each stimulus's first instant.
    """

    def __init__(self, signatures: NDArray[np.float64]) -> None:
        from scipy.spatial import KDTree

        # Snapping to a fine grid first keeps a long blank screen from making all pairs.
        grid = _SAME / 100
        points, which = np.unique(np.round(signatures / grid), axis=0, return_inverse=True)
        self.tree = KDTree(points * grid)
        leader = np.array([min(near) for near in self.tree.query_ball_point(points * grid, _SAME)])
        _, first, of_instant = np.unique(leader[which], return_index=True, return_inverse=True)
        self.first, self.of_instant = np.sort(first), np.argsort(np.argsort(first))[of_instant]

    def holds(self, signatures: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Which of some other instants show one of these stimuli."""
        return np.asarray(np.isfinite(self.tree.query(signatures, distance_upper_bound=_SAME)[0]))
