"""Counting spikes in bins, as a lazy source."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from streams.clock import Clock
from streams.sources import BLOCK_BYTES, Source, gather

if TYPE_CHECKING:
    from streams.ephys.spikes import Spikes

Edges = tuple[NDArray[np.float64], NDArray[np.float64]]
"""When each bin starts and stops, in seconds. Bins may overlap, and come in any order."""

# Spike times are whole samples, so many fall on an edge. Rounding must not put them before it.
ROUNDING = 1e-9


@dataclass(frozen=True, eq=False)
class Bins:
    """Bins of any width."""

    starts: NDArray[np.float64]
    stops: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def extent(self) -> tuple[float, float]:
        return float(self.starts.min()), float(self.stops.max())

    def edges(self, first: int, last: int) -> Edges:
        return self.starts[first:last], self.stops[first:last]


@dataclass(frozen=True)
class EvenBins:
    """The samples of a clock. Days of them take no memory."""

    clock: Clock

    def __len__(self) -> int:
        return self.clock.length

    @property
    def extent(self) -> tuple[float, float]:
        return float(self.clock.start), float(self.clock.stop)

    def edges(self, first: int, last: int) -> Edges:
        edges = float(self.clock.start) + np.arange(first, last + 1) / float(self.clock.rate)
        return edges[:-1], edges[1:]


class CountSource(Source):
    """(bins, units) counts: int32, or float32 with NaN where a unit was not being observed."""

    def __init__(self, spikes: "Spikes", bins: Bins | EvenBins) -> None:
        self.spikes, self.bins, self.name = spikes, bins, spikes.name
        start, stop = (np.array([edge]) for edge in bins.extent)
        self.gaps = {
            column: intervals
            for column, intervals in enumerate(spikes.observed)
            if intervals is not None and not within(intervals, start, stop)[0]
        }
        self.shape = (len(bins), len(spikes.names))
        self.dtype = np.dtype(np.float32 if self.gaps else np.int32)

    @property
    def block(self) -> int:
        return max(1, BLOCK_BYTES // (64 + 16 * self.shape[1]))

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return gather(self._count, start, stop, self.block)

    def _count(self, first: int, last: int) -> NDArray[Any]:
        """Count between neighbouring edges, so that a bin is a difference of running totals."""
        starts, stops = self.bins.edges(first, last)
        edges, places = np.unique(np.r_[starts, stops] - ROUNDING, return_inverse=True)
        totals = np.zeros((len(edges), self.shape[1]), np.int32)
        for times, units in self.spikes.between(edges[0], edges[-1]):
            cells = np.searchsorted(edges, times, side="right") * self.shape[1] + units
            np.add.at(totals.ravel(), cells, np.int32(1))
        np.cumsum(totals, axis=0, out=totals)
        counts = totals[places[len(starts) :]] - totals[places[: len(starts)]]
        counts = counts.astype(self.dtype, copy=False)
        for column, intervals in self.gaps.items():
            counts[~within(intervals, starts, stops), column] = np.nan
        return np.asarray(counts)

    def observed(self) -> NDArray[np.bool_]:
        """The bins in which any unit was being observed."""
        if len(self.gaps) < self.shape[1]:
            return np.ones(self.shape[0], bool)
        edges, seen = self.bins.edges(0, self.shape[0]), np.zeros(self.shape[0], bool)
        for intervals in self.gaps.values():
            seen |= within(intervals, *edges)
        return seen


def merged(intervals: Any) -> NDArray[np.float64]:
    """(n, 2) intervals in order, with those that touch made one."""
    given = np.asarray(intervals, np.float64).reshape(-1, 2)
    starts, stops = given[np.argsort(given[:, 0])].T
    reached = np.maximum.accumulate(stops)
    fresh = starts > np.r_[-np.inf, reached[:-1]] + ROUNDING
    return np.column_stack([starts[fresh], reached[np.roll(fresh, -1)]])


def within(
    intervals: NDArray[np.float64], starts: NDArray[np.float64], stops: NDArray[np.float64]
) -> NDArray[np.bool_]:
    """Which bins lie wholly inside one of the `merged` intervals."""
    latest = np.searchsorted(intervals[:, 0], starts + ROUNDING, side="right")
    return np.asarray(stops - ROUNDING <= np.r_[-np.inf, intervals[:, 1]][latest])
