"""Sources whose chunks cost as much to read in part as whole."""

import math
import uuid
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.compute.spool import SPOOL, Box, Ledger, Spool
from streams.compute.threads import core_count, stop_if_abandoned
from streams.sources import BLOCK_BYTES, Picks, Source

Wanted = range | NDArray[np.intp]
"""Ascending rows or columns."""
Kept = tuple[Box, NDArray[Any] | Path]

# Small chunks are made and kept together, in boxes of up to this size.
_BOX_BYTES = BLOCK_BYTES // 4
# Chunks are made in a job's first pass, when it holds little else.
_BATCH_SHARE = 1 / 4


class ChunkedSource(Source):
    """Another source, whose chunks are made once in a job and then read from its spool.

    Parameters
    ----------
    chunks : The length of a chunk, or of each, in time and along the next axis.
    spooled : False if any sample can be read alone, so that only excerpts are worth keeping.
    """

    def __init__(self, plain: Source, chunks: Sequence[Any], spooled: bool = True) -> None:
        self.plain, self.spooled, self.key = plain, spooled, uuid.uuid4().hex
        self.shape, self.dtype, self.name = plain.shape, plain.dtype, plain.name
        lengths = (*self.shape, 1)
        # Where each chunk begins, and where the last ends: in samples, and in flat columns.
        self.down = _edges(chunks[0], lengths[0])
        across = _edges(chunks[1] if len(chunks) > 1 else lengths[1], lengths[1])
        self.across = across * math.prod(self.shape[2:])
        self.seeks_columns = len(self.across) > 2

    @property
    def block(self) -> int:
        usual, stored = super().block, int(self.down[1])
        if stored > usual and self.seeks_columns and (spool := SPOOL.get()) and spool.on_disk:
            return usual  # chunks that are long and narrow would make a block of the whole array
        return max(1, usual // stored) * stored

    @property
    def counts(self) -> tuple[int, int]:
        """Of chunks, in time and across."""
        return len(self.down) - 1, len(self.across) - 1

    @property
    def in_files(self) -> bool:
        return self.plain.in_files

    def fingerprint(self) -> str | None:
        return self.plain.fingerprint() if self.in_files else super().fingerprint()

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return self.read_columns(start, stop, slice(None)).reshape(-1, *self.shape[1:])

    def read_columns(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        spool, wanted = SPOOL.get(), range(self.across[-1])[columns]
        if spool is None or wanted.step < 0 or not wanted:
            return self.plain.read_columns(start, stop, columns)
        if not self.spooled and self.missing(spool, [(start, stop)]).sum() == stop - start:
            return self.plain.read_columns(start, stop, columns)
        return self._assembled(spool, range(start, stop), wanted)

    def pick(
        self, rows: NDArray[np.intp], columns: Picks = slice(None), gap: int = 0
    ) -> NDArray[Any]:
        wanted = range(self.across[-1])[columns] if isinstance(columns, slice) else columns
        return self._assembled(SPOOL.get() or Spool(None, on_disk=False), rows, wanted)

    def ledger(self, spool: Spool) -> Ledger:
        return spool.ledger(self.key, self.counts)

    def missing(self, spool: Spool, spans: Sequence[tuple[int, int]]) -> NDArray[np.bool_]:
        """Flags for all the chunks: those that hold samples of the `spans`, and are not kept."""
        ledger = self.ledger(spool)
        flags = np.zeros(ledger.numbers.shape, bool)
        for span in spans:
            down = _holding(self.down, range(*span))
            flags[down] = spool.find(ledger, down, slice(None))[1]
        return flags

    def extent(self, box: Box) -> tuple[range, range]:
        """A box's samples, and its flat columns."""
        rows = range(self.down[box.top], self.down[box.bottom])
        return rows, range(self.across[box.left], self.across[box.right])

    def size_of(self, box: Box) -> int:
        return math.prod(map(len, self.extent(box))) * self.dtype.itemsize

    def boxes(
        self, down: NDArray[np.intp], across: NDArray[np.intp], flags: NDArray[np.bool_], most: int
    ) -> Iterator[Box]:
        """The flagged chunks, in order, in boxes of one chunk or of up to `most` bytes."""
        most = min(most, _BOX_BYTES) // self.dtype.itemsize
        changes = (np.diff(down) > 1) | (flags[1:] != flags[:-1]).any(axis=1)
        for first, last in pairwise([0, *(np.flatnonzero(changes) + 1), len(down)]):
            if not len(wanted := across[flags[first]]):
                continue
            width = (self.across[wanted + 1] - self.across[wanted]).sum()
            for top, bottom in _grouped(self.down, down[first:last], most // width):
                height = self.down[bottom] - self.down[top]
                for left, right in _grouped(self.across, wanted, most // height):
                    yield Box(top, bottom, left, right)

    def make(self, spool: Spool, boxes: Sequence[Box]) -> Iterator[Kept]:
        """The (samples, flat columns) of each box, which the spool then has."""
        for box in boxes:
            stop_if_abandoned()
            rows, columns = self.extent(box)
            values = self.plain.read_columns(
                rows.start, rows.stop, slice(columns.start, columns.stop)
            )
            yield self.kept(spool, box, values)

    def kept(self, spool: Spool, box: Box, values: NDArray[Any]) -> Kept:
        spool.keep(self.ledger(spool), box, values)
        return box, values

    def batch_bytes(self, spool: Spool) -> int:
        """How much to make at once."""
        return min(int(_BATCH_SHARE * spool.budget), core_count() * BLOCK_BYTES)

    def _assembled(self, spool: Spool, rows: Wanted, columns: Wanted) -> NDArray[Any]:
        values, ledger = np.empty((len(rows), len(columns)), self.dtype), self.ledger(spool)
        down, across = _holding(self.down, rows), _holding(self.across, columns)
        found, missing = spool.find(ledger, down, across)
        if missing.any():
            with ledger.making:
                if isinstance(rows, range) and self.spooled:
                    down = self._with_next(spool, down, across)
                found, missing = spool.find(ledger, down, across)
                boxes = list(self.boxes(down, across, missing, self.batch_bytes(spool) // 2))
                keeps = self.spooled or not isinstance(rows, range)
                for each in self.make(spool if keeps else Spool(2**20, on_disk=False), boxes):
                    self._copy(each, rows, columns, values)
        for each in found:
            self._copy(each, rows, columns, values)
        return values

    def _with_next(
        self, spool: Spool, down: NDArray[np.intp], across: NDArray[np.intp]
    ) -> NDArray[np.intp]:
        """A read that goes on from the last takes a batch of chunks, as more reads will follow."""
        kept = self.ledger(spool).numbers[:, across[0]] >= 0
        if not kept[max(down[0] - 1, 0)] and not kept[down[0]]:
            return down
        spills = spool.on_disk and spool.has_disk_for(self.batch_bytes(spool))
        width = (self.across[across + 1] - self.across[across]).sum() * self.dtype.itemsize
        most = (self.batch_bytes(spool) if spills else spool.room // 2) // width
        # In proportion to what has been read, so that an excerpt stays cheap.
        ahead = 0 if spool.partial else min(most, 4 * np.diff(self.down)[kept].sum())
        last = self.down.searchsorted(self.down[down[kept[down].argmin()]] + ahead, "right") - 1
        return np.arange(down[0], max(down[-1] + 1, last))

    def _copy(self, kept: Kept, rows: Wanted, columns: Wanted, out: NDArray[Any]) -> None:
        """Put in `out` what a box has of its rows and columns."""
        box, stored = kept
        height, width = self.extent(box)
        (to_rows, down), (to_columns, across) = _within(rows, height), _within(columns, width)
        if to_rows.start == to_rows.stop or to_columns.start == to_columns.stop:
            return
        if isinstance(stored, Path):
            stored = np.memmap(stored, self.dtype, "r", shape=(len(height), len(width)))
        out[to_rows, to_columns] = stored[down][:, across]


def in_its_chunks(plain: Source, array: Any, axes: Sequence[int] = (0, 1)) -> Source:
    """`plain`, as a chunked source if it reads a Zarr array or a compressed HDF5 one.

    `axes` are those of the `array` that are the source's first two.
    """
    chunks = getattr(array, "chunks", None)
    if not chunks or not all(plain.shape) or getattr(array, "compression", True) is None:
        return plain
    return ChunkedSource(plain, [chunks[axis] for axis in axes[: len(plain.shape)]])


def spooled_bytes(reads: Iterable[tuple[Source, int, int]]) -> int:
    """About how much a spool keeps of these samples [first, last) of some sources."""
    samples: dict[Source, int] = {}
    for source, first, last in reads:
        if source.spooled:
            samples[source] = min(samples.get(source, 0) + last - first, source.shape[0])
    return sum(n * math.prod(each.shape[1:]) * each.dtype.itemsize for each, n in samples.items())


def _edges(chunks: int | Sequence[int], length: int) -> NDArray[np.intp]:
    if isinstance(chunks, int | np.integer):
        return np.append(np.arange(0, length, chunks), length)
    return np.cumsum([0, *chunks])


def _holding(edges: NDArray[np.intp], wanted: Wanted) -> NDArray[np.intp]:
    """The chunks that hold what is `wanted`."""
    if isinstance(wanted, range) and wanted.step == 1:
        first, last = edges.searchsorted([wanted[0], wanted[-1]], "right")
        return np.arange(first - 1, last)
    return np.unique(edges.searchsorted(wanted, "right")) - 1


def _grouped(
    edges: NDArray[np.intp], chunks: NDArray[np.intp], most: int
) -> Iterator[tuple[int, int]]:
    """Consecutive `chunks`, alone or together up to a length of `most`."""
    for run in np.split(chunks, np.flatnonzero(np.diff(chunks) > 1) + 1):
        first, end = int(run[0]), int(run[-1]) + 1
        while first < end:
            last = int(edges.searchsorted(edges[first] + most, "right")) - 1
            last = min(max(last, first + 1), end)
            yield first, last
            first = last


def _within(wanted: Wanted, extent: range) -> tuple[slice, Any]:
    """Which of the `wanted` lie in an `extent`, and where in it."""
    if isinstance(wanted, range):
        first, last = (
            len(range(wanted.start, min(edge, wanted.stop), wanted.step))
            for edge in (extent.start, extent.stop)
        )
        part = wanted[first:last]
        return slice(first, last), slice(
            part.start - extent.start, part.stop - extent.start, part.step
        )
    first, last = wanted.searchsorted([extent.start, extent.stop])
    return slice(first, last), wanted[first:last] - extent.start
