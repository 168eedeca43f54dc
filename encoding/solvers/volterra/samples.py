"""The whitened frames, written once and then read in random stretches for every minibatch.

All runs lie end to end in rows. The sample in row i sees rows i to i + lags − 1 of each band, so a
segment of consecutive samples is one read, and its lags are a convolution. A batch interleaves its
segments, so that one lag of them all is a block of consecutive rows.
"""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from encoding.design.lazy import LazyDesign
from encoding.holdout.folds import BLOCKS, gap_beside_blocks
from encoding.solvers.volterra.whitening import Frames, Whitening
from streams.compute.devices import Array, Device, to_host
from streams.compute.memory import format_size
from streams.compute.scratch import Scratch
from streams.errors import InputError
from streams.sources import spans

UNUSED, TRAIN, STOP = 0, 1, 2
BATCH, READ_ROWS = 1024, 2**14


def roles(design: LazyDesign, generator: np.random.Generator) -> list[NDArray[np.int8]]:
    """For each run, whether each sample is for training, for the stopping set, or for neither.

    The stopping set is whole groups if the caller gave any. Otherwise it is contiguous blocks from
    all over the runs, with a gap on either side, and a repeat goes with its first showing.
    """
    share = float(np.clip(10_000 / design.shape[0], 0.05, 0.2))
    cells, lengths = np.concatenate(design.cells), [len(each) for each in design.cells]
    role = np.zeros(len(cells), np.int8)
    if design.origins is None:
        order = generator.permutation(cells.max() + 1)
        held = order[_nearest(np.bincount(cells)[order], share * len(cells))]
        role[:] = np.where(np.isin(cells, held), STOP, TRAIN)
        return [role]
    starts = np.cumsum([0, *lengths])
    again = np.flatnonzero(design.origins < np.arange(len(cells)))
    first = design.origins[again]
    new = cells >= 0
    new[first[cells[again] >= 0]] = True
    new[again] = False
    reach = max(band.n_lags for band in design.bands) - 1
    role[new] = _blocks(int(new.sum()), share, len(lengths), reach)
    role[again] = role[first]
    role[cells < 0] = UNUSED
    return np.split(role, starts[1:-1])


def _nearest(sizes: NDArray[np.intp], wanted: float) -> list[int]:
    """Groups that add up to about `wanted` samples. One that is far too large is passed over."""
    chosen = []
    for index, size in enumerate(sizes.tolist()):
        if size < 2 * wanted:
            chosen.append(index)
            wanted -= size
    return chosen or [int(sizes.argmin())]


