"""Finding samples that repeat an earlier stimulus, so that they stay on one side of a fold."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.solvers.lagged import Band
from streams.matrices import Matrix, row_blocks

Identities = NDArray[np.uint64]

# One-hot labels carry under 3 bits by the measure below, and a handful of levels about as many.
_FEWEST_BITS = 6
# So few stimuli, each shown often, are conditions: nothing could be learnt about unseen ones.
_MOST_CONDITIONS = 8
_PAIRS = 256
_SUMS = 8
_DROPPED_BITS = 15


def identify(features: Sequence[Matrix], bands: Sequence[Band]) -> Identities | None:
    """A hash of all that each sample's lags see, or 0 where that is a blank screen.

    None if the features are so plain, as class labels are, that they would repeat by chance.
    """
    length, generator = len(features[0]), np.random.default_rng(0)
    used = [
        (matrix, band, *_signature(matrix, generator))
        for matrix, band in zip(features, bands, strict=True)
        if band.identifies and not band.categorical
    ]
    seen = sum(bits * band.n_lags for _, band, _, bits in used)
    if sum(bits for *_, bits in used) < _FEWEST_BITS or seen < 2 * math.log2(length) + 8:
        return None
    identities, kinds = np.zeros(length, np.uint64), 0
    for matrix, band, signature, _ in used:
        frames = np.concatenate([_hashes(signature(block)) for block in row_blocks(matrix)])
        values, counts = np.unique(frames, return_counts=True)
        kinds = max(kinds, len(values))
        if len(counts) > 1 and counts.max() > 3 * np.partition(counts, -2)[-2]:
            frames[frames == values[counts.argmax()]] = 0
        padded = np.pad(frames, (max(band.last, 0), max(-band.first, 0)))
        for key, lag in zip(_keys(generator, band.n_lags), band.lags, strict=True):
            identities += key * padded[max(band.last, 0) - lag :][:length]
    return None if kinds <= _MOST_CONDITIONS and length >= 4 * kinds else identities


def _signature(
    matrix: Matrix, generator: np.random.Generator
) -> tuple[Callable[[NDArray[Any]], NDArray[Any]], float]:
    """What to hash of each sample, and about how many bits that carries.

    Computed features differ by rounding with their place in a run, so a few random sums of them
    are rounded coarsely. Where a large offset would leave nothing of those, values are kept whole.
    """
    width = matrix.shape[1]
    mixing = np.eye(width) if width <= _SUMS else generator.random((width, _SUMS)) - 0.25

    def rounded(block: NDArray[Any]) -> NDArray[Any]:
        sums = (block @ mixing.astype(np.result_type(block, np.float32))).astype(np.float32)
        return np.asarray((sums.view(np.uint32) + 2 ** (_DROPPED_BITS - 1)) >> _DROPPED_BITS)

    count = min(len(matrix), max(16, min(_PAIRS, 2**22 // width)))
    starts = np.linspace(0, len(matrix) - max(1, count // 4), 4).astype(int)
    sample = np.concatenate([matrix[start : start + max(1, count // 4)] for start in starts])
    whole, coarse = _bits(sample), _bits(rounded(sample))
    distinct = [len(np.unique(_hashes(each))) for each in (rounded(sample), sample)]
    if 2 * coarse >= min(whole, _SUMS * math.log2(distinct[1])) and 2 * distinct[0] > distinct[1]:
        return rounded, whole
    return np.asarray, whole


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


def find_repeats(
    identities: Sequence[Identities | None], lengths: Sequence[int]
) -> list[tuple[NDArray[np.intp], NDArray[np.intp]]]:
    """For each run, its samples that are repeats, and where among all samples each first occurs."""
    known = np.concatenate([np.zeros(0, np.uint64), *(i for i in identities if i is not None)])
    known.sort()
    twice = np.unique(known[1:][known[1:] == known[:-1]])
    twice = twice[twice != 0]
    first = np.full(len(twice), sum(lengths), np.intp)
    repeats = []
    for hashes, start in zip(identities, np.cumsum([0, *lengths]), strict=False):
        samples = which = np.zeros(0, np.intp)
        if hashes is not None and len(twice):
            which = np.minimum(np.searchsorted(twice, hashes), len(twice) - 1)
            samples = np.flatnonzero(twice[which] == hashes)
            which = which[samples]
            np.minimum.at(first, which, start + samples)
        later = first[which] < start + samples
        repeats.append((samples[later], first[which][later]))
    return repeats
