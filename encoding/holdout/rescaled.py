"""Frames that come again in runs whose columns were each centred or z-scored by themselves.

Frames that look alike in standard units are only candidates. Those of two runs are repeats if one
shift and one gain for each column carry them exactly onto each other.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from encoding.holdout.exact import first_of
from encoding.holdout.marks import PLAIN_COLUMNS, hashed
from streams.matrices import Indices, Values

_EXACT = 1e-4  # of a column's standard deviation
_FEWEST_PAIRS, _TRIALS, _MOST_PAIRS = 4, 48, 256
_MOST_DISTANCES = 2**24


def repeated_rescaled(standard: Sequence[NDArray[np.float32]]) -> Indices:
    """For each frame of runs with these `Marks.standard`, end to end, its first showing."""
    frames = np.concatenate(standard, dtype=np.float64)
    run = np.repeat(np.arange(len(standard)), [len(each) for each in standard])
    plain, sums = frames[:, :PLAIN_COLUMNS], frames[:, PLAIN_COLUMNS:].astype(np.float32)
    pairs = np.sort(np.hstack([_changing_alike(plain), _nearest_in_other_runs(sums, run)]), axis=0)
    pairs = pairs[:, run[pairs[0]] != run[pairs[1]]]
    links = run[pairs[0]] * len(standard) + run[pairs[1]]
    family = np.arange(len(standard))  # runs that are on one scale by now
    names, counts = np.unique(links, return_counts=True)
    for link in names[np.argsort(-counts, kind="stable")][: np.sum(counts >= _FEWEST_PAIRS)]:
        one, other = family[list(divmod(link, len(standard)))]
        if one != other and (found := _scale(*plain[pairs[:, links == link][:, :_MOST_PAIRS]])):
            moved = family[run] == other
            plain[moved] = plain[moved] * found[0] + found[1]
            family[family == other] = one
    first = np.arange(len(run))
    if len(np.unique(family)) < len(family):
        from scipy.spatial import KDTree

        points = np.column_stack([plain, family[run]])
        near = KDTree(points).query(points, 16, distance_upper_bound=10 * _EXACT)[1]
        near = np.where(near < len(run), near, first[:, None])
        # Sparse columns agree by chance, so the other columns must be alike too.
        alike = np.mean((sums[near] - sums[:, None]) ** 2, axis=2) < 0.25 * 2 * sums.var()
        first = np.where(alike & (run[near] != run[:, None]), near, first[:, None]).min(axis=1)
    return np.minimum(first, np.arange(len(run)))


def _changing_alike(plain: Values) -> Indices:
    """(2, pairs) of frames whose next two steps are in one ratio, as in a clip at any scale."""
    steps = np.diff(plain, axis=0)
    angles = np.floor(500 * np.arctan2(steps[1:], steps[:-1]) + 0.371).astype(np.int64)
    moving = np.flatnonzero((steps[1:] * steps[:-1]).all(axis=1))
    return np.array([moving[first_of(hashed(*angles[moving].T))], moving], np.intp)


def _nearest_in_other_runs(sums: NDArray[np.float32], run: Indices) -> Indices:
    """(2, pairs), the most alike first, for as many frames as is quick."""
    count = min(len(run), max(256, _MOST_DISTANCES // len(run)))
    queries, squares = np.linspace(0, len(run) - 1, count).astype(np.intp), np.vecdot(sums, sums)
    nearest, distances = [], []
    for some in np.array_split(queries, 1 + count * len(run) // 2**20):
        apart = squares - 2 * sums[some] @ sums.T
        apart[run[some, None] == run] = np.inf
        nearest.append(apart.argmin(axis=1))
        distances.append(apart.min(axis=1) + squares[some])
    return np.array([queries, np.concatenate(nearest)])[:, np.argsort(np.concatenate(distances))]


def _scale(wanted: Values, given: Values) -> tuple[Values, Values] | None:
    """The gains and shifts that turn several distinct rows of `given` into those of `wanted`."""
    generator = np.random.default_rng(0)
    for trial in range(_TRIALS):
        one, other = generator.choice(min(len(given), 4 + trial), 2, replace=False)
        if (rise := given[one] - given[other]).all():
            gains = (wanted[one] - wanted[other]) / rise
            errors = (given - given[one]) * gains + wanted[one] - wanted
            agree = np.abs(errors).max(axis=1) < 10 * _EXACT
            if (gains > 0).all() and len(np.unique(given[agree, 0])) >= _FEWEST_PAIRS:
                gains = wanted[agree].std(axis=0) / given[agree].std(axis=0)
                return gains, wanted[agree].mean(axis=0) - gains * given[agree].mean(axis=0)
    return None
