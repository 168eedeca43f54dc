"""The kernel that KernelRidgeCV learns when it is given no gamma. Simulated data."""

import tracemalloc
from functools import cache

import numpy as np
import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

import calcarine as cal
from encoding.solvers.kernel.learned import learning
from encoding.solvers.kernel.learned.engine import kernel_shares

NEW = 1000
SOLVERS = {
    "exact": {},
    "direct": {"n_centers": 80, "solver": "direct"},
    "iterative": {"n_centers": 80, "solver": "iterative", "tol": 1e-5},
}


@pytest.fixture(autouse=True)
def quick_trials(monkeypatch):
    monkeypatch.setattr(learning, "CENTRES", 100)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def noisy(signal, noise=0.3):
    return signal / signal.std(axis=0) + noise * normal(*signal.shape, seed=9)


def curved(X):
    return np.sin(X[:, 0]) + X[:, 1] * X[:, 2] + X[:, 3] / 2


def held_out(regressor, X, Y):
    return regressor.fit(X[:-NEW], Y[:-NEW]).score(X[-NEW:], Y[-NEW:])


def overlap(found, planted):
    """The cosine of the largest angle between two subspaces, each given as rows."""
    first, second = (np.linalg.qr(each.reshape(len(each), -1).T)[0] for each in (found, planted))
    return np.linalg.svd(first.T @ second, compute_uv=False).min()


@cache
def energy_model():
    X, filters = normal(2500 + NEW, 60), normal(2, 60, seed=1)
    return X, noisy(np.sum((X @ filters.T) ** 2, axis=1), 0.5), filters


def runs_of(X, Y, count):
    pairs = zip(np.array_split(X, count), np.array_split(Y, count), strict=True)
    return [cal.Run(*(cal.Stream.from_array(each, 1) for each in pair)) for pair in pairs]


def encoder_of(regressor):
    return cal.Encoder(cal.Raw(), cal.Lags(0, 0), regressor, cleaning=cal.Cleaning(None))