def _blocks(length: int, share: float, runs: int, reach: int) -> NDArray[np.int8]:
    held = max(1, round(share * length))
    count = min(max(5, 2 * runs), max(1, held // (1 + 8 * reach)))
    size = held // count
    gap = max(gap_beside_blocks(BLOCKS * size, reach), min(reach, size // 2))
    role = np.full(length, TRAIN, np.int8)
    for block in range(count):
        first = int((block + 0.5) * length / count - size / 2)
        role[first - gap : first + size + gap] = UNUSED
        role[first : first + size] = STOP
    return role


class _InMemory:
    def __init__(self, shape: tuple[int, int], device: Device) -> None:
        self.values, self.device = device.zeros(shape, np.float32), device

    def write(self, first: int, block: Array) -> None:
        self.values[first : first + block.shape[0], :] = block

    def read(self, rows: NDArray[np.intp]) -> Array:
        return self.device.xp.take(self.values, self.device.put(rows.ravel()), axis=0)


class _OnDisk:
    """Plain reads and writes, as the pages of a memory map would count against the budget."""

    def __init__(self, shape: tuple[int, int], device: Device) -> None:
        self.width, self.device, self.scratch = shape[1], device, Scratch()
        self.path = self.scratch.path / "whitened"
        size, free = 4 * shape[0] * shape[1], shutil.disk_usage(self.scratch.path).free
        if size > free:
            raise InputError(
                f"the whitened frames take {format_size(size)}, but {self.scratch.path.parent} has "
                f"{format_size(free)} free; set CALCARINE_CACHE to a larger disk, or shrink the "
                "frames"
            )

    def write(self, first: int, block: Array) -> None:
        with self.path.open("ab") as file:
            assert file.tell() == 4 * first * self.width
            file.write(np.ascontiguousarray(to_host(block)).data)

    def read(self, rows: NDArray[np.intp]) -> Array:
        values = np.empty((*rows.shape, self.width), np.float32)
        segment = np.empty((len(rows), self.width), np.float32)
        with self.path.open("rb") as file:
            for place, first in enumerate(rows[0].tolist()):
                file.seek(4 * first * self.width)
                if file.readinto(segment.data) != segment.nbytes:
                    raise InputError(f"{self.path} was cut short while in use; fit again")
                values[:, place] = segment
        return self.device.put(values.reshape(-1, self.width))


@dataclass(frozen=True, eq=False)
class Batch:
    frames: list[Array]
    """For each band, ((segment + overhang) × segments, whitened features)."""
    rows: NDArray[np.intp]
    """The first sample of every segment, then the second, and so on."""
    segments: NDArray[np.intp]

    def lags(self, count: int) -> list[slice]:
        """The frames that the samples see at each of `count` lags, the last lag first."""
        step = len(self.segments)
        return [slice(lag * step, lag * step + len(self.rows)) for lag in range(count)]

    def windows(self, count: int) -> NDArray[np.intp]:
        """The same frames, sample by sample."""
        return _windows(len(self.rows), len(self.segments), count)


@lru_cache(maxsize=8)
def _windows(samples: int, step: int, lags: int) -> NDArray[np.intp]:
    return (np.arange(samples)[:, None] + step * np.arange(lags)).ravel()


class Samples:
    """The layout of the rows, and the frames in them once `fill` has been called."""

    def __init__(self, design: LazyDesign, role: list[NDArray[np.int8]]) -> None:
        self.design = design
        self.overhang = max(band.n_lags for band in design.bands) - 1
        usual = max(32, min(4 * self.overhang, BATCH // 4))
        self.segment = max(1, self.overhang, min(usual, design.shape[0] // 64))
        counts = [-(-len(each) // self.segment) for each in role]
        self.heights = [count * self.segment + self.overhang for count in counts]
        self.firsts = np.cumsum([0, *self.heights])[:-1].tolist()
        pairs = zip(self.firsts, counts, strict=True)
        self.segments = np.concatenate([row + self.segment * np.arange(n) for row, n in pairs])
        """The row at which each starts."""
        self.role = np.zeros(sum(self.heights), np.int8)
        for first, each in zip(self.firsts, role, strict=True):
            self.role[first : first + len(each)] = each
        self.baseline = np.repeat(design.groups, self.heights)
        self.stores: list[_InMemory | _OnDisk] = []

    def __len__(self) -> int:
        return len(self.role)

    @property
    def per_batch(self) -> int:
        """Segments."""
        return max(1, BATCH // self.segment)

    @property
    def largest_batch(self) -> int:
        """Samples. An epoch is cut into equal batches, so they can be half as large again."""
        return self.segment * min(len(self.segments), -(-3 * self.per_batch // 2))

    def fill(self, frames: Sequence[Frames], whitenings: Sequence[Whitening], room: float) -> None:
        """Read the features, for the last time. They go to disk if they need more than `room`."""
        device, progress = self.design.resources.device, self.design.resources.progress
        size = 4 * len(self) * sum(each.width for each in whitenings)
        kind = _InMemory if size <= room else _OnDisk
        self.stores = [kind((len(self), each.width), device) for each in whitenings]
        for run, (first, height) in enumerate(zip(self.firsts, self.heights, strict=True)):
            for band, source, whitening, store in zip(
                self.design.bands, frames, whitenings, self.stores, strict=True
            ):
                for start, stop in spans(0, height, source.block):
                    block = device.put(source.read(run, start - band.last, stop - band.last))
                    store.write(first + start, whitening.apply(block))
            if progress:
                progress("Whitening", run + 1, len(self.heights))

    def responses(self, which: slice) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """Some targets' values and where they are observed, both (targets, rows)."""
        shape = (which.stop - which.start, len(self))
        values, observed = np.zeros(shape), np.zeros(shape, bool)
        for run, start, stop in self.design.blocks(READ_ROWS):
            rows = slice(self.firsts[run] + start, self.firsts[run] + stop)
            values[:, rows] = self.design.targets(run, start, stop, np.float64, which).T
            observed[:, rows] = self.design.observed(run, start, stop, which).T
        return values, observed

    def rows_of(self, segments: NDArray[np.intp]) -> NDArray[np.intp]:
        """(segments, samples)."""
        return segments[:, None] + np.arange(self.segment)

    def holding(self, role: int) -> NDArray[np.intp]:
        """The segments with a sample in that role."""
        return np.asarray(self.segments[(self.role[self.rows_of(self.segments)] == role).any(1)])

    def batch(self, segments: NDArray[np.intp]) -> Batch:
        rows = np.arange(self.segment + self.overhang)[:, None] + segments
        frames = [store.read(rows) for store in self.stores]
        return Batch(frames, rows[: self.segment].ravel(), segments)

    def in_order(self, segments: NDArray[np.intp]) -> Iterator[Batch]:
        return (self.batch(segments[a:b]) for a, b in spans(0, len(segments), self.per_batch))

    def shuffled(
        self, segments: NDArray[np.intp], generator: np.random.Generator
    ) -> Iterator[Batch]:
        """Epoch after epoch, without end."""
        count = max(1, round(len(segments) / self.per_batch))
        while True:
            yield from map(self.batch, np.array_split(generator.permutation(segments), count))
