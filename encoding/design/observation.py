"""Units that were observed for only part of a run.

Every solver and score can leave a channel out of a whole run. So a run is cut wherever a unit is
found or lost, into pieces that share its baseline and its folds. Each piece has a margin of invalid
samples, so that its lags see what they would have seen in the whole run.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.design.bands import Band
from encoding.design.recording import Inputs, Recording, RunPiece
from streams.cleaning import Summary
from streams.matrices import Flags, Indices, LazyMatrix, Matrix, row_blocks
from streams.signals.gaps import flags_of, stretches
from streams.sources import Origins

# A channel with more gaps in a run is broken rather than lost, and is not fitted. So is one that
# does not hold counts, if its NaN come fewer in a row.
_MOST_GAPS, _SHORTEST_GAP = 20, 10
# In samples: room for a regressor that looks at the counts' own past.
_HISTORY = 256


class RowRange(LazyMatrix):
    """Rows [first, last) of another matrix."""

    def __init__(self, matrix: LazyMatrix, first: int, last: int) -> None:
        self.matrix, self.first = matrix, first
        self.shape, self.dtype = (last - first, *matrix.shape[1:]), matrix.dtype
        self.seeks_columns, self.spooled = matrix.seeks_columns, matrix.spooled

    def read(self, start: int, stop: int, columns: slice) -> NDArray[Any]:
        return self.matrix.read(self.first + start, self.first + stop, columns)

    def origins(self, start: int, stop: int) -> Origins:
        return self.matrix.origins(self.first + start, self.first + stop)


def rows_in(piece: RunPiece | None, matrix: Matrix, length: int) -> Matrix:
    """What a piece of this `length` holds of its run's `matrix`."""
    if piece is None:
        return matrix
    first, last = piece.first, piece.first + length
    return RowRange(matrix, first, last) if isinstance(matrix, LazyMatrix) else matrix[first:last]


def in_pieces(whole: Inputs, summary: Summary, bands: Sequence[Band] = ()) -> list[Inputs]:
    """A run, cut so that each unit is observed for all of a piece or for none of it.

    The `summary` of its response shows whether there is any need. If not, it is returned as it is.
    Without `bands` there are no margins, and the pieces laid end to end are the run.
    """
    partial = np.flatnonzero(np.isnan(summary.variance) & ~summary.absent)
    cleaned = whole.nuisance is not None or whole.standardize  # drift and gain are a whole run's
    if not len(partial) or cleaned or whole.kind in (None, "bold"):
        return [whole]
    length = len(whole.response)
    valid = np.ones(length, bool) if whole.valid is None else whole.valid
    if not len(lost := _gaps(whole, partial, valid)):
        return [whole]
    before = max([0, *(max(band.last, _HISTORY) for band in bands)])
    after = max([0, *(-band.first for band in bands)])
    pieces: list[Inputs] = []
    for start, stop in pairwise(np.unique([0, length, *lost.ravel()]).tolist()):
        gone = np.sum((lost[:, 0] <= start) & (start < lost[:, 1]))
        if bands and gone == np.sum(~summary.absent):
            continue  # there is nothing to fit
        first, last = max(0, start - before), min(length, stop + after)
        piece, count = RunPiece(len(pieces), first, length), last - first
        own = valid[first:last] & flags_of(np.array([[start, stop]]) - first, count)
        features = [rows_in(piece, each, count) for each in whole.features]
        response = rows_in(piece, whole.response, count)
        pieces.append(replace(whole, features=features, response=response, valid=own, piece=piece))
    return pieces or [whole]


def _gaps(whole: Inputs, channels: Indices, valid: Flags) -> Indices:
    """(n, 2): the stretches in which one of the `channels` is NaN."""
    rows, found = np.flatnonzero(valid), [np.zeros((0, 2), np.intp)]
    bits = np.concatenate(
        [np.packbits(np.isnan(block[:, channels]), axis=1) for block in row_blocks(whole.response)]
    )[rows]
    for at in range(len(channels)):
        # Among the valid samples, so that the others split nothing.
        gaps = stretches(bits[:, at // 8] & (128 >> at % 8) > 0)
        long = whole.kind == "counts" or (np.diff(gaps) >= _SHORTEST_GAP).all()
        if long and len(gaps) <= _MOST_GAPS:
            found.append(np.r_[0, rows[1:], len(valid)][gaps])
    return np.concatenate(found)


def run_numbers(parts: Sequence[Recording | Inputs]) -> Indices:
    """The whole run that each of some consecutive runs and pieces belongs to."""
    opens = [each.piece is None or each.piece.number == 0 for each in parts]
    return np.asarray(np.cumsum(opens) - 1, np.intp)


def whole_lengths(parts: Sequence[Recording]) -> list[int]:
    """Those of the runs, before any was cut."""
    firsts = (each for each in parts if each.piece is None or each.piece.number == 0)
    return [each.piece.whole if each.piece else each.length for each in firsts]


def spread(values: Sequence[NDArray[Any]], parts: Sequence[Recording | Inputs]) -> list[Any]:
    """From an entry for each sample of each whole run, one for each sample of each part."""
    pairs = zip(run_numbers(parts), parts, strict=True)
    return [rows_in(each.piece, values[run], each.length) for run, each in pairs]


def spread_origins(origins: Indices, parts: Sequence[Recording]) -> Indices:
    """As `spread`, for places among all samples. A piece's invalid sample is its own origin."""
    by_part = spread(np.split(origins, np.cumsum(whole_lengths(parts))[:-1]), parts)
    keys = np.concatenate(by_part)
    margins = np.flatnonzero(np.concatenate([~p.flags() & bool(p.piece) for p in parts]))
    keys[margins] = -1 - margins
    _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
    return np.asarray(firsts[which])
