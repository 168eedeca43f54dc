"""Finding samples that repeat an earlier stimulus, so that they stay on one side of a fold."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from encoding.solvers.lagged import Band
from streams.matrices import Matrix, row_blocks

Identities = NDArray[np.uint64]

# One-hot labels carry under 3 bits by the measure below, and a handful of levels about as many.
_FEWEST_BITS = 6
_PAIRS = 256


def identify(features: Sequence[Matrix], bands: Sequence[Band]) -> Identities | None:
    """A hash of all that each sample's lags see, or 0 where that is a blank screen.

    None if the features are so plain, as class labels are, that they would repeat by chance.
    """
    length = len(features[0])
    pairs = [(matrix, band) for matrix, band in zip(features, bands, strict=True)]
    pairs = [(matrix, band) for matrix, band in pairs if not band.categorical]
    bits = [_bits(matrix) for matrix, _ in pairs]
    seen = sum(each * band.n_lags for each, (_, band) in zip(bits, pairs, strict=True))
    if sum(bits) < _FEWEST_BITS or seen < 2 * math.log2(length) + 8:
        return None
    generator = np.random.default_rng(0)
    identities = np.zeros(length, np.uint64)
    for matrix, band in pairs:
        words = matrix.shape[1] * max(1, matrix.dtype.itemsize // 4)
        keys = generator.integers(2**64, size=words + band.n_lags, dtype=np.uint64) | np.uint64(1)
        frames = np.concatenate([_hashes(block, keys[:words]) for block in row_blocks(matrix)])
        values, counts = np.unique(frames, return_counts=True)
        if len(counts) > 1 and counts.max() > 3 * np.partition(counts, -2)[-2]:
            frames[frames == values[counts.argmax()]] = 0
        padded = np.pad(frames, (max(band.last, 0), max(-band.first, 0)))
        for key, lag in zip(keys[words:], band.lags, strict=True):
            identities += key * padded[max(band.last, 0) - lag :][:length]
    return identities


def _hashes(block: NDArray[np.generic], keys: Identities) -> Identities:
    if block.dtype.itemsize < 4:
        block = block.astype(np.float32)
    words = np.ascontiguousarray(block).view(np.uint32)
    hashes: Identities = np.einsum("ij,j->i", words, keys)
    return hashes ^ (hashes >> np.uint64(29))


def _bits(matrix: Matrix) -> float:
    """How surprising it would be for two samples to agree, if their columns were independent."""
    count = min(len(matrix), max(16, min(_PAIRS, 2**22 // matrix.shape[1])))
    starts = np.linspace(0, len(matrix) - count // 4, 4).astype(int)
    sample = np.concatenate([matrix[start : start + max(1, count // 4)] for start in starts])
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
