"""Which samples are held out together.

Samples are sorted into cells, and a fold is a choice of cells to train on and cells to test on.
Moments are summed by cell, so every fold comes from one pass over the data.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.errors import InputError
from streams.sources import spans

MOST_FOLDS = 20
MOST_GIVEN_FOLDS = 2000
BLOCKS = 5
_PARTS = 2 * BLOCKS - 1  # a run's blocks, and the gaps between them
_STRAYS = MOST_FOLDS * _PARTS  # a cell that no fold trains or tests on
_STRAY_SHARE = 0.1
_MOST_IN_A_RUN = 0.75
_COMPARED = 2**18


@dataclass(frozen=True, eq=False)
class Folds:
    """`train` and `test` are (folds, cells)."""

    train: NDArray[np.bool_]
    test: NDArray[np.bool_]

    def among(self, cells: NDArray[np.integer]) -> "Folds":
        """The folds that have something to train and test on where only `cells` occur."""
        present = np.zeros(self.test.shape[1], bool)
        present[cells] = True
        usable = (self.train & present).any(axis=1) & (self.test & present).any(axis=1)
        return Folds(self.train[usable], self.test[usable])

    def __len__(self) -> int:
        return len(self.test)


def _check_count(folds: int) -> None:
    if folds > MOST_GIVEN_FOLDS:
        raise InputError(
            f"there are more folds than the limit of {MOST_GIVEN_FOLDS:,}; put samples into "
            "fewer groups"
        )


def one_group_out(groups: Any) -> tuple[NDArray[np.int32], Folds]:
    """Each sample's cell, and the folds."""
    labels = np.asarray(groups)
    labels = labels.astype(str) if labels.dtype == object else labels
    names, cells = np.unique(labels, axis=0 if labels.ndim > 1 else None, return_inverse=True)
    if len(names) < 2:
        raise InputError(
            "`groups` holds one group, so none can be held out; leave it out to hold out "
            "contiguous blocks"
        )
    _check_count(len(names))
    test = np.eye(len(names), dtype=bool)
    return cells.astype(np.int32), Folds(~test, test)


def dealt_groups(groups: Any) -> Folds:
    """A cell a sample. Groups are dealt in turn, so what neighbours share is in several folds."""
    group, each = one_group_out(groups)
    test = group % BLOCKS == np.arange(min(BLOCKS, len(each)))[:, None]
    return Folds(~test, test)


def contiguous_blocks(length: int, span: int = 0) -> Folds:
    """A cell a sample: the blocks of one run, with gaps for lags that `span` so many samples."""
    (cells,), folds = by_run([length], None, span)
    return Folds(folds.train[:, cells], folds.test[:, cells])


def within_classes(classes: NDArray[np.intp], count: int) -> NDArray[np.intp]:
    """Each sample's fold. A class is cut into parts, between its stretches if it has several."""
    stretch = np.cumsum(np.diff(classes, prepend=-1) != 0)
    fold = np.empty(len(classes), np.intp)
    for rows in (np.flatnonzero(classes == each) for each in np.unique(classes)):
        units = np.unique(stretch[rows], return_inverse=True)[1]
        units = units if units[-1] else np.arange(len(rows))
        fold[rows] = deal(units[-1] + 1, min(count, units[-1] + 1))[units]
    return fold


def from_splits(splits: Iterable[Any], length: int) -> tuple[NDArray[np.int32], Folds]:
    """Cells and folds from scikit-learn's (train, test) pairs of indices."""
    pairs = list(islice(splits, MOST_GIVEN_FOLDS + 1))
    if not pairs:
        raise InputError("`cv` gives no folds; a generator can be used only once")
    _check_count(len(pairs))
    role = np.zeros((length, len(pairs)), np.int8)
    for fold, (train, test) in enumerate(pairs):
        role[train, fold] = 1
        if role[test, fold].any():
            raise InputError(f"fold {fold} of `cv` trains and tests on the same samples")
        role[test, fold] = 2
    roles, cells = np.unique(role, axis=0, return_inverse=True)
    folds = Folds(roles.T == 1, roles.T == 2)
    if len(folds.among(cells)) < len(folds):
        raise InputError("a fold of `cv` has nothing to train on, or nothing to test on")
    return cells.astype(np.int32), folds


