"""Repeats as the first release found them: by hashes of lagged features.

Its models hold those hashes, and moments summed by the folds that came of them, so `update` must
hash their new runs alike. Nothing else uses this, and none of its numbers may change.
"""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from streams.matrices import Matrix, row_blocks

Identities = NDArray[np.uint64]
"""One hash a sample or, as (samples, 2), two. Samples that share either are repeats."""

# One-hot labels carry under 3 bits by the measure below, and a handful of levels about as many.
_FEWEST_BITS = 6
# So few stimuli, each shown often, are conditions: nothing could be learnt about unseen ones.
_MOST_CONDITIONS = 8
# Frames that are mostly background, as in sparse noise, map a field one place at a time.
_FEWEST_BITS_A_FEATURE = 0.5
_PAIRS = 256
_SUMS = 8
_DROPPED_BITS, _FINE_DROPPED_BITS = 15, 9
# A frame is also compared with those of all other runs.
_SPARE_BITS = 12


class LaggedBand(Protocol):
    @property
    def width(self) -> int: ...
    @property
    def lags(self) -> range: ...
    @property
    def identifies(self) -> bool: ...
    @property
    def categorical(self) -> bool: ...


def identify(features: Sequence[Matrix], bands: Sequence[LaggedBand]) -> Identities | None:
    """A hash of all that each sample's lags see, or 0 where that is a blank screen.

    Images that recur in a new order share no such window. So a second hash is of the one
    frame at the middle lag, which is the best guess at the one that drives the sample most.

    None if the features are so plain, as class labels are, that they would repeat by chance.
    """
    length, generator = len(features[0]), np.random.default_rng(0)
    used = [
        (matrix, band, _Signature(matrix, generator))
        for matrix, band in zip(features, bands, strict=True)
        if band.identifies and not band.categorical
    ]
    a_frame, telling = sum(each.bits for *_, each in used), 2 * math.log2(length) + 8
    if (
        a_frame < _FEWEST_BITS
        or sum(each.bits * len(band.lags) for _, band, each in used) < telling
    ):
        return None
    by_frame = (
        any(len(band.lags) > 1 for _, band, _ in used)
        and a_frame >= _FEWEST_BITS_A_FEATURE * sum(band.width for _, band, _ in used)
        and sum(each.fine_bits() for *_, each in used) >= telling + _SPARE_BITS
    )
    windows, middles = np.zeros((2, length), np.uint64)
    kinds = 0
    for matrix, band, signature in used:
        frames, fine = np.hstack([signature.hashes(block) for block in row_blocks(matrix)])
        values, counts = np.unique(frames, return_counts=True)
        kinds = max(kinds, len(values))
        if len(counts) > 1 and counts.max() > 3 * np.partition(counts, -2)[-2]:
            frames[frames == values[counts.argmax()]] = 0
        keys = _keys(generator, len(band.lags))
        for key, lag in zip(keys, band.lags, strict=True):
            windows += key * _delayed(frames, lag)
        middles += keys[0] * _middle(np.where(frames == 0, 0, fine), band)
    if kinds <= _MOST_CONDITIONS and length >= 4 * kinds:
        return None
    return np.stack([windows, middles], axis=1) if by_frame else windows


def _delayed(frames: Identities, lag: int) -> Identities:
    return np.pad(frames, (max(lag, 0), max(-lag, 0)))[max(-lag, 0) :][: len(frames)]


def _middle(frames: Identities, band: LaggedBand) -> Identities:
    """The frame at the middle lag or, where that is blank, at a lag beside it."""
    middle, filled = (band.lags[0] + band.lags[-1]) // 2, frames
    for step in (step for step in (1, -1) if middle + step in band.lags):
        filled = np.where(filled == 0, _delayed(frames, step), filled)
    return _delayed(filled, middle)


