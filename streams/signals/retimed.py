"""A signal's mean over other stretches of time than its own samples."""

import copy
import math
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from streams.signals.bins import Bins, EvenBins
from streams.sources import DerivedSource, Origins, Source, gather

# The share of a bin that may overlap a sample, or lack one, through rounding alone.
_ROUNDING = 1e-4


class Rewrapped(DerivedSource):
    """A source that only moves its parent's samples in time, whatever their columns are."""

    def over(self, parent: Source) -> Self:
        """The same, of another parent with as many samples."""
        other = copy.copy(self)
        other.parent, other.shape = parent, (self.shape[0], *parent.shape[1:])
        other.dtype = np.result_type(parent.dtype, np.float32)
        return other


class Retimed(Rewrapped):
    """The mean of the samples that were `measured` in rising bins, over each of the rising `bins`.

    A bin is NaN if any of it lacks a finite sample. With `holds`, the first and last samples
    stand for the time beyond them.
    """

    def __init__(
        self, parent: Source, measured: Bins | EvenBins, bins: Bins | EvenBins, holds: bool = False
    ) -> None:
        recipe = ("retimed", _plain(measured), _plain(bins), holds)
        dtype = np.result_type(parent.dtype, np.float32)
        super().__init__(parent, (len(bins), *parent.shape[1:]), dtype, recipe)
        self.measured, self.bins, self.holds = measured, bins, holds

    @property
    def block(self) -> int:
        each = math.ceil(self.bins.width / self.measured.width) + 1
        return max(1, min(self.parent.block, 2**18) // each)

    def origins(self, start: int, stop: int) -> Origins:
        first, last = self._reached(*self._edges(start, stop))
        return self.parent.origins(int(first[0]), int(last[-1]))

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return gather(self._compute, start, stop, self.block)

    def _edges(self, start: int, stop: int) -> tuple[NDArray[Any], NDArray[Any]]:
        starts, stops = self.bins.edges(start, stop)
        if self.holds:
            (begin, end), sliver = self.measured.extent, 0.01 * (stops - starts)
            starts, stops = (
                np.clip(starts, begin, end - sliver),
                np.clip(stops, begin + sliver, end),
            )
        return starts, stops

    def _reached(self, starts: NDArray[Any], stops: NDArray[Any]) -> tuple[Any, Any]:
        """For each bin, samples [first, last) that may overlap it: one at least."""
        first, last = self.measured.places(starts), self.measured.places(stops)
        return first, last + 1

    def _compute(self, start: int, stop: int) -> NDArray[Any]:
        from scipy.sparse import csr_array

        starts, stops = self._edges(start, stop)
        first, last = self._reached(starts, stops)
        low, high, counts = int(first.min()), int(last.max()), last - first
        rows = np.repeat(np.arange(stop - start), counts)
        columns = np.arange(len(rows)) + (first - low - np.cumsum(counts) + counts)[rows]
        begins, ends = (each[columns] for each in self.measured.edges(low, high))
        overlap = np.minimum(ends, stops[rows]) - np.maximum(begins, starts[rows])
        widths = stops - starts
        kept = overlap > _ROUNDING * np.minimum(widths[rows], ends - begins)
        rows, columns, overlap = rows[kept], columns[kept], overlap[kept]
        covered = np.bincount(rows, overlap, stop - start)
        values = self.parent.read(low, high).reshape(high - low, -1)
        weights = csr_array((overlap / covered[rows], (rows, columns)), (stop - start, high - low))
        means = np.asarray(weights @ values, self.dtype)
        means[covered < (1 - 10 * _ROUNDING) * widths] = np.nan
        return means.reshape(stop - start, *self.shape[1:])


def _plain(bins: Bins | EvenBins) -> Any:
    if isinstance(bins, EvenBins):
        return bins.clock.rate, bins.clock.start, bins.clock.length
    return bins.starts, bins.stops


def is_stamped(source: Source) -> bool:
    """Whether it comes from a signal on the recording's clock, in which NaN means a gap."""
    while isinstance(source, DerivedSource):
        if isinstance(source, Retimed) and not source.holds:
            return True
        source = source.parent
    return False
