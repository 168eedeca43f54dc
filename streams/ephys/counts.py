"""Counting the spikes of named units in bins, as a lazy stream."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.channels import Columns, Units
from streams.clock import Clock
from streams.ephys.coverage import Coverage, Span
from streams.ephys.store import Batch, SpikeStore
from streams.errors import InputError
from streams.signals.bins import ROUNDING, Bins, EvenBins, within
from streams.sources import BLOCK_BYTES, Source, gather
from streams.stream import Stream


@dataclass(frozen=True, eq=False, repr=False)
class UnitTimes:
    """The fields of `Spikes`: which units of a store are meant, and when each was observed."""

    store: SpikeStore
    codes: NDArray[np.int64]
    """Each unit's code in the store."""
    names: tuple[str, ...]
    name: str = "spikes"
    span: Span | None = None
    """When the recording started and stopped, if that is known."""
    properties: dict[str, NDArray[Any]] = field(default_factory=dict)
    observed: tuple[NDArray[np.float64] | None, ...] = ()
    """For each unit, the (n, 2) intervals in which it was held, or None if it always was."""
    sorting: str | None = None
    """What the names belong to. None if they mean the same in any recording, as electrodes do."""

    def __post_init__(self) -> None:
        if not self.names:
            raise InputError(f"{self.name} has no units")
        if twice := [name for name, count in Counter(self.names).items() if count > 1]:
            raise InputError(f"{self.name} has several units named {twice[0]!r}; rename them")
        if self.span is not None and not self.span[0] < self.span[1]:
            raise InputError(f"span must be (start, stop) in seconds, not {self.span!r}")

    @property
    def units(self) -> Columns:
        # Only names: a sorter's labels and measures change by day, and the units do not.
        named = Columns.of(name=list(self.names))
        return named if self.sorting is None else Units(len(named), named.properties, self.sorting)

    @cached_property
    def _columns(self) -> NDArray[np.intp]:
        places = {code: column for column, code in enumerate(self.codes.tolist())}
        return np.array([places.get(code, -1) for code in self.store.known.tolist()], np.intp)

    @property
    def totals(self) -> NDArray[np.int64]:
        totals = np.zeros(len(self.names), np.int64)
        totals[self._columns[self._columns >= 0]] = self.store.totals[self._columns >= 0]
        return totals

    def between(self, start: float, stop: float) -> Iterator[Batch]:
        """(times, columns) of the spikes in [start, stop), in batches and in no order."""
        return self.store.between(start, stop, self._columns)


class CountSource(Source):
    """(bins, units) counts: int32, or float32 with NaN where a unit was not being observed."""

    def __init__(self, spikes: UnitTimes, bins: Bins | EvenBins) -> None:
        self.spikes, self.bins, self.name = spikes, bins, spikes.name
        start, stop = (np.array([edge]) for edge in bins.extent)
        self.gaps = {
            column: intervals
            for column, intervals in enumerate(spikes.observed)
            if intervals is not None and not within(intervals, start, stop)[0]
        }
        self.shape = (len(bins), len(spikes.names))
        self.dtype = np.dtype(np.float32 if self.gaps else np.int32)
        # Among matched sessions, most units are another session's, and need no counting.
        counted = np.ones(self.shape[1], bool)
        counted[[at for at, each in self.gaps.items() if not len(each)]] = False
        self.counted = counted = counted | (spikes.totals > 0)
        self.held, self.places = np.flatnonzero(counted), np.cumsum(counted) - 1

    @property
    def block(self) -> int:
        return max(1, BLOCK_BYTES // (64 + 16 * self.shape[1]))

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return gather(self._count, start, stop, self.block)

    def _count(self, first: int, last: int) -> NDArray[Any]:
        """Count between neighbouring edges, so that a bin is a difference of running totals."""
        starts, stops = self.bins.edges(first, last)
        edges, places = np.unique(np.r_[starts, stops] - ROUNDING, return_inverse=True)
        totals = np.zeros((len(edges), len(self.held)), np.int32)
        for times, units in self.spikes.between(edges[0], edges[-1]):
            cells = (
                np.searchsorted(edges, times, side="right") * len(self.held) + self.places[units]
            )
            np.add.at(totals.ravel(), cells, np.int32(1))
        np.cumsum(totals, axis=0, out=totals)
        counts = totals[places[len(starts) :]] - totals[places[: len(starts)]]
        counts = counts.astype(self.dtype, copy=False)
        if len(self.held) < self.shape[1]:
            counts, own = np.full((len(counts), self.shape[1]), np.nan, self.dtype), counts
            counts[:, self.held] = own
        for column, intervals in self.gaps.items():
            if len(intervals) or self.counted[column]:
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


def coverage_of(spikes: UnitTimes) -> Coverage:
    return Coverage.of(spikes.name, spikes.store, spikes.span, spikes.observed)


def count(spikes: UnitTimes, bins: Bins | EvenBins, clock: Clock, what: str) -> Stream:
    """Counts in any bins, which the recording must cover, as the samples of `clock`."""
    coverage_of(spikes).require(bins, spikes.name, what)
    return Stream(CountSource(spikes, bins), clock.rate, clock.start, spikes.units, "counts")
