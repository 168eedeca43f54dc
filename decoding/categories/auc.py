"""The area under the ROC curve, and whether it beats chance."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.holdout.distinctive import MOST_CONDITIONS
from streams.sources import spans


def area_under_curve(scores: NDArray[Any], labels: NDArray[np.bool_]) -> NDArray[np.float64]:
    """For each column, how often a sample with the label outscores one without. Ties count half.

    NaN where the label is never, or always, present.
    """
    from scipy.stats import rankdata

    count, present = len(labels), labels.sum(axis=0)
    excess = np.einsum("tc,tc->c", rankdata(scores, axis=0) - (count + 1) / 2, labels)
    pairs = present * (count - present)
    return np.asarray(0.5 + excess / np.where(pairs > 0, pairs, np.nan))


def shift_test(
    scores: Sequence[NDArray[Any]],
    labels: Sequence[NDArray[np.bool_]],
    n_permutations: int,
    seed: int,
    origin: NDArray[np.intp] | None = None,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """One-sided p-values of the AUC over all runs, and its distance from chance in null SDs.

    Each permutation rotates each run's labels by a random number of samples. That keeps the
    autocorrelation of labels and of scores, and every run's own base rate and mean score. The AUC
    rises with the sum of the labelled samples' ranks, which one FFT gives for all rotations.

    `origin` has, for each sample of all runs, where its stimulus was first shown. A chance match
    recurs with every showing, so their ranks are added up there, and only first showings rotate.
    """
    from scipy.fft import irfft, rfft
    from scipy.stats import rankdata

    generator, width = np.random.default_rng(seed), scores[0].shape[1]
    borders = np.cumsum([len(run) for run in labels])
    everywhere = np.arange(borders[-1])
    origin = everywhere if origin is None else origin
    new = [rows[origin[rows] == rows] for rows in np.split(everywhere, borders[:-1])]
    new = [rows for rows in new if len(rows)]
    present = np.concatenate(labels)
    steps = [_clip_length(present[rows]) for rows in new]
    lengths = [-(-len(rows) // step) * step for rows, step in zip(new, steps, strict=True)]
    shifts = [
        np.append(0, step * generator.integers(length // step, size=n_permutations))
        for length, step in zip(lengths, steps, strict=True)
    ]
    p, z = np.empty((2, width))
    for first, last in spans(0, width, max(1, 2**22 // max(borders[-1], n_permutations))):
        # Doubled, so that tied ranks are whole numbers and the FFT's rounding can be undone.
        ranks = 2 * rankdata(np.concatenate([run[:, first:last] for run in scores]), axis=0)
        for own in np.split(ranks, borders[:-1]):
            own -= own.mean(axis=0).round()  # centred, so that repeats get no extra weight
        pooled = np.zeros_like(ranks)
        np.add.at(pooled, origin, ranks)
        marks = present[:, first:last].astype(np.float64)
        sums = np.zeros((1 + n_permutations, last - first))
        for rows, length, drawn in zip(new, lengths, shifts, strict=True):
            spectrum = rfft(pooled[rows], length, axis=0) * rfft(marks[rows], length, axis=0).conj()
            sums += irfft(spectrum, length, axis=0).round()[drawn]
        p[first:last] = (sums >= sums[0]).mean(axis=0)
        z[first:last] = (sums[0] - sums.mean(axis=0)) / np.maximum(sums.std(axis=0), 1e-9)
    return p, z


def _clip_length(labels: NDArray[np.bool_]) -> int:
    """The step on which all labels begin, in a run of many different clips, and otherwise 1.

    Scores change at the cuts too, and labels that were rotated off them would match less by chance.
    """
    onsets = np.flatnonzero((labels[1:] & ~labels[:-1]).any(axis=1)) + 1
    varied = len(np.unique(np.packbits(labels[onsets], axis=1), axis=0)) > MOST_CONDITIONS
    return int(np.gcd.reduce(np.diff(onsets))) if varied else 1
