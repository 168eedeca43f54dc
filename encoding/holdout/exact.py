"""Frames and stretches that come again exactly, or but for rounding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from encoding.holdout.distinctive import telling_bits
from encoding.holdout.marks import EXACT_SUMS, Hashes, hashed
from streams.matrices import Indices, Matrix, Values
from streams.sources import spans

_SHORTEST, _LONGEST = 4, 256


@dataclass(frozen=True, eq=False)
class Grid:
    """A fine grid over frames' sums, whose cells can tell `bits` apart."""

    centre: Values
    to_cells: Values
    bits: float

    @classmethod
    def of(cls, sketches: Sequence[Matrix]) -> "Grid":
        """From a few of the runs' `sketches`, which are taken end to end."""
        *starts, count = np.cumsum([0, *map(len, sketches)]).tolist()
        step = max(1, count // 4096)
        rows = (np.arange(-at % step, len(e), step) for e, at in zip(sketches, starts, strict=True))
        picked = [
            each[own] if isinstance(each, np.ndarray) else each.pick(own)
            for each, own in zip(sketches, rows, strict=True)
            if len(own)
        ]
        some = np.concatenate(picked, dtype=np.float64)[:, :EXACT_SUMS]
        centre, spread = some.mean(axis=0), some.std(axis=0)
        spread = np.where(spread > 0, spread, np.maximum(np.abs(centre), 1))
        variances, axes = np.linalg.eigh(
            np.atleast_2d(np.cov((some - centre) / spread, rowvar=False))
        )
        widths = np.sqrt(np.maximum(variances, 1e-4))
        cell = min(2e-3, 0.2 / math.sqrt(count))
        rounding = np.finfo(np.float32).eps * np.abs(centre) / spread
        levels = np.sqrt(np.maximum(variances, 0)) / np.maximum(
            widths * cell, np.abs(axes.T) @ rounding
        )
        bits = float(np.log2(np.maximum(4 * levels, 1)).sum())
        return cls(centre, axes / spread[:, None] / (widths * cell), bits)

    def tokens(self, sketches: Sequence[NDArray[np.float32]]) -> Hashes:
        """A hash of each frame's cell."""
        keys = hashed(np.arange(len(self.centre))) | np.uint64(1)
        tokens, done = np.empty(sum(map(len, sketches)), np.uint64), 0
        for sums in sketches:
            for first, last in spans(0, len(sums), 2**14):
                places = (sums[first:last, :EXACT_SUMS] - self.centre) @ self.to_cells
                # Off centre, as symmetric values would lie on the cells' borders.
                cells = np.floor(places + 0.371).astype(np.int64)
                tokens[done : (done := done + last - first)] = cells.view(np.uint64) @ keys
        return tokens


def tokens_of(sketches: Sequence[NDArray[np.float32]]) -> tuple[Hashes, float]:
    """The runs' tokens in a grid of their own, and its bits."""
    grid = Grid.of(sketches)
    return grid.tokens(sketches), grid.bits


def recurrences(hashes: Hashes) -> int:
    """How many are not the first of their value. They are sorted in place."""
    hashes.sort()
    return int(np.count_nonzero(hashes[1:] == hashes[:-1]))


def first_of(hashes: NDArray[np.integer]) -> Indices:
    """Where each first occurs."""
    _, first, which = np.unique(hashes, return_index=True, return_inverse=True)
    return np.asarray(first[which])


def _counts(hashes: Hashes) -> Indices:
    _, which, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    return np.asarray(counts[which])


def _windows(tokens: Hashes, length: int) -> Hashes:
    """A hash of each `length` consecutive tokens."""
    covered = 1
    while covered < length:
        step = min(covered, length - covered)
        tokens, covered = hashed(tokens[:-step], tokens[step:]), covered + step
    return tokens


def _beyond_chance(tokens: Hashes, length: int) -> int:
    """A length at which the stretches that recur are not just the longest of many shorter ones.

    Laps of a track agree for longer than their surprise suggests, but ever fewer do as they go on.
    """

    def stretches(size: int) -> int:
        windows = _windows(tokens, size)
        again = first_of(windows) < np.arange(len(windows))
        return int(np.count_nonzero(np.diff(again.view(np.int8), prepend=0) > 0))

    shorter = stretches(length // 2)
    while length < len(tokens) and (longer := stretches(length)) < 0.8 * shorter:
        length, shorter = 2 * length, longer
    return length


def repeated_stretches(
    tokens: Hashes,
    run: NDArray[np.integer],
    usual_bits: float,
    wanders: bool,
    least_bits: float = 0,
) -> Indices:
    """For each token, its first showing as part of a stretch too long to recur by chance.

    A token carries as many bits as it surprises, given the two before. The frames of a clip never
    surprise, so each also has `usual_bits`, shared out among its showings in its run: the cycles
    of a wave add up to one cycle. A signal that `wanders` may be behaviour.
    """
    earlier, needed = np.arange(len(tokens)), max(telling_bits(len(tokens)), least_bits)
    if len(tokens) < 2 * _SHORTEST or not recurrences(_windows(tokens, _SHORTEST)):
        return earlier
    triples = _windows(tokens, 3)
    counts = _counts(triples)
    contexts = _counts(_windows(tokens, 2)[:-1])
    surprise = np.log2(contexts / counts)
    bits = np.maximum(surprise, usual_bits / _counts(hashed(triples, run[2:])))
    totals = np.cumsum(np.pad(bits, (3, 0), "edge"))
    # A stimulus may mix stretches that carry much with stretches that carry little.
    length = int(np.clip(1.1 * needed / bits[counts > 1].mean() + 1, _SHORTEST, _LONGEST))
    sizes = [math.ceil(needed / usual_bits), length, 4 * length]
    if wanders and np.mean(surprise[contexts > 1] > 0) > 0.5 and length < len(tokens):
        least = _beyond_chance(tokens, length)
        sizes = [least, max(least, 4 * length)]
    for size in dict.fromkeys(sizes):
        if size >= len(tokens):
            continue
        starts = np.flatnonzero(run[: len(run) - size + 1] == run[size - 1 :])
        first = starts[first_of(_windows(tokens, size)[starts])]
        telling = (first < starts) & (totals[starts + size] - totals[starts] >= needed - 1e-6)
        latest, shift = np.full(len(tokens), -size), np.zeros(len(tokens), np.intp)
        latest[starts[telling]], shift[starts] = starts[telling], starts - first
        latest = np.maximum.accumulate(latest)
        inside = np.flatnonzero(np.arange(len(tokens)) - latest < size)
        earlier[inside] = np.minimum(earlier[inside], inside - shift[latest[inside]])
    return earlier
