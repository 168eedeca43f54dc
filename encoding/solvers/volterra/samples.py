"""The whitened frames, written once and then read in random stretches for every minibatch.

All runs lie end to end in rows. The sample at row i sees rows i to i + lags − 1 of each band, so a
segment of consecutive samples is one read, and its lags are a convolution. A batch interleaves its
segments, so that one lag of them all is a block of consecutive rows.

A series, such as a response, has a value for each sample of each segment, and none for the rows
that only lags reach. Series lie on the device, as (targets, samples).
"""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band
from encoding.design.lazy import LazyDesign
from encoding.holdout.folds import BLOCKS, gap_beside_blocks
from encoding.solvers.noise import CountNoise, read_counts
from encoding.solvers.volterra.stores import FramesInMemory, FramesOnDisk
from streams.compute.devices import HOST, Array, Device
from streams.matrices import Indices, Matrix, NpyFile

UNUSED, TRAIN, STOP = 0, 1, 2
BATCH, READ_ROWS = 1024, 2**14
# A narrow design takes larger batches and fewer steps, or each step would be mostly small calls.
_BATCH_VALUES, _LARGEST_BATCH, _LARGEST_SHARE = 2**18, 8 * BATCH, 0.36
_PHASES = 0.5, 0.9, 0.2  # blocks of a fifth that lie there do not overlap