@parametrize_with_checks([cal.KernelRidgeCV(n_centers=15)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("solver", ["direct", "iterative"])
def test_it_finds_two_directions_among_many_where_a_fixed_kernel_cannot(solver):
    X, y, filters = energy_model()
    learnt = cal.KernelRidgeCV(**SOLVERS[solver])
    assert held_out(cal.KernelRidgeCV(gamma="scale", n_centers=300), X, y) < 0.2
    assert (r2 := held_out(learnt, X, y)) > 0.72  # of a possible 0.8
    assert learnt.cv_r2_ == pytest.approx(r2, abs=0.08) and learnt.kernel_share_ == 1
    found = cal.kernel_directions(learnt, shape=(6, 10))
    assert found.vectors.shape[1:] == (6, 10) and found.values[:2].sum() > 0.95
    assert overlap(found.filters[:2], filters) > 0.98
    assert sum(axes.get_visible() for axes in found.plot().axes) == len(found)


def test_directions_that_are_learnt_from_noise_flatter_no_score():
    X, y, _ = energy_model()
    Y = np.column_stack([np.roll(y, shift) for shift in (7, 300, 900)])
    model = cal.KernelRidgeCV(n_centers=80)
    assert abs(held_out(model, X, Y)) < 0.01 and model.cv_r2_.max() < 0.02


@pytest.mark.parametrize("copies", [1, 5])
def test_a_few_samples_of_noise_are_given_no_directions(copies):
    for seed in range(20):
        noise = np.tile(normal(50, 1, seed=100 + seed), copies)
        model = cal.KernelRidgeCV().fit(normal(50, 5, seed=seed), noise)
        assert not model.solution_.learning.kernels[0].has_directions and model.cv_r2_.max() < 0.2


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("runs_a_day", [1, 2])
def test_each_day_may_have_its_own_channels(runs_a_day, solver):
    X = normal(720 + NEW, 4)
    Y = noisy(np.tile(X[:, :1] * X[:, 1:2], 3))
    own = np.where(np.arange(720)[:, None] // 240 == np.arange(3), Y[:720], np.nan)
    model = encoder_of(cal.KernelRidgeCV(**SOLVERS[solver])).fit(
        runs_of(X[:720], own, 3 * runs_a_day)
    )
    assert model.score(runs_of(X[720:], Y[720:], 1)).r2.min() > 0.8 and model.cv_r2.min() > 0.6


@pytest.mark.parametrize("at", [3, 50])
def test_one_spike_and_a_feature_that_is_on_once(at):
    X, once = normal(100, 3), np.eye(100)[:, [at]]
    model = cal.KernelRidgeCV().fit(X, np.c_[noisy(X[:, 0] * X[:, 1], 0.1), once])
    assert model.cv_r2_[0] > 0.9 and abs(model.cv_r2_[1]) < 0.05
    assert abs(model.fit(once, X[:, 0]).cv_r2_) < 0.05


def test_the_held_out_responses_reach_no_direction(monkeypatch):
    X, y, _ = energy_model()
    groups, starts, moments = np.arange(len(X)) * 5 // len(X), [], learning.moments.directions

    def kept(*arguments):
        starts.append(moments(*arguments))
        return starts[-1]

    monkeypatch.setattr(learning.moments, "directions", kept)
    other = y.copy()
    other[groups == 2] = y[groups == 2][::-1]
    fits = [cal.KernelRidgeCV(n_centers=40).fit(X, each, groups=groups) for each in (y, other)]
    np.testing.assert_allclose(starts[0][0], starts[1][0], rtol=1e-6)
    assert fits[0].cv_r2_ > 0.6 and fits[1].cv_r2_ < 0.3


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_units_of_columns_do_not_matter(dtype):
    X = normal(400 + NEW, 8)
    y, units = noisy(curved(X)), np.geomspace(1e-3, 1e3, 8)
    plain, mixed, moved = cal.KernelRidgeCV(), cal.KernelRidgeCV(), ((X + 5) * units).astype(dtype)
    assert held_out(cal.KernelRidgeCV(gamma="scale"), moved, y) < 0.4
    assert held_out(plain, X, y) > 0.85 and held_out(mixed, moved, y) > 0.85
    np.testing.assert_allclose(mixed.predict(moved), plain.predict(X), atol=0.01)
    first, second = (cal.kernel_directions(each, count=4) for each in (plain, mixed))
    assert overlap(first.vectors, second.vectors) > 0.999
    assert overlap(first.filters, second.filters * units) > 0.999


@pytest.mark.parametrize(
    ("samples", "width", "targets", "noise"),
    [(60, 200, 30, 0.3), (120, 40, 100, 2), (400, 100, 1, 1), (400, 100, 20, 3)],
)
def test_it_is_no_worse_than_ridge_where_ridge_is_right(samples, width, targets, noise):
    X = normal(samples + NEW, width) / np.sqrt(np.arange(1, width + 1))
    Y = noisy(X @ normal(width, targets, seed=1), noise)
    assert held_out(cal.KernelRidgeCV(), X, Y) > held_out(cal.RidgeCV(), X, Y) - 0.005


def test_a_share_is_the_chance_that_the_kernel_is_better():
    leads = np.array([0.5, -0.5, np.nan, 0.005])
    np.testing.assert_allclose(kernel_shares(leads, 0, 0.01), [1, 0, 0, 0.5], atol=1e-9)
    alike = kernel_shares(0.02 + 0.01 * normal(50), 0.02, 0.002)
    assert (alike == 1).all(), "leads that differ only by noise are judged by their mean"


def test_each_feature_space_has_its_weight_and_its_linear_part():
    X = normal(700 + NEW, 44)
    model = cal.KernelRidgeCV(bands=[4, 40])
    assert held_out(model, X, noisy(curved(X))) > 0.87
    gradients = model.solution_.gradients(0)[0]
    assert np.sum(gradients[:, 4:] ** 2) < 0.01 * np.sum(gradients[:, :4] ** 2)
    both = noisy(curved(X) + X[:, 4:].sum(axis=1) / 6)
    assert held_out(model, X, both) > 0.85 > 0.6 > held_out(cal.BandedRidgeCV([4, 40]), X, both)


def test_targets_share_a_kernel_unless_their_directions_differ():
    X = normal(1000 + NEW, 24)

    def cells(first):
        a, b = X[:, first], X[:, first + 1]
        return np.column_stack([a**2 + gain * a * b + np.cos(2 * b) for gain in (-1, 0, 1)])

    model = cal.KernelRidgeCV(n_centers=100)
    assert held_out(model, X, noisy(cells(0))) > 0.85 and len(model.solution_.kernels) == 1
    assert held_out(model, X, noisy(np.hstack([cells(0), cells(2)]))) > 0.85
    choice = model.solution_.choice
    assert len(set(choice[:3])) == len(set(choice[3:])) == 1 and choice[0] != choice[3]


@pytest.mark.parametrize("settings", [{}, SOLVERS["direct"], {"bands": [2, 3]}])
def test_volterra_kernels_are_exact(settings):
    X = normal(300, 5) * [1, 200, 3, 1, 0.01] + 2
    Z = (X - 2) / X.std(axis=0)
    Y = noisy(np.column_stack([curved(Z), Z.sum(axis=1), Z[:, 0] + Z[:, 1] ** 2 / 30]))
    model = cal.KernelRidgeCV("polynomial", degree=2, **settings).fit(X, Y)
    assert model.kernel_share_.min() < 1 == model.kernel_share_.max()
    for target, predicted in enumerate(model.predict(X).T):
        h0, h1, h2 = (model.volterra_kernel(k, target=target) for k in range(3))
        np.testing.assert_allclose(h0 + X @ h1 + np.sum(X @ h2 * X, axis=1), predicted, atol=1e-6)


def test_a_noiseless_polynomial_is_recovered():
    X = normal(200, 6)
    expected = np.zeros((6, 6))
    expected[0, 1] = expected[1, 0] = 2
    expected[5, 5] = 0.02
    model = cal.KernelRidgeCV("polynomial", degree=2).fit(X, np.sum(X @ expected * X, axis=1))
    np.testing.assert_allclose(model.volterra_kernel(2), expected, atol=2e-3)


@pytest.mark.parametrize("kernel", ["rbf", "polynomial", "tanh"])
def test_gradients_are_those_of_the_prediction(kernel):
    X = normal(150, 4) * [1, 10, 0.1, 1]
    Y = noisy(np.column_stack([curved(X / X.std(axis=0)), X[:, 0]]))
    model = cal.KernelRidgeCV(kernel, bands=[1, 3]).fit(X, Y)
    steps = 1e-3 * np.diag(X.std(axis=0))
    slopes = [(model.predict(X + h) - model.predict(X - h)) / (2 * h.sum()) for h in steps]
    for target, expected in enumerate(np.transpose(slopes)):
        np.testing.assert_allclose(model.solution_.gradients(target)[0], expected, atol=1e-3)


@pytest.mark.parametrize("solver", SOLVERS)
def test_bad_targets_constant_columns_and_few_samples(solver):
    X = normal(200, 5) * [1, 1, 1, 1, 0]
    Y = noisy(np.column_stack([curved(X)] * 3))
    Y[5, 0], Y[:, 1] = np.nan, 1
    model = cal.KernelRidgeCV(**SOLVERS[solver]).fit(X, Y)
    assert model.unfitted_ == {0: "not finite", 1: "constant"} and model.cv_r2_[2] > 0.7
    assert np.isnan(model.predict(X)[:, :2]).all() and np.isnan(model.alpha_[:2]).all()
    assert not cal.kernel_directions(model, 2).filters[:, 4].any()
    with pytest.raises(cal.InputError, match="target 1 was not fitted"):
        cal.kernel_directions(model, 1)
    np.testing.assert_allclose(model.fit(0 * X, Y[:, 2]).predict(0 * X), Y[:, 2].mean())
    assert np.isfinite(model.fit(X[:5], Y[:5, 2]).predict(X)).all()
    assert np.isnan(model.fit(X, Y[:, 1]).predict(X)).all()


@pytest.mark.parametrize("solver", ["direct", "iterative"])
def test_it_is_saved_and_takes_more_runs_with_its_kernel_kept(solver, tmp_path):
    X, y, filters = energy_model()
    runs = runs_of(X, np.column_stack([y, noisy(X[:, 0])]), 7)
    first = encoder_of(cal.KernelRidgeCV(**SOLVERS[solver])).fit(runs[:4])
    first.save(tmp_path / "model")
    loaded = cal.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(runs[6]), first.predict(runs[6]))
    assert loaded.fresh_regressor().gamma is None
    model = loaded.update(runs[4]).update(runs[5])
    np.testing.assert_allclose(
        model.predict(runs[6]), first.update(runs[4:6]).predict(runs[6]), atol=0.02
    )
    assert model.score(runs[6]).r.min() > 0.8 and "Runs were added later" in str(model.info())
    assert not np.array_equal(model.predict(runs[6]), first.predict(runs[6]))
    before, after = (each.regressor.learning.kernels[0].terms[0].metric for each in (first, model))
    np.testing.assert_array_equal(before, after)
    assert overlap(cal.kernel_directions(model, 0, 2).filters, filters) > 0.95
    model.save(tmp_path / "light", updatable=False)
    with pytest.raises(cal.InputError, match="keeps nothing of its runs"):
        cal.load(tmp_path / "light").update(runs[6])


@pytest.mark.parametrize("solver", SOLVERS)
def test_another_device_learns_the_same(solver, other_device):
    X = normal(400, 24)
    Y = noisy(np.column_stack([X[:, 0] ** 2 + X[:, 5], X[:, 0] * X[:, 20]]))
    here, there = (
        cal.KernelRidgeCV(bands=[16, 8], device=device, **SOLVERS[solver]).fit(X, Y)
        for device in ("cpu", other_device)
    )
    assert here.solution_.learning.kernels[0].has_directions
    np.testing.assert_allclose(there.predict(X), here.predict(X), atol=0.02)


@pytest.mark.parametrize(
    ("samples", "width", "targets", "centres"),
    [(30_000, 40, 2, 100), (600, 1500, 3, None), (2000, 10, 600, 100)],
)
def test_it_keeps_within_the_least_budget_that_it_asks_for(samples, width, targets, centres):
    X = normal(samples, width).astype("f4")
    Y = noisy(np.tile(X[:, :1] ** 2 + X[:, 1:2], targets)).astype("f4")
    model = cal.KernelRidgeCV(n_centers=centres, memory="10kB")
    with pytest.raises(cal.OutOfMemoryError, match=r'memory=".+" or more') as refusal:
        model.fit(X, Y)
    model.set_params(memory=(budget := str(refusal.value).split('"')[1]))
    tracemalloc.start()
    try:
        model.fit(X, Y)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert budget.endswith("MB") and peak < 1e6 * float(budget[:-2])


def test_a_model_with_lags_spaces_and_a_nonlinearity_has_directions():
    X = normal(400, 3)
    runs = runs_of(X, noisy(np.roll(X[:, 1:2], 1) ** 2), 4)
    spaces, regressor = (
        {"a": cal.Raw(), "b": lambda x: x[:, :1] ** 3},
        cal.KernelRidgeCV(n_centers=40),
    )
    model = cal.Encoder(spaces, cal.Lags(0, 1), regressor, nonlinearity=True).fit(runs)
    found = cal.kernel_directions(model, count=1).by_space
    assert found["b"].shape == (1, 2, 1) and abs(found["a"][0, 1, 1]) > 0.95


def test_what_cannot_be_done_is_named():
    X = normal(60, 4)
    with pytest.raises(cal.InputError, match="has learnt no directions"):
        cal.kernel_directions(cal.KernelRidgeCV(gamma=1).fit(X, X[:, 0]))
    with pytest.raises(cal.InputError, match="2 targets; say which"):
        cal.kernel_directions(cal.KernelRidgeCV().fit(X, X[:, :2]))
    with pytest.raises(cal.InputError, match="bands must be left out unless"):
        cal.KernelRidgeCV(gamma=1, bands=[2, 2]).fit(X, X[:, 0])
    with pytest.raises(cal.InputError, match="add up to X's 4 columns"):
        cal.KernelRidgeCV(bands=[2, 3]).fit(X, X[:, 0])
    with pytest.raises(cal.InputError, match='gamma must be above 0, or "scale"'):
        cal.KernelRidgeCV(gamma="auto").fit(X, X[:, 0])
