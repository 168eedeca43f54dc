"""Which samples are held out together.

Samples are sorted into cells, and a fold is a choice of cells to train on and cells to test on.
Moments are summed by cell, so every fold comes from one pass over the data.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streams.errors import InputError

MOST_FOLDS = 20
MOST_GIVEN_FOLDS = 2000
BLOCKS = 5
_PARTS = 2 * BLOCKS - 1  # a run's blocks, and the gaps between them
_STRAYS = MOST_FOLDS * _PARTS  # a cell that no fold trains or tests on
_STRAY_SHARE = 0.1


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


def holds_out_runs(new_samples: NDArray[np.integer]) -> bool:
    """Whether, at some point, the runs so far had no one run with most of their samples.

    Holding such a run out would leave too little to train on. Once true, it stays true.
    """
    return bool(np.any(np.maximum.accumulate(new_samples) <= 0.75 * np.cumsum(new_samples)))


def by_run(
    lengths: Sequence[int],
    repeats: Sequence[tuple[NDArray[np.intp], NDArray[np.intp]]],
    reach: int,
) -> tuple[list[NDArray[np.int16]], Folds]:
    """Whole runs held out or, where one has most of the data, blocks with a gap on either side.

    `repeats` gives, for each run, its samples that repeat an earlier one, and where that one is
    among all samples. A repeat joins the cell of the first showing. Cells depend only on earlier
    runs, so adding runs leaves the old ones' moments valid. `reach` is the span of the lags.
    """
    starts = np.cumsum([0, *lengths])
    borrowed = [np.count_nonzero(first < starts[run]) for run, (_, first) in enumerate(repeats)]
    whole_runs = holds_out_runs(np.subtract(lengths, borrowed))
    cells = np.empty(starts[-1], np.int16)
    for run, (again, first) in enumerate(repeats):
        own = cells[starts[run] : starts[run + 1]]
        own[:] = run % MOST_FOLDS * _PARTS
        if not whole_runs:
            new = np.ones(len(own), bool)
            new[again] = False
            own[new] = own[0] + _parts(int(new.sum()), reach)
        own[again] = cells[first]
        if len(again):
            # A fold that kept only a scrap of this run would take its baseline from that scrap.
            # Blocks leave it out too, as more runs may turn them into whole runs.
            owners = own // _PARTS
            strays = owners != np.bincount(owners).argmax()
            if strays.mean() < _STRAY_SHARE:
                own[strays] = _STRAYS
    run_of, part_of = np.divmod(np.arange(MOST_FOLDS * _PARTS), _PARTS)
    if whole_runs:
        test = run_of == np.arange(MOST_FOLDS)[:, None]
        folds = Folds(~test, test)
    else:
        distance = np.abs(part_of - 2 * np.arange(BLOCKS)[:, None])
        folds = Folds(distance > 1, distance == 0)
    folds = Folds(*(np.pad(each, ((0, 0), (0, 1))) for each in (folds.train, folds.test)))
    return np.split(cells, starts[1:-1]), folds


def _parts(length: int, reach: int) -> NDArray[np.int16]:
    gap = min(max(2 * reach, length // 100), length // 25)
    sizes = np.full(_PARTS, gap)
    sizes[::2] = np.diff(np.linspace(0, length - (BLOCKS - 1) * gap, BLOCKS + 1).round())
    return np.repeat(np.arange(_PARTS, dtype=np.int16), sizes)
