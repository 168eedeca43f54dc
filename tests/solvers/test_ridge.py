import gc
import pickle

import dask.array as da
import numpy as np
import pytest
import reference
from sklearn.base import clone
from sklearn.model_selection import KFold, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from encoding.solvers.ridge.estimators import BandedRidgeCV, RidgeCV
from streams.compute.memory import OutOfMemoryError
from streams.errors import InputError

ALPHAS = np.logspace(-1, 5, 7)
SHAPES = {"moments": (240, 20), "primal": (240, 130), "dual": (120, 200)}
each_solver = pytest.mark.parametrize("solver", SHAPES)


def problem(solver, targets=24, **options):
    n, p = SHAPES[solver]
    X, Y = reference.simulate(n + 60, p, targets, **options)
    return X[:n], Y[:n], np.arange(n) * 8 // n, X[n:], Y[n:]


@parametrize_with_checks([RidgeCV(), BandedRidgeCV()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@each_solver
@pytest.mark.parametrize("intercept", [True, False])
def test_matches_refitting_every_fold(solver, intercept):
    X, Y, groups, X_new, _ = problem(solver)
    X = X + 0.5
    model = RidgeCV(ALPHAS, fit_intercept=intercept).fit(X, Y, groups=groups)
    losses = reference.held_out_losses(X, Y, ALPHAS, reference.group_splits(groups), intercept)
    assert model.solution_.solver == solver
    np.testing.assert_array_equal(model.alpha_, ALPHAS[losses.argmin(axis=0)])
    total = ((Y - intercept * Y.mean(axis=0)) ** 2).sum(axis=0)
    np.testing.assert_allclose(model.cv_r2_, 1 - losses.min(axis=0) / total, atol=1e-8)
    expected = reference.predict(X, Y, model.alpha_, X_new, intercept)
    np.testing.assert_allclose(model.predict(X_new), expected, atol=1e-8)
    np.testing.assert_allclose(X_new @ model.coef_.T + model.intercept_, expected, atol=1e-8)


@each_solver
@pytest.mark.parametrize("cv", [KFold(9, shuffle=True, random_state=0), TimeSeriesSplit(3, gap=4)])
def test_any_splitter(solver, cv):
    X, Y, *_ = problem(solver)
    losses = reference.held_out_losses(X, Y, ALPHAS, list(cv.split(X)))
    np.testing.assert_array_equal(RidgeCV(ALPHAS, cv=cv).fit(X, Y).alpha_, ALPHAS[losses.argmin(0)])


@each_solver
@pytest.mark.parametrize("offset", [0, 10, 100])
def test_float32_with_an_offset_and_screening(solver, offset, as_if_large):
    X, Y, groups, X_new, _ = problem(solver, targets=200, dtype=np.float32)
    X, X_new, Y = X + offset, X_new + offset, Y + 1000
    model = RidgeCV(ALPHAS).fit(X, Y, groups=groups)
    assert model.solution_.dtype == np.float32
    losses = reference.held_out_losses(X, Y, ALPHAS, reference.group_splits(groups))
    assert np.mean((model.alpha_ == ALPHAS[losses.argmin(axis=0)])[50:]) >= 0.99
    expected = reference.predict(X, Y, model.alpha_, X_new)
    np.testing.assert_allclose(model.predict(X_new), expected, atol=2e-3)


@each_solver
def test_extreme_penalties(solver, as_if_large):
    X, Y, groups, X_new, Y_new = problem(solver, dtype=np.float32)
    wide = RidgeCV(np.logspace(-12, 24, 37)).fit(X, Y, groups=groups)
    sane = RidgeCV(ALPHAS).fit(X, Y, groups=groups)
    assert wide.score(X_new, Y_new) == pytest.approx(sane.score(X_new, Y_new), abs=2e-3)


def test_matches_himalaya():
    from himalaya.kernel_ridge import KernelRidgeCV

    X, Y, groups, X_new, _ = problem("dual")
    X, Y = X - X.mean(axis=0), Y - Y.mean(axis=0)
    splits = [(np.flatnonzero(a), np.flatnonzero(b)) for a, b in reference.group_splits(groups)]
    theirs = KernelRidgeCV(ALPHAS, cv=splits).fit(X, Y)
    ours = RidgeCV(ALPHAS, fit_intercept=False).fit(X, Y, groups=groups)
    np.testing.assert_allclose(ours.alpha_, theirs.best_alphas_)
    np.testing.assert_allclose(ours.predict(X_new), theirs.predict(X_new), atol=1e-6)


@each_solver
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_default_grid_follows_the_units(solver, unit):
    X, Y, groups, X_new, _ = problem(solver)
    plain, scaled = (RidgeCV().fit(X * u, Y, groups=groups) for u in (1, unit))
    np.testing.assert_allclose(scaled.predict(X_new * unit), plain.predict(X_new), atol=1e-6)


@pytest.mark.parametrize("large", [False, True])
def test_default_grid_recovers_noiseless_weights_in_mixed_units(large, request):
    if large:
        request.getfixturevalue("as_if_large")
    X = np.random.default_rng(0).standard_normal((400, 4)) * [1e-2, 1, 1, 1e2]
    weights = np.array([100, -1, 2, 0.01])
    np.testing.assert_allclose(RidgeCV().fit(X, X @ weights).coef_, weights, rtol=1e-3)


@each_solver
def test_finds_nothing_in_shuffled_data(solver):
    X, Y, groups, X_new, Y_new = problem(solver, targets=100)
    shuffled = np.random.default_rng(1).permutation(Y)
    assert RidgeCV().fit(X, Y, groups=groups).score(X_new, Y_new) > 0.25
    assert abs(RidgeCV().fit(X, shuffled, groups=groups).score(X_new, Y_new)) < 0.08


@each_solver
def test_a_bad_target_is_listed_and_changes_no_other(solver):
    X, Y, groups, X_new, _ = problem(solver)
    clean = RidgeCV().fit(X, Y, groups=groups).predict(X_new)
    Y[5, 1], Y[:, 2], Y[7, 3] = np.nan, 0.1, np.inf
    model = RidgeCV().fit(X, Y, groups=groups)
    assert model.unfitted_ == {1: "not finite", 2: "constant", 3: "not finite"}
    predicted = model.predict(X_new)
    assert np.isnan(predicted[:, 1:4]).all() and np.isnan(model.coef_[1:4]).all()
    np.testing.assert_allclose(predicted[:, 4:], clean[:, 4:], atol=1e-9)


def test_a_generator_of_folds_serves_twice():
    X, Y, *_ = problem("moments")
    model = RidgeCV(cv=KFold(4).split(X))
    first = model.fit(X, Y).alpha_
    np.testing.assert_array_equal(model.fit(X, Y).alpha_, first)
    np.testing.assert_array_equal(clone(model).fit(X, Y).alpha_, first)


def test_no_groups_means_contiguous_blocks():
    rng = np.random.default_rng(0)
    X, Y = (rng.standard_normal((600, n)).cumsum(axis=0) for n in (200, 30))
    X, Y = X[40:] - X[:-40], Y[40:] - Y[:-40]  # unrelated, but each is smooth
    assert RidgeCV(cv=KFold(5, shuffle=True, random_state=0)).fit(X, Y).cv_r2_.mean() > 0.8
    assert RidgeCV().fit(X, Y).cv_r2_.mean() < 0.1


def test_repeated_rows_stay_together():
    rng = np.random.default_rng(0)
    images, responses = rng.standard_normal((30, 80)), rng.standard_normal((30, 40))
    order = rng.permutation(np.tile(np.arange(30), 6))
    Y = responses[order] + 0.1 * rng.standard_normal((180, 40))
    assert RidgeCV(cv=5).fit(images[order], Y).cv_r2_.mean() > 0.8
    assert RidgeCV().fit(images[order], Y).cv_r2_.mean() < 0.1


def test_class_labels_are_not_repeats():
    rng = np.random.default_rng(0)
    X = np.eye(8)[rng.integers(8, size=200)]
    Y = X @ rng.standard_normal((8, 10)) + 0.1 * rng.standard_normal((200, 10))
    assert RidgeCV().fit(X, Y).cv_r2_.min() > 0.9


def test_in_a_pipeline():
    X, Y, groups, X_new, _ = problem("primal")
    pipeline = make_pipeline(StandardScaler(), RidgeCV()).fit(X, Y, ridgecv__groups=groups)
    scale = StandardScaler().fit(X).transform
    alone = RidgeCV().fit(scale(X), Y, groups=groups)
    np.testing.assert_allclose(pipeline.predict(X_new), alone.predict(scale(X_new)))


@each_solver
def test_storage_and_memory_change_nothing(solver, tmp_path):
    X, Y, groups, X_new, _ = problem(solver, targets=700)
    expected = RidgeCV().fit(X, Y, groups=groups).predict(X_new)
    np.save(tmp_path / "Y.npy", Y)
    on_disk = np.load(tmp_path / "Y.npy", mmap_mode="r")
    tight = RidgeCV(memory="4MB").fit(da.from_array(X, chunks=(37, 11)), on_disk, groups=groups)
    assert len(tight.solution_.blocks) > 1 and not isinstance(tight.solution_.blocks[0], np.ndarray)
    np.testing.assert_allclose(tight.predict(da.from_array(X_new, 13)), expected, atol=1e-8)


def test_later_changes_to_the_input_do_not_reach_the_model():
    X, Y, groups, X_new, _ = problem("dual")
    model = RidgeCV().fit(X, Y, groups=groups)
    before = model.predict(X_new)
    X[:], Y[:] = 0, 0
    np.testing.assert_array_equal(model.predict(X_new), before)


def test_wide_weights_are_served_by_block():
    X, Y = reference.simulate(40, 4000, 3000)
    model = RidgeCV(memory="40MB").fit(X, Y)
    with pytest.raises(OutOfMemoryError, match="weights"):
        _ = model.coef_
    expected = reference.ridge(X, Y[:, [2999]], model.alpha_[2999])[0]
    np.testing.assert_allclose(model.weights([2999, 5])[0], expected[:, 0], atol=1e-9)


def test_a_job_that_cannot_fit_is_refused_with_what_would():
    X, Y, groups, *_ = problem("primal")
    with pytest.raises(OutOfMemoryError, match=r'memory="(.+?)" or more') as refusal:
        RidgeCV(memory="100kB").fit(X, Y, groups=groups)
    enough = str(refusal.value).split('"')[1]
    assert RidgeCV(memory=enough).fit(X, Y, groups=groups).alpha_.shape == (24,)


@pytest.mark.parametrize("large", [False, True])
def test_iterative_solver_reaches_its_tolerance(large, request, monkeypatch):
    if large:
        request.getfixturevalue("as_if_large")
    monkeypatch.setattr("encoding.solvers.ridge.iterative.SKETCH_RANK", 20)
    X, Y, groups, X_new, Y_new = problem("primal")
    model = RidgeCV(solver="iterative", tol=1e-4).fit(X + 50, Y, groups=groups)
    expected = reference.predict(X, Y, model.alpha_, X_new)
    np.testing.assert_allclose(model.predict(X_new + 50), expected, atol=5e-3)
    exact = RidgeCV().fit(X, Y, groups=groups).score(X_new, Y_new)
    assert model.score(X_new + 50, Y_new) > exact - 0.03


@pytest.mark.parametrize("solver", [*SHAPES, "iterative"])
@pytest.mark.parametrize("banded", [False, True])
def test_on_another_device(solver, banded, other_device, as_if_large):
    X, Y, groups, X_new, _ = problem(solver if solver in SHAPES else "moments", dtype=np.float32)
    model = BandedRidgeCV([5, X.shape[1] - 5], n_candidates=4) if banded else RidgeCV()
    model.set_params(alphas=ALPHAS[:5], solver="auto" if solver in SHAPES else solver)
    here = clone(model).set_params(device="cpu").fit(X, Y, groups=groups)
    there = model.set_params(device=other_device).fit(X, Y, groups=groups)
    np.testing.assert_allclose(there.predict(X_new), here.predict(X_new), atol=2e-2)
    np.testing.assert_allclose(there.coef_, here.coef_, atol=2e-2)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"alphas": [0, 1]}, {}, "above 0"),
        ({"solver": "svd"}, {}, "solver must be"),
        ({"memory": "lots"}, {}, "such as"),
        ({"memory": 4}, {}, "give a unit"),
        ({"device": "tpu"}, {}, "device must be"),
        ({}, {"groups": np.zeros(240)}, "one group"),
        ({}, {"groups": [1, 2]}, "groups has 2"),
        ({"cv": [([0, 1, 2], [2, 3])]}, {}, "same samples"),
    ],
)
def test_bad_settings_are_named(settings, options, message):
    X, Y, *_ = problem("moments")
    with pytest.raises(InputError, match=message):
        RidgeCV(**settings).fit(X, Y, **options)


