"""XᵀX, XᵀY and the sums of squares of each cell, which are all that ridge needs of its samples.

Those of two parts add up to those of the whole. Streaming, folds, clusters, checkpoints and adding
runs all rest on that.
"""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band, band_slices
from encoding.design.recording import Recording
from streams.compute.algebra import column_sums, crossed, zeroed
from streams.compute.devices import HOST, Array, Device, to_host
from streams.compute.resident import fetch, keep
from streams.matrices import Flags, Indices, Matrix
from streams.sources import spans
from streams.storage.records import storable

BLOCK_ROWS = 8192
"""The most samples whose products are summed in single precision."""
SPAN = 2**18
"""Samples whose moments are summed in one step."""
_CACHED_VALUES = 2**18


@dataclass(frozen=True, eq=False)
class Piece:
    """The samples of a run, from `start` on, that `chosen` flags."""

    run: int
    recording: Recording
    start: int
    chosen: Flags

    def blocks(self, rows: int) -> Iterator[tuple[int, int, Flags]]:
        """(first, last, flags) for each block that has a chosen sample."""
        whole = self.recording.response.nuisance is not None  # its projection needs the whole run
        for first, last in spans(0, len(self.chosen), len(self.chosen) if whole else rows):
            if self.chosen[first:last].any():
                yield self.start + first, self.start + last, self.chosen[first:last]


@storable("target moments")
@dataclass(frozen=True, eq=False)
class TargetMoments:
    """For a block of targets. Products are about each piece's mean, and means about the run's."""

    first: int
    products: Matrix
    """(targets, columns)."""
    means: Matrix
    squares: Matrix
    """(pieces, targets)."""


@storable("moments")
@dataclass(frozen=True, eq=False)
class Moments:
    runs: Indices
    counts: Indices
    means: Matrix
    """(pieces, columns)."""
    gram: Matrix | None
    targets: list[TargetMoments]

    def block(self, columns: slice, device: Device = HOST) -> TargetMoments:
        """The moments of some targets, however they were blocked when they were summed.

        The products are on `device`, and must not be changed.
        """
        cuts = [
            (each, slice(max(columns.start - each.first, 0), columns.stop - each.first))
            for each in self.targets
            if each.first < columns.stop and columns.start < each.first + len(each.products)
        ]
        products = [fetch(each.products, device, cut) for each, cut in cuts]
        return TargetMoments(
            columns.start,
            products[0] if len(products) == 1 else device.xp.concat(products),
            np.concatenate([each.means[:, cut] for each, cut in cuts], axis=1),
            np.concatenate([each.squares[:, cut] for each, cut in cuts], axis=1),
        )


def accumulate(
    pieces: Sequence[Piece],
    bands: Sequence[Band],
    columns: slice,
    with_gram: bool,
    rows: int,
    device: Device,
    dtype: Any,
) -> Moments:
    """The moments of `pieces` for a block of targets, reading `rows` samples at a time."""
    xp = device.xp
    size, n_targets = sum(band.size for band in bands), columns.stop - columns.start
    shifting = max(band.n_lags for band in bands) > 1 and all(b.basis is None for b in bands)
    shifts = _ShiftedGram(bands, device)
    gram = None
    products = device.zeros((size, n_targets), np.float64)
    sums_x = device.zeros((len(pieces), size), np.float64)
    sums_y = device.zeros((2, len(pieces), n_targets), np.float64)
    for index, piece in enumerate(pieces):
        recording = piece.recording
        for first, last, chosen in piece.blocks(rows):
            responses = recording.response.read(first, last, columns, dtype, device)
            responses = zeroed(responses, ~chosen, device)
            sums_y[0, index, :] += column_sums(responses, device)
            sums_y[1, index, :] += column_sums(responses, device, squared=True)
            right = [responses, device.put(chosen[:, None], dtype)]
            if shifting and recording.response.nuisance is None:
                windows = recording.windows(bands, first - 1, last, device, dtype)
                cross = shifts.add(windows, right, chosen, with_gram)
            else:
                design = recording.design(bands, first, last, device, dtype)
                design = design if chosen.all() else design * right[1]
                cross = crossed(design, xp.concat(right, axis=1), BLOCK_ROWS, device)
                if with_gram:
                    gram = crossed(design, design, BLOCK_ROWS, device, gram)
            products += cross[:, :n_targets]
            sums_x[index, :] += cross[:, n_targets]
    counts = np.array([np.count_nonzero(piece.chosen) for piece in pieces])
    means_x = sums_x / device.put(counts[:, None], np.float64)
    centred = device.empty((n_targets, size), dtype)
    centred[...] = xp.astype(products.T - sums_y[0, ...].T @ means_x, centred.dtype, copy=False)
    total = None
    if with_gram:
        total = keep(_centred_gram(gram, shifts, sums_x, means_x, dtype), device)
    sums, squares = to_host(sums_y)
    means_y = sums / counts[:, None]
    targets = TargetMoments(columns.start, keep(centred, device), means_y, squares - sums * means_y)
    runs = np.array([piece.run for piece in pieces])
    return Moments(runs, counts, to_host(means_x), total, [targets])


