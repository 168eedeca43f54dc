import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import ShuffleSplit

import calcarine as cal
from encoding.holdout.folds import by_run, from_splits, holds_out_runs, one_group_out
from encoding.holdout.showings import showings_of
from encoding.holdout.splits import make_splits

LENGTHS = st.lists(st.integers(50, 400), min_size=1, max_size=25)


def cells_and_folds(lengths, reach=2):
    cells, folds = by_run(lengths, None, reach)
    cells = np.concatenate(cells)
    return cells, folds.among(cells)


@given(LENGTHS.filter(lambda lengths: holds_out_runs(np.array(lengths))))
def test_each_run_is_held_out_once_and_whole(lengths):
    (cells, folds), run = cells_and_folds(lengths), np.repeat(range(len(lengths)), lengths)
    assert (folds.test[:, cells].sum(axis=0) == 1).all()
    for train, test in zip(folds.train[:, cells], folds.test[:, cells], strict=True):
        assert (train ^ test).all() and not set(run[train]) & set(run[test])


@given(st.integers(50, 5000), st.integers(0, 30))
def test_blocks_of_one_run_are_contiguous_and_kept_apart_from_training(length, reach):
    cells, folds = cells_and_folds([length], reach)
    assert len(folds) == 5 and folds.test[:, cells].sum(axis=0).max() == 1
    for train, test in zip(folds.train[:, cells], folds.test[:, cells], strict=True):
        held, gap = np.flatnonzero(test), min(2 * reach, length // 25)
        assert len(held) == held[-1] - held[0] + 1
        assert not train[max(0, held[0] - gap) : held[-1] + gap + 1].any()


UNEVEN = st.lists(st.sampled_from([50, 60, 400, 9000]), min_size=1, max_size=6)


@given(UNEVEN, UNEVEN)
def test_cells_from_before_runs_were_added_give_the_same_folds(old, new):
    (before, _), (after, folds) = cells_and_folds(old), cells_and_folds(old + new)
    for roles in (folds.train, folds.test):
        assert (roles[:, before] == roles[:, after[: len(before)]]).all()


@given(UNEVEN)
def test_the_order_of_runs_does_not_change_the_folds(lengths):
    def tested(order):
        cells, folds = cells_and_folds([lengths[run] for run in order])
        names = np.concatenate([10_000 * run + np.arange(lengths[run]) for run in order])
        roles = zip(folds.train[:, cells], folds.test[:, cells], strict=True)
        return {(frozenset(names[train]), frozenset(names[test])) for train, test in roles}

    assert tested(range(len(lengths))) == tested(range(len(lengths))[::-1])


@given(st.lists(st.sampled_from(["a", "b", "day 10", "é"])).filter(lambda g: len(set(g)) > 1))
def test_each_group_is_held_out_alone(groups):
    cells, folds = one_group_out(groups)
    held = [sorted(set(np.array(groups)[test])) for test in folds.test[:, cells]]
    assert held == [[group] for group in sorted(set(groups))]
    assert (folds.train ^ folds.test)[:, cells].all()


@given(st.integers(10, 60), st.integers(1, 8), st.integers(0, 99))
def test_a_splitters_folds_are_kept_though_they_overlap_and_leave_samples_out(length, count, seed):
    splitter = ShuffleSplit(count, test_size=0.3, train_size=0.5, random_state=seed)
    given_folds = list(splitter.split(np.empty(length)))
    cells, folds = from_splits(given_folds, length)
    for fold, (train, test) in enumerate(given_folds):
        assert np.flatnonzero(folds.train[fold, cells]).tolist() == sorted(train)
        assert np.flatnonzero(folds.test[fold, cells]).tolist() == sorted(test)


@given(
    st.lists(st.integers(0, 4), min_size=1, max_size=7),
    st.sampled_from([None, 2, 3]),
    st.integers(0, 3),
)
def test_cross_validation_never_trains_on_a_clip_that_it_scores(shown, count, span):
    clips = np.random.default_rng(0).standard_normal((5, 80, 4))
    streams = [cal.Stream.from_array(clips[clip], 1) for clip in shown]
    runs = [cal.Run(each, each) for each in streams]
    splits = make_splits(runs, showings_of(runs, {"features": (0, span)}), count, None)
    frame = np.concatenate([80 * clip + np.arange(80) for clip in shown])
    assert set(splits.fold) == set(range(len(splits.names)))
    for fold in range(len(splits.names)):
        trained, scored = frame[splits.training(fold)], frame[splits.fold == fold]
        assert len(trained) and not set(trained) & set(scored)