def test_a_missing_feature_value_is_located():
    X, Y, *_ = problem("moments")
    X[17, 3] = np.nan
    with pytest.raises(InputError, match="column 3 of X holds NaN or infinity at sample 17"):
        RidgeCV().fit(X, Y)


@pytest.mark.parametrize("large", [False, True])
def test_long_designs_share_one_decomposition(large, request, other_device):
    if large:
        request.getfixturevalue("as_if_large")
    X, Y = reference.simulate(4500, 210, 8, noise=6)
    groups = np.arange(4500) // 1500
    X[groups == 0, 5] = X[groups < 2, 6] = 0  # one feature occurs in a single run
    model = RidgeCV(ALPHAS[2:], device=other_device).fit(X, Y + groups[:, None], groups=groups)
    splits = reference.group_splits(groups)
    losses = reference.held_out_losses(X, Y + groups[:, None], ALPHAS[2:], splits)
    np.testing.assert_array_equal(model.alpha_, ALPHAS[2:][losses.argmin(axis=0)])
    total = (Y + groups[:, None]).var(axis=0) * len(Y)
    np.testing.assert_allclose(model.cv_r2_, 1 - losses.min(axis=0) / total, atol=1e-5)


def test_a_pickled_estimator_does_not_need_its_scratch_files(cache):
    X, Y, groups, X_new, _ = problem("dual", targets=700)
    model = RidgeCV(memory="4MB").fit(X, Y, groups=groups)
    expected, stored = model.predict(X_new), pickle.dumps(model)
    del model
    gc.collect()
    assert not list((cache / "work").iterdir())
    np.testing.assert_array_equal(pickle.loads(stored).predict(X_new), expected)