class _ShiftedGram:
    """XᵀX of lagged features, at a cost linear in the number of lags.

    Moving both lags on by one changes a block of XᵀX only by the samples at the ends of each
    stretch. So the products with each band's first lag, and those ends, give all the rest.
    """

    def __init__(self, bands: Sequence[Band], device: Device) -> None:
        self.bands, self.device = bands, device
        self.leading: Array | float = 0.0
        self.ends: Array | None = None
        self.waiting: list[tuple[Array, NDArray[Any]]] = []

    def add(
        self, windows: list[Array], right: list[Array], chosen: Flags, with_gram: bool
    ) -> Array:
        """Add a block whose windows begin one sample early. Returns Xᵀ `right`."""
        xp, pairs = self.device.xp, list(zip(self.bands, windows, strict=True))
        width = sum(part.shape[1] for part in right)
        if with_gram:
            leading = [window[band.n_lags :, :] for band, window in pairs]
            right = right + (leading if chosen.all() else [part * right[-1] for part in leading])
            change = np.diff(np.concatenate([[0], chosen, [0]]))
            at, terms = np.flatnonzero(change)[:, None], []
            for band, window in pairs:
                # Each lag takes the ends of the one before it. The first has no use for any.
                rows = self.device.put((at + band.last - np.roll(band.lags, 1)).ravel())
                terms.append(xp.reshape(xp.take(window, rows, axis=0), (len(at), band.size)))
            if sum(len(signs) for _, signs in self.waiting) > 1024:
                part = operator.matmul(*self._waiting_ends())
                if self.ends is not None:
                    part += self.ends
                self.ends = part
                del part
            self.waiting.append((xp.concat(terms, axis=1), change[change != 0]))
        joined = xp.concat(right, axis=1)
        lagged = [term for band, window in pairs for term in band.terms_of(window[1:, :])]
        if not self.device.is_host:  # one large product is worth a copy there
            lagged = [xp.concat(lagged, axis=1)]
        total = xp.concat([crossed(term, joined, BLOCK_ROWS, self.device) for term in lagged])
        if with_gram:
            self.leading = self.leading + total[:, width:]
        return total[:, :width]

    def _waiting_ends(self) -> tuple[Array, Array]:
        """Two matrices whose product is what the `waiting` rows add to `ends`."""
        xp, (rows, signs) = self.device.xp, zip(*self.waiting, strict=True)
        ends, self.waiting = xp.astype(xp.concat(rows), xp.float64), []
        return ends.T * self.device.put(np.concatenate(signs), np.float64), ends

    def slabs(self) -> Iterator[tuple[slice, Array]]:
        """The rows of XᵀX in float64, as many at a time as stay in the cache."""
        leading, size = self.leading, sum(band.size for band in self.bands)
        assert not isinstance(leading, float)
        left, right = self._waiting_ends()
        places = np.cumsum([0, *(band.width for band in self.bands)]).tolist()
        layout = list(zip(self.bands, band_slices(self.bands), places, strict=False))
        for band, rows, place in layout:
            down, before = band.width, None
            step = down * max(1, self.device.tile(_CACHED_VALUES) // (down * size))
            for first, last in spans(rows.start, rows.stop, step):
                slab = left[first:last, :] @ right
                if self.ends is not None:
                    slab += self.ends[first:last, :]
                for other, columns, at in layout:
                    own = slice(columns.start, columns.start + other.width)
                    slab[:, own] = leading[first:last, at : at + other.width]
                for top in range(0, last - first, down):
                    term = slab[top : top + down, :]
                    if before is None:
                        term[...] = leading[:, place : place + down].T
                    else:
                        for other, columns, _ in layout:
                            later = term[:, columns.start + other.width : columns.stop]
                            later += before[:, columns.start : columns.stop - other.width]
                    before = term
                yield slice(first, last), slab


def _centred_gram(
    plain: Array | None, shifts: _ShiftedGram, sums: Array, means: Array, dtype: Any
) -> Array:
    """What was summed in either way, about each piece's `means`."""
    device = shifts.device
    # BLAS is not asked for a product over one row, and NumPy's own is slow.
    sums, means = (device.xp.concat([each, 0 * each[:1, :]]) for each in (sums, means))
    size = sums.shape[1]
    gram, step = device.empty((size, size), dtype), max(1, device.tile(_CACHED_VALUES) // size)
    unshifted = ((slice(*span), None) for span in spans(0, size, step))
    for rows, slab in unshifted if isinstance(shifts.leading, float) else shifts.slabs():
        change = sums[:, rows].T @ -means
        if slab is not None:
            change += slab
        if plain is not None:
            change += plain[rows, :]
        gram[rows, :] = change if device.is_host else device.put(change, dtype)
    return gram


def merge(
    parts: Sequence[Moments], columns: slice, with_gram: bool, device: Device = HOST
) -> Moments:
    """The moments of all the `parts` together, for a block of targets."""

    def total(matrices: Iterator[Array]) -> Matrix:
        first = next(matrices)
        summed = device.xp.astype(first, device.xp.float64)
        for matrix in matrices:
            summed += matrix
        return keep(device.xp.astype(summed, first.dtype), device)

    means, squares = [], []

    def products() -> Iterator[Any]:
        for part in parts:
            block = part.block(columns, device)
            means.append(block.means)
            squares.append(block.squares)
            yield block.products

    summed, grams = total(products()), [part.gram for part in parts]
    return Moments(
        np.concatenate([part.runs for part in parts]),
        np.concatenate([part.counts for part in parts]),
        np.concatenate([np.asarray(part.means) for part in parts]),
        total(fetch(gram, device) for gram in grams if gram is not None) if with_gram else None,
        [TargetMoments(columns.start, summed, np.concatenate(means), np.concatenate(squares))],
    )
