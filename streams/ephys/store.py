"""Spike times in any order and of any number, searched without loading or sorting them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.errors import InputError, first_true
from streams.sources import Source, spans

Batch = tuple[NDArray[np.float64], NDArray[np.intp]]
"""Times in seconds, and the column of each spike's unit."""

ZONE = 2**12
BATCH = 2**19
_EARLIEST = 2**16
# No neuron's median interval is outside these, in seconds, but one in milliseconds or minutes is.
_PLAUSIBLE_INTERVALS = (4e-4, 4.0)
# A fast unit's times in milliseconds pass for a slow one's in seconds, except that the recording
# would then last over a day.
_DOUBTFUL_INTERVAL, _DAY = 0.5, 86_400


@dataclass(frozen=True, eq=False)
class SpikeStore:
    """A time and a unit's code for each spike, as two sources of one column.

    Every `ZONE` consecutive spikes have their earliest and latest time noted, and a search reads
    only the zones that it overlaps. That suits files in time order (Phy) and in unit order (NWB),
    and is still right, though slower, for shuffled ones.
    """

    times: Source | None
    codes: Source | None
    ticks_a_second: float
    known: NDArray[np.int64]
    """The codes that occur, in rising order."""
    totals: NDArray[np.int64]
    zones: NDArray[np.float64]
    """(zones, 2)."""
    usual_interval: float
    """The median time between a unit's spikes, early in the recording. NaN if there are few."""

    @classmethod
    def scan(cls, times: Source | None, codes: Source | None, ticks: float) -> "SpikeStore":
        """One pass over the spikes, which checks them and notes the zones."""
        zones, totals = [np.zeros((0, 2))], dict[int, int]()
        early_times, early_codes = np.zeros(0), np.zeros(0, np.int64)
        for first, last in spans(0, 0 if times is None else times.shape[0], BATCH):
            assert times is not None and codes is not None
            seconds = times.read(first, last).ravel().astype(np.float64) / ticks
            units = codes.read(first, last).ravel().astype(np.int64)
            if (at := first_true(~np.isfinite(seconds))) is not None:
                raise InputError(
                    f"{times.name}: spike {first + at + 1} is at time {seconds[at]}; remove it"
                )
            starts = np.arange(0, len(seconds), ZONE)
            ends = [extreme.reduceat(seconds, starts) for extreme in (np.minimum, np.maximum)]
            zones.append(np.column_stack(ends))
            for code, count in zip(*np.unique(units, return_counts=True), strict=True):
                totals[int(code)] = totals.get(int(code), 0) + int(count)
            early_times, early_codes = np.r_[early_times, seconds], np.r_[early_codes, units]
            if len(early_times) > _EARLIEST:
                kept = np.argpartition(early_times, _EARLIEST)[:_EARLIEST]
                early_times, early_codes = early_times[kept], early_codes[kept]
        known, counts = np.array(sorted(totals.items()), np.int64).reshape(-1, 2).T
        interval = _usual_interval(early_times, early_codes)
        return cls(times, codes, ticks, known, counts, np.concatenate(zones), interval)

    def require_seconds(self, name: str) -> None:
        """Refuse times whose intervals show them to be in some other unit."""
        interval = self.usual_interval
        length = np.ptp(self.zones) if len(self.zones) else 0
        longest = _DOUBTFUL_INTERVAL if length > _DAY else _PLAUSIBLE_INTERVALS[1]
        if interval < _PLAUSIBLE_INTERVALS[0] or interval > longest:
            raise InputError(
                f"{name}: a unit's spikes are typically {interval:.3g} s apart, over "
                f"{length:.3g} s, so the times do not look like seconds. Pass sample_rate=1000 for "
                "milliseconds, the sampling rate in Hz for samples, or sample_rate=1 if they are "
                "seconds after all"
            )

    def between(self, start: float, stop: float, columns: NDArray[np.intp]) -> Iterator[Batch]:
        """The spikes in [start, stop), in no order.

        `columns` has a place for each of the `known` codes, or -1 to leave that unit out.
        """
        wanted = (self.zones[:, 1] >= start) & (self.zones[:, 0] < stop)
        borders = np.flatnonzero(np.diff(wanted, prepend=False, append=False)) * ZONE
        for begin, end in borders.reshape(-1, 2).tolist():
            assert self.times is not None and self.codes is not None
            for first, last in spans(begin, min(end, self.times.shape[0]), BATCH):
                times = self.times.read(first, last).ravel().astype(np.float64)
                times /= self.ticks_a_second
                codes = self.codes.read(first, last).ravel().astype(np.int64)
                units = columns[np.searchsorted(self.known, codes)]
                kept = (times >= start) & (times < stop) & (units >= 0)
                yield times[kept], units[kept]


class RaggedCodes(Source):
    """The unit of each spike, where spikes are stored one unit after another."""

    def __init__(self, ends: NDArray[Any]) -> None:
        self.ends = np.asarray(ends, np.int64)
        self.shape, self.dtype = (int(self.ends[-1]),), np.dtype(np.int64)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        lengths: NDArray[Any] = np.diff(np.clip(self.ends, start, stop), prepend=start)
        return np.repeat(np.arange(len(self.ends)), lengths)


def _usual_interval(times: NDArray[np.float64], codes: NDArray[np.int64]) -> float:
    order = np.lexsort((times, codes))
    intervals = np.diff(times[order])[np.diff(codes[order]) == 0]
    intervals = intervals[intervals > 0]
    return float(np.median(intervals)) if len(intervals) >= 20 else np.nan
