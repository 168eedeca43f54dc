"""One penalty for a group of targets is the one whose held-out error, summed over it, is least."""

import numpy as np
import pandas as pd
import pytest
import reference
from sklearn.linear_model import Ridge

import calcarine as cal
from encoding.solvers.ridge import planning

ALPHAS = np.logspace(-1, 4, 6)
SHAPES = {"dual": (120, 150), "primal": (240, 120), "moments": (600, 20)}
LABELS = np.array(["V1", "V2", "V4"] * 8)


def problem(n, p):
    """Each area has its own strength of signal."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p))
    weights = rng.normal(size=(p, 24)) / np.sqrt(p) * np.tile([4, 1, 0.2], 8)
    return X, X @ weights + rng.normal(size=(n, 24)), np.arange(n) * 6 // n


def errors(X, Y, runs, held=range(6)):
    """(penalties, targets), by scikit-learn."""

    def error(alpha, test):
        fit = Ridge(alpha).fit(X[~test], Y[~test])
        return ((fit.predict(X[test]) - Y[test]) ** 2).sum(axis=0)

    return np.array([sum(error(alpha, runs == run) for run in held) for alpha in ALPHAS])


def best(losses, labels):
    return ALPHAS[(losses @ (labels[:, None] == labels)).argmin(axis=0)]


@pytest.mark.parametrize("solver", SHAPES)
@pytest.mark.parametrize("block", [5, 2048])
def test_it_is_the_best_for_the_sum(solver, block, monkeypatch):
    monkeypatch.setattr(planning, "_USUAL_BLOCK", block)
    X, Y, runs = problem(*SHAPES[solver])
    losses = errors(X, Y, runs)
    for shared, labels in ((True, np.zeros(24)), (LABELS, LABELS)):
        model = cal.RidgeCV(ALPHAS, shared_alpha=shared).fit(X, Y, groups=runs)
        assert model.solution_.solver == solver
        np.testing.assert_array_equal(model.alpha_, best(losses, labels))
        np.testing.assert_allclose(model.coef_, Ridge(model.alpha_).fit(X, Y).coef_, atol=1e-8)
        own = losses[np.searchsorted(ALPHAS, model.alpha_), range(24)]
        np.testing.assert_allclose(model.cv_r2_, 1 - own / (len(Y) * Y.var(axis=0)), atol=1e-8)
    assert len(set(model.alpha_)) > 1


@pytest.mark.parametrize("solver", SHAPES)
def test_a_screened_search_on_any_device(solver, other_device, as_if_large):
    X, Y, runs = problem(*SHAPES[solver])
    for device in ("cpu", other_device):
        model = cal.RidgeCV(ALPHAS, shared_alpha=LABELS, device=device).fit(X, Y, groups=runs)
        np.testing.assert_array_equal(model.alpha_, best(errors(X, Y, runs), LABELS))


def test_the_iterative_solver():
    X, Y, runs = problem(600, 20)
    model = cal.RidgeCV(ALPHAS, shared_alpha=LABELS, solver="iterative", tol=1e-6)
    model.fit(X, Y, groups=runs)
    np.testing.assert_array_equal(model.alpha_, best(errors(X, Y, runs, [2]), LABELS))
    np.testing.assert_allclose(model.coef_, Ridge(model.alpha_).fit(X, Y).coef_, atol=1e-5)


@pytest.mark.parametrize("solver", ["exact", "direct", "iterative"])
def test_kernel_ridge(solver):
    X, Y, runs = problem(600, 20)
    settings = {"gamma": 0.01, "tol": 1e-5}
    if solver != "exact":
        settings |= {"solver": solver, "n_centers": 60}

    def fit(**more):
        return cal.KernelRidgeCV(**settings, **more).fit(X, Y, groups=runs)

    found, each = fit(alphas=ALPHAS, shared_alpha=LABELS), [fit(alphas=[a]) for a in ALPHAS]
    held = runs == 2 if solver == "iterative" else runs >= 0
    squares = np.sum((Y - Y.mean(axis=0))[held] ** 2, axis=0)
    losses = np.array([(1 - one.cv_r2_) * squares for one in each])
    np.testing.assert_array_equal(found.alpha_, best(losses, LABELS))
    assert len(set(found.alpha_)) > 1
    alone = each[ALPHAS.searchsorted(found.alpha_[0])]
    np.testing.assert_allclose(found.predict(X)[:, ::3], alone.predict(X)[:, ::3], atol=1e-3)
    np.testing.assert_allclose(found.cv_r2_[::3], alone.cv_r2_[::3], atol=1e-4)


def test_a_kernel_must_be_given():
    with pytest.raises(cal.InputError, match="need one kernel"):
        cal.KernelRidgeCV(shared_alpha=True).fit(*problem(60, 5)[:2])


def test_a_group_shares_its_weighting_of_the_bands():
    X, Y = reference.simulate(300, 20, 6)
    Y[:, :3], Y[:, 3:] = Y[:, :3] / 9 + X[:, :3] * 9, Y[:, 3:] / 9 + X[:, -3:] * 9
    found = cal.BandedRidgeCV([10, 10], shared_alpha=[0, 0, 0, 1, 1, 1]).fit(X, Y).band_alphas_
    np.testing.assert_array_equal(found, found[[0, 0, 0, 3, 3, 3]])
    assert found[0, 0] < found[0, 1]
    assert found[3, 0] > found[3, 1]


def recorded(X, Y, runs):
    streams = ([cal.Stream.from_array(each[runs == run], 1) for each in (X, Y)] for run in range(6))
    return [cal.Run(*pair) for pair in streams]


def encoder(shared=False, regressor=None):
    regressor = regressor or cal.RidgeCV(shared_alpha=shared)
    return cal.Encoder(
        cal.Raw(), cal.Lags(0, 0), regressor, cleaning=cal.Cleaning(None, "run", False)
    )


@pytest.mark.parametrize("solver", SHAPES)
def test_absent_and_faulty_channels(solver):
    X, Y, runs = problem(*SHAPES[solver])
    whole = encoder(LABELS).fit(recorded(X, Y, runs)).alpha
    Y[runs == 1, 3:9], Y[runs == 4, 8:11], Y[:, 23] = np.nan, np.nan, 7
    alpha = encoder(LABELS).fit(recorded(X, Y, runs)).alpha
    np.testing.assert_array_equal(alpha, [*np.tile(alpha[:3], 8)[:23], np.nan])
    np.testing.assert_allclose(np.log10(alpha[:2]), np.log10(whole[:2]), atol=1.1)


def test_absent_channels_under_the_iterative_nystrom_solver():
    X, Y, runs = problem(600, 20)
    regressor = cal.KernelRidgeCV(gamma=0.01, n_centers=60, solver="iterative", shared_alpha=LABELS)
    model = encoder(regressor=regressor)
    whole = model.fit(recorded(X, Y, runs)).alpha
    Y[runs == 1, 3:9] = np.nan
    alpha = model.fit(recorded(X, Y, runs)).alpha
    np.testing.assert_array_equal(alpha, np.tile(alpha[:3], 8))
    np.testing.assert_allclose(np.log10(alpha[:2]), np.log10(whole[:2]), atol=1.1)


def test_it_is_saved_and_takes_more_runs(tmp_path):
    runs = recorded(*problem(600, 20))
    encoder(list(LABELS)).fit(runs[:5]).save(tmp_path / "model.zarr")
    model = cal.load(tmp_path / "model.zarr").update(runs[5:])
    np.testing.assert_allclose(model.alpha, encoder(LABELS).fit(runs).alpha)
    np.testing.assert_array_equal(model.alpha, np.tile(model.alpha[:3], 8))


def test_a_decoder_refits_some_channels_with_their_own_labels():
    runs = recorded(*problem(600, 20))
    decoder = cal.Decoder(encoder(LABELS).fit(runs[:5]), n_channels=4).fit(runs[:5])
    assert set(LABELS[decoder.channels]) == {"V1"}


@pytest.mark.parametrize(
    ("shared", "message"),
    [([0, 1], "2 labels, but there are 24 targets"), ("all", "True, False or a label")],
)
def test_bad_labels(shared, message):
    with pytest.raises(cal.InputError, match=message):
        cal.RidgeCV(shared_alpha=shared).fit(*problem(60, 5)[:2])


@pytest.mark.parametrize("dtype", ["string", "category"])
def test_labels_from_a_table_are_saved(dtype, tmp_path):
    X, Y, _ = problem(*SHAPES["moments"])
    run = cal.Run(cal.Stream.from_array(X, 1), cal.Stream.from_array(Y, 1))
    ridge = cal.RidgeCV(ALPHAS, shared_alpha=pd.Series(LABELS, dtype=dtype))
    cal.Encoder(cal.Raw(), cal.Lags(0, 0), ridge).fit(run).save(tmp_path / "model")
    assert list(cal.load(tmp_path / "model").fresh_regressor().shared_alpha) == list(LABELS)
