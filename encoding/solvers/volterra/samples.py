"""The whitened frames, written once and then read in random stretches for every minibatch.

All runs lie end to end in rows. The sample in row i sees rows i to i + lags − 1 of each band, so a
segment of consecutive samples is one read, and its lags are a convolution. A batch interleaves its
segments, so that one lag of them all is a block of consecutive rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band
from encoding.design.lazy import LazyDesign
from encoding.holdout.folds import BLOCKS, gap_beside_blocks
from streams.compute.devices import Array, Device
from streams.errors import InputError
from streams.matrices import Matrix, NpyFile, rows_a_block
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
    def __init__(self, runs: Sequence[Matrix], firsts: list[int], device: Device) -> None:
        self.values = device.zeros((sum(map(len, runs)), runs[0].shape[1]), np.float32)
        self.device = device
        for first, run in zip(firsts, runs, strict=True):
            for start, stop in spans(0, len(run), rows_a_block(run)):
                self.values[first + start : first + stop, :] = device.put(run[start:stop])

    def read(self, rows: NDArray[np.intp]) -> Array:
        return self.device.xp.take(self.values, self.device.put(rows.ravel()), axis=0)


class _OnDisk:
    """Plain reads, as the pages of a memory map would count against the budget."""

    def __init__(self, runs: Sequence[Matrix], firsts: list[int], device: Device) -> None:
        self.files = [run for run in runs if isinstance(run, NpyFile)]
        self.width, self.firsts, self.device = runs[0].shape[1], firsts, device
        self.headers = [np.load(each.path, mmap_mode="r").offset for each in self.files]

    def read(self, rows: NDArray[np.intp]) -> Array:
        values = np.empty((*rows.shape, self.width), np.float32)
        segment = np.empty((len(rows), self.width), np.float32)
        runs = np.searchsorted(self.firsts, rows[0], side="right") - 1
        for run in set(runs.tolist()):
            with self.files[run].path.open("rb", buffering=0) as file:
                for place in np.flatnonzero(runs == run).tolist():
                    row = int(rows[0, place]) - self.firsts[run]
                    file.seek(self.headers[run] + 4 * row * self.width)
                    if file.readinto(segment.data) != segment.nbytes:
                        raise InputError(f"{file.name} was cut short while in use; fit again")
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


class RowLayout:
    """Where runs of these `lengths`, with so many `valid` samples in all, lie among the rows."""

    def __init__(self, bands: list[Band], lengths: Sequence[int], valid: int) -> None:
        self.bands, self.overhang = bands, max(band.n_lags for band in bands) - 1
        usual = max(32, min(4 * self.overhang, BATCH // 4))
        self.segment = max(1, self.overhang, min(usual, valid // 64))
        counts = [-(-length // self.segment) for length in lengths]
        self.heights = [count * self.segment + self.overhang for count in counts]
        *self.firsts, self.height = accumulate(self.heights, initial=0)
        pairs = zip(self.firsts, counts, strict=True)
        self.segments = np.concatenate([row + self.segment * np.arange(n) for row, n in pairs])
        """The row at which each starts."""

    def __len__(self) -> int:
        return self.height

    @property
    def per_batch(self) -> int:
        """Segments."""
        return max(1, BATCH // self.segment)

    @property
    def largest_batch(self) -> int:
        """Samples. An epoch is cut into equal batches, so they can be half as large again."""
        return self.segment * min(len(self.segments), -(-3 * self.per_batch // 2))


class Samples(RowLayout):
    """Each row's `role`, and the whitened `frames` of each band and run.

    Frames that are in files stay there if they need more than `room` bytes.
    """

    def __init__(
        self,
        design: LazyDesign,
        role: list[NDArray[np.int8]],
        frames: Sequence[Sequence[Matrix]],
        room: float,
    ) -> None:
        super().__init__(design.bands, [len(each) for each in role], design.shape[0])
        self.design, self.widths = design, [runs[0].shape[1] for runs in frames]
        self.role = np.zeros(len(self), np.int8)
        for first, each in zip(self.firsts, role, strict=True):
            self.role[first : first + len(each)] = each
        self.baseline = np.repeat(design.groups, self.heights)
        stay = isinstance(frames[0][0], NpyFile) and 4 * len(self) * sum(self.widths) > room
        kind = _OnDisk if stay else _InMemory
        self.stores = [kind(runs, self.firsts, design.resources.device) for runs in frames]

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