def deal(count: int, folds: int) -> NDArray[np.int32]:
    """A fold for each of `count` things. Neighbours share one."""
    return (np.arange(count) * folds // count).astype(np.int32)


def gap_beside_blocks(length: int, span: int) -> int:
    """The samples that are not trained on, on either side of a held-out fifth of `length`.

    It is twice the lags' `span`, or 1% for noise that persists, but never over 4%.
    """
    return min(max(2 * span, length // 100), length // 25)


def holds_out_runs(new_samples: NDArray[np.integer]) -> bool:
    """Whether no run has so many of the samples that too few would be left without it."""
    return bool(new_samples.max() <= _MOST_IN_A_RUN * new_samples.sum())


def by_run(
    lengths: Sequence[int],
    origins: NDArray[np.intp] | None,
    span: int,
    format_1: bool = False,
    blocked: Sequence[int] = (),
) -> tuple[list[NDArray[np.int16]], Folds]:
    """Whole runs held out or, where one has most of the data, blocks of it with gaps beside them.

    `origins` says where, among all samples, each one's stimulus is first shown, and a repeat joins
    that sample's cell. Adding runs leaves the old ones' moments valid, as a run that has most of
    the data had them when it came. `span` is that of the lags. Models in `format_1` cut all their
    runs into blocks, unless they ever held out whole ones. The runs of the `blocked` folds are cut
    into blocks in any case, and the others held out whole.
    """
    starts = np.cumsum([0, *lengths])
    origins = np.arange(starts[-1]) if origins is None else origins
    repeats = []
    for start, stop in pairwise(starts.tolist()):
        parts = spans(start, stop, _COMPARED)
        flags = [np.zeros(0, bool), *(origins[a:b] < np.arange(a, b) for a, b in parts)]
        again = np.flatnonzero(np.concatenate(flags))
        repeats.append((again, origins[start + again]))
    borrowed = [np.count_nonzero(first < starts[run]) for run, (_, first) in enumerate(repeats)]
    own_samples = np.subtract(lengths, borrowed)
    whole_runs, longest = holds_out_runs(own_samples), int(own_samples.argmax())
    if format_1:
        most = np.maximum.accumulate(own_samples)
        whole_runs = bool(np.any(most <= _MOST_IN_A_RUN * np.cumsum(own_samples)))
    # Once the folds are all taken, repeats take no turn. Or 20 showings of each stimulus in a row
    # would put every first showing in one fold.
    places, firsts = np.arange(len(lengths)), (2 * own_samples > lengths) | format_1
    places[MOST_FOLDS:] = (np.cumsum(firsts) - firsts)[MOST_FOLDS:] % MOST_FOLDS
    cells = np.empty(starts[-1], np.int16)
    for run, (again, first) in enumerate(repeats):
        own = cells[starts[run] : starts[run + 1]]
        own[:] = places[run] * _PARTS
        if places[run] in blocked or (not whole_runs and (format_1 or run == longest)):
            new = np.ones(len(own), bool)
            new[again] = False
            own[new] = own[0] + _parts(int(new.sum()), span)
        own[again] = cells[first]
        if len(again):
            # A fold that kept only a scrap of this run would take its baseline from that scrap.
            # Blocks leave it out too, as more runs may turn them into whole runs.
            owners = own // _PARTS
            strays = owners != np.bincount(owners).argmax()
            if strays.mean() < _STRAY_SHARE:
                own[strays] = _STRAYS
    run_of, part_of = np.divmod(np.arange(MOST_FOLDS * _PARTS), _PARTS)
    distance = np.abs(part_of - 2 * np.arange(BLOCKS)[:, None])
    if len(blocked):
        cut = np.isin(run_of, blocked)
        test = (run_of == np.arange(MOST_FOLDS)[:, None]) & ~cut
        folds = Folds(
            np.vstack([(distance > 1) | ~cut, ~test]), np.vstack([(distance == 0) & cut, test])
        )
    elif whole_runs:
        test = run_of == np.arange(MOST_FOLDS)[:, None]
        folds = Folds(~test, test)
    else:
        others = (run_of != places[longest]) & (not format_1)
        folds = Folds((distance > 1) | others, (distance == 0) & ~others)
    folds = Folds(*(np.pad(each, ((0, 0), (0, 1))) for each in (folds.train, folds.test)))
    return np.split(cells, starts[1:-1]), folds


def lone_folds(cells: Sequence[NDArray[np.integer]], present: NDArray[np.bool_]) -> list[int]:
    """The folds of whole runs that hold most of some target, as that of a one-run session does.

    `cells` are `by_run`'s for each run, and `present` is (runs, targets).
    """
    sizes = [np.bincount(own // _PARTS, minlength=MOST_FOLDS + 1)[:MOST_FOLDS] for own in cells]
    counts = np.unique(present, axis=1).T @ np.array(sizes)
    lone = counts.max(axis=1) > _MOST_IN_A_RUN * counts.sum(axis=1)
    return sorted(set(counts[lone].argmax(axis=1).tolist()))


def _parts(length: int, span: int) -> NDArray[np.int16]:
    gap = gap_beside_blocks(length, span)
    sizes = np.full(_PARTS, gap)
    sizes[::2] = np.diff(np.linspace(0, length - (BLOCKS - 1) * gap, BLOCKS + 1).round())
    return np.repeat(np.arange(_PARTS, dtype=np.int16), sizes)