def test_one_sample_at_a_time_equals_scikit_learn():
    from sklearn.linear_model import RidgeCV as Theirs

    X, Y = reference.simulate(150, 3, 10, noise=3)
    ours = RidgeCV(ALPHAS).fit(X, Y, groups=np.arange(150))
    theirs = Theirs(ALPHAS, alpha_per_target=True).fit(X, Y)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-9)


@pytest.mark.parametrize("features", [200, 400])
def test_rounding_never_makes_a_tiny_penalty_look_good(features, as_if_large):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((300, features)).cumsum(axis=0).cumsum(axis=0).astype(np.float32)
    Y = (X[:, :20] / X[:, :20].std(axis=0) + rng.normal(0, 0.1, (300, 20))).astype(np.float32)
    alphas, groups = np.logspace(-4, 10, 15), np.arange(300) // 30
    model = RidgeCV(alphas, solver="exact").fit(X, Y, groups=groups)
    losses = reference.held_out_losses(X, Y, alphas, reference.group_splits(groups))
    chosen = losses[np.searchsorted(alphas, model.alpha_), np.arange(20)]
    np.testing.assert_allclose(1 - model.cv_r2_, chosen / (300 * Y.var(axis=0)), rtol=0.2)
    assert np.isfinite(RidgeCV([1e-6]).fit(X, Y, groups=groups).predict(X)).all()