def roles(
    design: LazyDesign, generator: np.random.Generator, turn: int = 0
) -> list[NDArray[np.int8]]:
    """For each run, whether each sample is for training, for the stopping set, or for neither.

    The stopping set is whole groups if the caller gave any. Otherwise it is contiguous blocks from
    all over the runs, with a gap on either side, and a repeat goes with its first showing. Each
    of three `turn`s has other blocks.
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
    role[new] = _blocks(int(new.sum()), share, len(lengths), reach, _PHASES[turn])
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


def _blocks(length: int, share: float, runs: int, reach: int, phase: float) -> NDArray[np.int8]:
    held = max(1, round(share * length))
    count = min(max(5, 2 * runs), max(1, held // (1 + 8 * reach)))
    size = held // count
    gap = max(gap_beside_blocks(BLOCKS * size, reach), min(reach, size // 2))
    role = np.full(length, TRAIN, np.int8)
    for block in range(count):
        first = int((block + phase) * length / count - size / 2)
        role[max(0, first - gap) : first + size + gap] = UNUSED
        role[first : first + size] = STOP
    return role


@dataclass(frozen=True, eq=False)
class Batch:
    """The first sample of every segment, then the second, and so on."""

    frames: list[Array]
    """For each band, ((segment + overhang) × segments, whitened features)."""
    size: int
    segments: int

    def lags(self, count: int) -> list[slice]:
        """The frames that the samples see at each of `count` lags, the last lag first."""
        return [slice(lag * self.segments, lag * self.segments + self.size) for lag in range(count)]


class RowLayout:
    """Where runs of these `lengths`, with so many `valid` samples in all, lie among the rows."""

    def __init__(self, bands: list[Band], lengths: Sequence[int], valid: int) -> None:
        self.bands, self.overhang = bands, max(band.n_lags for band in bands) - 1
        usual = max(32, min(4 * self.overhang, BATCH // 4))
        self.segment = max(1, self.overhang, min(usual, valid // 64))
        counts = [-(-length // self.segment) for length in lengths]
        self.heights = [count * self.segment + self.overhang for count in counts]
        *self.firsts, self.height = accumulate(self.heights, initial=0)
        self.runs = np.repeat(np.arange(len(counts)), counts)
        """Each segment's."""
        self.segments = np.arange(len(self.runs))
        self.starts = self.segment * self.segments + self.overhang * self.runs
        """The row at which each segment starts."""
        self.places = [first - self.overhang * run for run, first in enumerate(self.firsts)]
        """Where each run starts in a series."""
        columns = sum(band.n_lags * band.width for band in bands)
        batch = min(_BATCH_VALUES // columns, _LARGEST_BATCH, int(_LARGEST_SHARE * valid))
        self.per_batch = max(1, max(BATCH, batch) // self.segment)
        """Segments."""

    def __len__(self) -> int:
        return self.height

    @property
    def largest_batch(self) -> int:
        """Samples. An epoch is cut into equal batches, so they can be half as large again."""
        return self.segment * min(len(self.segments), -(-3 * self.per_batch // 2))


class Samples(RowLayout):
    """Each sample's `role`, and the whitened `frames` of each band and run.

    The frames go to a card if they fit in `card_room` bytes. Otherwise each batch is sent to it,
    and frames that are in files stay there if they need more than `room` bytes.
    """

    def __init__(
        self,
        design: LazyDesign,
        role: list[NDArray[np.int8]],
        frames: Sequence[Sequence[Matrix]],
        room: float,
        card_room: float = 0,
    ) -> None:
        super().__init__(design.bands, [len(each) for each in role], design.shape[0])
        self.design, self.widths = design, [runs[0].shape[1] for runs in frames]
        self.device = device = design.resources.device
        self._take_roles(role)
        self.gains: list[Array] | None = None
        """For each band, what its whitened features are multiplied by as they are read."""
        self.valid = device.put(self._series([cells >= 0 for cells in design.cells]))
        size = 4 * len(self) * sum(self.widths)
        self.home: Device = device if size <= card_room or device.is_host else HOST
        """Where the frames are gathered."""
        stay = isinstance(frames[0][0], NpyFile) and size > max(room, card_room)
        self.stores = [
            FramesOnDisk(runs, self.firsts)
            if stay
            else FramesInMemory(runs, self.firsts, self.home)
            for runs in frames
        ]
        self._starts = self.home.put(self.starts)
        self._reach = self.home.put(np.arange(self.segment + self.overhang)[:, None])
        self._within = device.put(np.arange(self.segment)[:, None])

    def _take_roles(self, role: list[NDArray[np.int8]]) -> None:
        self.role = self._series(role)
        self.training, self.stopping = (self.device.put(self.role == at) for at in (TRAIN, STOP))

    def variant(self, role: list[NDArray[np.int8]] | None, gains: list[Array] | None) -> "Samples":
        """The same frames, with another stopping set or with `gains`."""
        other = copy(self)
        other.gains = gains and [self.device.put(each, np.float32) for each in gains]
        if role is not None:
            other._take_roles(role)
        return other

    def _series(self, runs: Sequence[Array]) -> Array:
        series = np.zeros(len(self.segments) * self.segment, runs[0].dtype)
        for first, each in zip(self.places, runs, strict=True):
            series[first : first + len(each)] = each
        return series

    def responses(self, which: Any, as_counts: bool = False) -> tuple[Array, Array]:
        """The series of the targets with these ascending indices, and where they are observed."""
        design, device, width = self.design, self.device, int(which[-1] - which[0]) + 1
        values = device.zeros((len(which), len(self.role)), np.float64)
        rows = max(READ_ROWS // -(-width // 4), device.tile(0) // (2 * width), 1)
        for run, start, stop in design.blocks(rows):
            at = slice(self.places[run] + start, self.places[run] + stop)
            if as_counts:
                counts = read_counts(design, run, start, stop, which, CountNoise())[0]
                values[:, at] = device.put(device.put(counts), np.float64).T
            else:
                values[:, at] = design.targets(run, start, stop, np.float64, which, device).T
        present = device.put(design.present[:, which].T)
        present = device.xp.take(present, self.numbers(self.runs), axis=1)
        return values, self.where(self.valid, present)

    def where(self, flags: Array, by_segment: Array) -> Array:
        """A series of `flags`, but only in the segments that are flagged, (targets, segments)."""
        xp = self.device.xp
        both = xp.reshape(flags, (-1, self.segment)) & by_segment[:, :, None]
        return xp.reshape(both, (by_segment.shape[0], -1))

    def numbers(self, values: Indices) -> Array:
        """Indices on the device. They cross the bus in as few bytes as will do."""
        if self.device.is_host:
            return values
        narrow = np.int16 if len(self.segments) < 2**15 else np.int32
        return self.device.put(values.astype(narrow), np.int64)

    def part(self, series: Array, segments: Array) -> Array:
        """Some `segments` of series, end to end."""
        xp, count = self.device.xp, series.shape[0]
        by_segment = xp.reshape(series, (count, -1, self.segment))
        return xp.reshape(xp.take(by_segment, segments, axis=1), (count, -1))

    def holding(self, role: int) -> Indices:
        """The segments with a sample in that role."""
        return np.flatnonzero((self.role.reshape(-1, self.segment) == role).any(axis=1))

    def batches(self, segments: Indices, there: Array | None = None) -> list[Batch]:
        """One for each row of `segments`, read at once. `there` are their `numbers`, if at hand."""
        xp, count = self.home.xp, segments.shape[1]
        if self.home.is_host:
            there = segments
        elif there is None:
            there = self.numbers(segments)
        starts = xp.take(self._starts, xp.reshape(there, (-1,)), axis=0)
        rows = xp.reshape(starts, (-1, 1, count)) + self._reach
        frames = [self.device.put(store.read(rows)) for store in self.stores]
        if self.gains:
            frames = [each * gains for each, gains in zip(frames, self.gains, strict=True)]
        return [
            Batch([each[index, ...] for each in frames], count * self.segment, count)
            for index in range(len(segments))
        ]

    def places_of(self, segments: Array) -> Array:
        """Where in a series the samples of `batches` are, batch after batch."""
        return self.device.xp.reshape(self.segment * segments[:, None, :] + self._within, (-1,))

    def shuffled(self, segments: Indices, generator: np.random.Generator) -> Iterator[Indices]:
        """Batches of segments, epoch after epoch, without end."""
        count = max(1, round(len(segments) / self.per_batch))
        # Only equal batches are gathered together, so an epoch of large ones omits a few segments.
        spare = len(segments) % count if self.per_batch * self.segment > BATCH else 0
        while True:
            yield from np.array_split(
                generator.permutation(segments)[: len(segments) - spare], count
            )