class _Signature:
    """What to hash of each sample. `bits` is about how much a sample carries.

    Computed features differ by rounding with their place in a run, so a few random sums of them
    are rounded coarsely. Where a large offset would leave nothing of those, values are kept whole.
    A frame that must tell by itself is rounded finely.
    """

    def __init__(self, matrix: Matrix, generator: np.random.Generator) -> None:
        width = matrix.shape[1]
        self.mixing = np.eye(width) if width <= _SUMS else generator.random((width, _SUMS)) - 0.25
        count = min(len(matrix), max(16, min(_PAIRS, 2**22 // width)))
        starts = np.linspace(0, len(matrix) - max(1, count // 4), 4).astype(int)
        sample = np.concatenate([matrix[start : start + max(1, count // 4)] for start in starts])
        self.bits, self.examples = _bits(sample), self._sums(sample)
        coarse = _rounded(self.examples, _DROPPED_BITS)
        distinct = [len(np.unique(_hashes(each))) for each in (coarse, sample)]
        enough = 2 * _bits(coarse) >= min(self.bits, _SUMS * math.log2(distinct[1]))
        self.rounds = enough and 2 * distinct[0] > distinct[1]

    def _sums(self, block: NDArray[Any]) -> NDArray[np.float32]:
        mixing = self.mixing.astype(np.result_type(block, np.float32))
        return np.asarray(block @ mixing, np.float32)

    def hashes(self, block: NDArray[Any]) -> Identities:
        """(2, samples): coarse, and fine."""
        if not self.rounds:
            return np.stack([_hashes(np.asarray(block))] * 2)
        sums = self._sums(block)
        return np.stack([_hashes(_rounded(sums, n)) for n in (_DROPPED_BITS, _FINE_DROPPED_BITS)])

    def fine_bits(self) -> float:
        """What the fine hash carries. Features that vary together count once."""
        steps = np.abs(self.examples).max(axis=0) * 2.0 ** (_FINE_DROPPED_BITS * self.rounds - 23)
        counted = self.examples / np.where(steps > 0, steps, 1).astype(np.float64)
        spreads = np.linalg.svdvals(counted - counted.mean(axis=0)) / math.sqrt(len(counted))
        return min(self.bits, float(np.log2(np.maximum(spreads, 1)).sum()))


def _rounded(sums: NDArray[np.float32], dropped: int) -> NDArray[np.uint32]:
    return np.asarray((sums.view(np.uint32) + 2 ** (dropped - 1)) >> dropped)


def _keys(generator: np.random.Generator, count: int) -> Identities:
    return generator.integers(2**64, size=count, dtype=np.uint64) | np.uint64(1)


def _hashes(block: NDArray[Any]) -> Identities:
    if block.dtype.itemsize < 4:
        block = block.astype(np.float32)
    words = np.ascontiguousarray(block).view(np.uint32)
    hashes: Identities = np.einsum(
        "ij,j->i", words, _keys(np.random.default_rng(1), words.shape[1])
    )
    return hashes ^ (hashes >> np.uint64(29))


def _bits(sample: NDArray[Any]) -> float:
    """How surprising it would be for two rows to agree, if their columns were independent."""
    shuffled = sample[np.random.default_rng(0).permutation(len(sample))]
    agreement = np.maximum((sample == shuffled).mean(axis=0), 1 / _PAIRS)
    return float(-np.log2(agreement).sum())


def origins(identities: Sequence[Identities | None], lengths: Sequence[int]) -> NDArray[np.intp]:
    """For each sample of all runs, where among them it first occurs."""
    starts = np.cumsum([0, *lengths])
    first = np.arange(starts[-1])
    for column in range(2):
        hashes = np.zeros(starts[-1], np.uint64)
        for each, start in zip(identities, starts, strict=False):
            if each is not None and len(each.shape) > column:
                hashes[start : start + len(each)] = np.reshape(each[:], (len(each), -1))[:, column]
        ordered = np.sort(hashes[hashes != 0])
        samples = np.flatnonzero(np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]]))
        _, earliest, which = np.unique(hashes[samples], return_index=True, return_inverse=True)
        first[samples] = np.minimum(first[samples], samples[earliest][which])
    while (first[first] != first).any():  # a repeat by one hash of a repeat by the other
        first = first[first]
    return first
