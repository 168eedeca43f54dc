"""Held-out samples as the tests read them: in pieces, with repeats rotated (see `rotation`)."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from encoding.scores import Paired, Span, most_columns
from encoding.statistics.neighbours import Neighbours
from encoding.statistics.rotation import Rotation
from streams.compute.devices import Array, Device
from streams.matrices import Values


@dataclass(frozen=True)
class LayerPiece:
    """The `count` valid samples of one layer that lie in [first, last) of a run."""

    run: int
    first: int
    last: int
    layer: int
    count: int


class ShowingLayers:
    """Layer 0 is the first showings, and layer 1 the later ones, if there are any.

    Attributes
    ----------
    counts : The valid samples, (layers, runs).
    weights : The same, with a first showing counted once for each of its showings.
    """

    def __init__(self, paired: Paired, device: Device) -> None:
        self.paired, self.device = paired, device
        self.counts = self.weights = np.array([[each.count for each in paired.inputs]])
        self.starts = np.cumsum([0, *self.counts[0]])
        self.rotation: Rotation | None = None
        if paired.origins is not None:
            kept = (slice(None) if each.valid is None else each.valid for each in paired.inputs)
            origins = [own[rows] for own, rows in zip(paired.origins, kept, strict=True)]
            rotation = Rotation(np.concatenate(origins))
            if len(rotation.samples):
                self.rotation = rotation
                flags = np.array([~rotation.later, rotation.later])
                self.counts = np.add.reduceat(flags, self.starts[:-1], axis=1, dtype=int)
                self.weights = np.add.reduceat(flags * rotation.weight, self.starts[:-1], axis=1)
                times = [self._valid(run) for run in range(len(origins))]
                runs = np.repeat(np.arange(len(times)), np.diff(self.starts))
                self.neighbours = Neighbours(rotation, runs, np.concatenate(times), device)
                self._repeating = np.zeros((len(times), len(times)), bool)
                firsts = rotation.samples[rotation.heads].repeat(rotation.counts)
                self._repeating[runs[firsts], runs[rotation.samples]] = True

    def most_columns(self, rows: int) -> int:
        """How many channels to read together, for pieces of `rows` samples."""
        # A rotation needs all samples at once.
        held = rows if self.rotation is None else max(rows, self.starts[-1] // 2)
        return most_columns(held, self.device)

    def times(self, run: int, layer: int) -> NDArray[np.intp]:
        """Where in a run a layer's samples are."""
        times = self._valid(run)
        if self.rotation is None:
            return times
        return np.asarray(times[self.rotation.later[self._own(run)] == layer])

    def cut(self, run: int, layer: int, parts: int) -> list[LayerPiece]:
        """A layer of a run as consecutive pieces, which share its weight evenly if they can."""
        times = self.times(run, layer)
        parts = min(parts, len(times))
        if not parts:
            return []
        edges = np.arange(parts + 1) * len(times) // parts
        if self.rotation is not None and not layer:
            own = self._own(run)
            total = np.cumsum(self.rotation.weight[own][~self.rotation.later[own]])
            edges = np.searchsorted(total, np.arange(parts + 1) * total[-1] / parts, "right")
            edges = np.maximum.accumulate(edges - np.arange(parts + 1)).clip(0, len(times) - parts)
            edges += np.arange(parts + 1)  # no piece is empty
        return [
            LayerPiece(run, int(times[a]), int(times[b - 1]) + 1, layer, int(b - a))
            for a, b in pairwise(edges)
        ]

    def weight(self, piece: LayerPiece) -> int:
        """How many samples a piece stands for."""
        if self.rotation is None:
            return piece.count
        return int(self.rotation.weight[self._rows(piece)].sum())

    def nuisance(self, piece: LayerPiece) -> Values | None:
        """The drift and confounds that were removed, at a piece's samples."""
        basis = self.paired.inputs[piece.run].nuisance
        if basis is None:
            return None
        times = self.times(piece.run, piece.layer)
        return np.asarray(basis[times[(piece.first <= times) & (times < piece.last)]])

    def present(self, pieces: Sequence[LayerPiece], columns: slice) -> NDArray[np.bool_]:
        """(pieces, channels): whether a piece's run has a channel, or one that repeats it does."""
        present = self.paired.counts[:, columns] > 0
        found = present[[piece.run for piece in pieces]]
        if self.rotation is not None and not present.all():
            for flags, piece in zip(found, pieces, strict=True):
                if not piece.layer:
                    flags |= present[self._repeating[piece.run]].any(axis=0)
        return np.asarray(found)

    def spans_for(self, pieces: Sequence[LayerPiece], longest: int) -> list[Span]:
        """What `rotated` must be given for some `pieces`: those, or else everything."""
        if self.rotation is None:
            return [(piece.run, piece.first, piece.last) for piece in pieces]
        return [
            span
            for run, count in enumerate(np.diff(self.starts))
            for span in self.paired.cut(run, math.ceil(count / longest))
        ]

    def rotated(
        self,
        blocks: Iterable[list[Array]],
        pieces: Sequence[LayerPiece],
        columns: slice,
        tested: Callable[[list[Array]], Sequence[Array]] = tuple,
    ) -> tuple[Iterator[list[Array]], Values | float]:
        """Some series in each of `pieces`, from their (samples, channels) in `spans_for` those.

        Also how many times as much Σ y·ŷ varies as the pieces show. `tested` picks y and ŷ.
        """
        if self.rotation is None:
            return iter(blocks), 1.0
        device, xp, place = self.device, self.device.xp, self.rotation.place
        joined = [xp.concat(series) for series in zip(*blocks, strict=True)]
        inflation = self.neighbours.inflation(*tested(joined)) if self.neighbours.matter else 1.0
        present = self.paired.counts[:, columns] > 0
        by_run = device.put(present[:, :1] if present.all() else present, np.float64)
        runs = np.repeat(np.arange(len(present)), np.diff(self.starts))
        self.rotation.rotate(joined, xp.take(by_run, device.put(runs), axis=0), device)
        wanted = (device.put(place[self._rows(piece)]) for piece in pieces)
        return ([xp.take(series, rows, axis=0) for series in joined] for rows in wanted), inflation

    def _valid(self, run: int) -> NDArray[np.intp]:
        each = self.paired.inputs[run]
        return np.arange(each.count) if each.valid is None else np.flatnonzero(each.valid)

    def _own(self, run: int) -> slice:
        return slice(*self.starts[run : run + 2])

    def _rows(self, piece: LayerPiece) -> NDArray[np.intp]:
        """A piece's places among the valid samples of all runs."""
        assert self.rotation is not None
        valid, edges = self.paired.inputs[piece.run].valid, [piece.first, piece.last]
        edges = edges if valid is None else [int(np.count_nonzero(valid[:edge])) for edge in edges]
        rows = self.starts[piece.run] + np.arange(*edges)
        return np.asarray(rows[self.rotation.later[rows] == piece.layer])
