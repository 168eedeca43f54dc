"""Bins of time, and the intervals that they must lie in."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.clock import Clock

Edges = tuple[NDArray[np.float64], NDArray[np.float64]]
"""When each bin starts and stops, in seconds. Bins may overlap, and come in any order."""

# Seconds by which edges are moved back. Spike times are whole samples, so many fall on an edge,
# and rounding must not put them in the bin before.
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

    @cached_property
    def width(self) -> float:
        """The mean."""
        return float(np.mean(self.stops - self.starts))

    def places(self, times: NDArray[np.float64]) -> NDArray[np.intp]:
        """Of rising bins, the last to have started at each time, or else the first."""
        return np.maximum(np.searchsorted(self.starts, times, side="right") - 1, 0)


class FrameBins(Bins):
    """When each frame of a stimulus was shown, on the recording's clock."""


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

    @property
    def width(self) -> float:
        return float(1 / self.clock.rate)

    def places(self, times: NDArray[np.float64]) -> NDArray[np.intp]:
        """The bin that holds each time, or else the nearest."""
        places = np.floor((times - float(self.clock.start)) * float(self.clock.rate))
        return np.asarray(np.clip(places, 0, len(self) - 1), np.intp)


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
