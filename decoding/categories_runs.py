"""Which runs and clips are showings of one stimulus, as far as their labels tell."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from decoding.hierarchical_search import Splits
from encoding.features.taxonomy import Taxonomy
from encoding.holdout.distinctive import MOST_CONDITIONS
from encoding.holdout.folds import holds_out_runs

# A trial's few labels are a class, and say nothing of which stimulus was shown.
_TELLING_CHANGES = 8
_SHARED_CHANGES = 0.8
_SPARE_BITS = 3


def showings(labels: Sequence[NDArray[np.bool_]]) -> NDArray[np.intp]:
    """For each run, the first that showed its stimulus: whose labels change as its own do."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components

    known: dict[tuple[int, bytes], int] = {}
    runs, changes = [], []
    for run, present in enumerate(labels):
        times = np.flatnonzero((present[1:] != present[:-1]).any(axis=1)) + 1
        for time in times.tolist() if len(times) >= _TELLING_CHANGES else ():
            runs.append(run)
            changes.append(
                known.setdefault((time, np.packbits(present[time]).tobytes()), len(known))
            )
    has = csr_array((np.ones(len(runs)), (runs, changes)), (len(labels), len(known)))
    shared, counts = (has @ has.T).tocoo(), has.sum(axis=1)
    alike = shared.data >= _SHARED_CHANGES * np.maximum(counts[shared.row], counts[shared.col])
    links = csr_array((shared.data[alike], (shared.row[alike], shared.col[alike])), shared.shape)
    groups = connected_components(links, directed=False)[1]
    return np.asarray(np.unique(groups, return_index=True)[1][groups])


def first_showings(labels: Sequence[NDArray[np.bool_]], taxonomy: Taxonomy) -> NDArray[np.intp]:
    """For each sample of all runs, where among them its stimulus was first shown.

    A scene is a stretch of samples with the same labels. It repeats an earlier one if its run
    does, or if its labels, or the sequence of scenes that it begins, would hardly recur by chance.
    """
    lengths = np.array([len(run) for run in labels])
    borders, present = np.cumsum([0, *lengths]), _most_specific(np.concatenate(labels), taxonomy)
    starts = np.union1d(borders[:-1], np.flatnonzero(np.diff(present, axis=0).any(axis=1)) + 1)
    durations = np.diff(starts, append=borders[-1])
    _, kinds = np.unique(np.packbits(present[starts], axis=1), axis=0, return_inverse=True)
    earlier = np.minimum(_same_labels(present[starts], kinds), _same_sequence(kinds, durations))
    scene = np.repeat(np.arange(len(starts)), durations)
    within = np.minimum(np.arange(borders[-1]) - starts[scene], durations[earlier[scene]] - 1)
    origin = starts[earlier[scene]] + within
    for run, first in enumerate(showings(labels)):
        if first != run:
            places = np.minimum(np.arange(lengths[run]), lengths[first] - 1)
            origin[borders[run] : borders[run + 1]] = borders[first] + places
    while (origin[origin] != origin).any():
        origin = origin[origin]
    return np.asarray(origin)


def _most_specific(present: NDArray[np.bool_], taxonomy: Taxonomy) -> NDArray[np.bool_]:
    """Without the ancestors, which would make one label look like many."""
    specific = present.copy()
    for column in range(len(taxonomy)):
        specific[:, list(taxonomy.parents[column])] &= ~present[:, [column]]
    return specific


def _same_labels(scenes: NDArray[np.bool_], kinds: NDArray[np.intp]) -> NDArray[np.intp]:
    """The first scene with each scene's labels if those are telling, and otherwise itself."""
    rates = np.clip(scenes.mean(axis=0), 1e-9, 1 - 1e-9)
    bits = -np.log2(1 - rates).sum() - scenes @ np.log2(rates / (1 - rates))
    telling = (bits > np.log2(len(scenes)) + _SPARE_BITS) & (scenes.sum(axis=1) > 1)
    return np.where(telling, np.unique(kinds, return_index=True)[1][kinds], np.arange(len(kinds)))


def _same_sequence(kinds: NDArray[np.intp], durations: NDArray[np.intp]) -> NDArray[np.intp]:
    """For each scene, its first showing as part of a telling sequence, or else itself."""
    tokens = np.unique(kinds * (durations.max() + 1) + durations, return_inverse=True)[1]
    earlier, counts = np.arange(len(tokens)), np.bincount(tokens)
    if len(counts) <= MOST_CONDITIONS:  # whose order may well recur
        return earlier
    bits = np.cumsum(np.append(0, np.log2(len(tokens) / counts[tokens])))
    stops = np.searchsorted(bits, bits[:-1] + 2 * np.log2(len(tokens)))
    known: dict[bytes, int] = {}
    for start, stop in enumerate(stops[stops <= len(tokens)].tolist()):
        first = known.setdefault(tokens[start:stop].tobytes(), start)
        earlier[start:stop] = np.minimum(earlier[start:stop], np.arange(stop - start) + first)
    return earlier


def splits_of(labels: Sequence[NDArray[np.bool_]], lengths: Sequence[int], reach: int) -> Splits:
    """Hold out whole stimuli, or else whole runs, or else blocks: whichever leaves enough.

    `lengths` counts the samples of each run that are fitted.
    """
    for groups in (showings(labels), np.arange(len(labels))):
        sizes = np.bincount(groups, lengths).astype(int)
        if holds_out_runs(sizes[sizes > 0]):
            return Splits.of_groups(np.repeat(groups, lengths))
    return Splits.of_blocks(sum(lengths), reach)
