"""PoissonGLM on arrays, against plain references. The data are simulated."""

import doctest

import dask.array
import numpy as np
import pytest
from scipy import optimize, stats
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, PoissonRegressor

import calcarine as cal
from encoding.solvers.glm import engine, estimator, metric, population


def simulated(samples=1500, width=6, units=4, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((samples, width)) @ (np.eye(width) + 0.3) * np.geomspace(0.3, 3, width)
    weights = (
        rng.standard_normal((width, units)) / X.std(axis=0)[:, None] * np.linspace(0.02, 0.4, units)
    )
    return X + 5, rng.poisson(np.exp(X @ weights - 1))


def reference(X, y, alpha):
    return PoissonRegressor(alpha=alpha / len(X), solver="newton-cholesky", tol=1e-12).fit(X, y)


@pytest.mark.parametrize("alpha", [0, 0.1, 300])
def test_it_has_scikit_learn_s_optimum(alpha):
    X, Y = simulated()
    glm = cal.PoissonGLM([alpha]).fit(X, Y)
    for unit, y in enumerate(Y.T):
        expected = reference(X, y, alpha)
        np.testing.assert_allclose(glm.coef_[unit], expected.coef_, atol=1e-6)
        np.testing.assert_allclose(glm.intercept_[unit], expected.intercept_, atol=1e-5)
        np.testing.assert_allclose(glm.predict(X)[:, unit], expected.predict(X), rtol=1e-5)
    assert glm.alpha_.tolist() == [alpha] * 4 and clone(glm).fit(X, Y[:, 0]).coef_.shape == (6,)


@pytest.mark.parametrize("limits", [{}, {"MOST_OWN": 0, "MOST_DECOMPOSED": 0}])
def test_sharp_place_fields_reach_it_in_single_precision(monkeypatch, limits):
    monkeypatch.setattr(engine, "_SMALL", 0)
    for name, value in limits.items():
        monkeypatch.setattr(metric, name, value)
    rng = np.random.default_rng(0)
    place = rng.random((6000, 1))
    X = np.exp(-(((place - np.linspace(0, 1, 15)) / 0.08) ** 2))
    Y = rng.poisson(0.001 + 4 * np.exp(-(((place - [0.2, 0.7]) / 0.04) ** 2)))
    glm = cal.PoissonGLM([0.1]).fit(X, Y)
    for unit, y in enumerate(Y.T):
        best = reference(X, y, 0.1)
        ours, least = (
            np.sum(np.exp(X @ w + b) - y * (X @ w + b)) + 0.05 * w @ w
            for w, b in ((glm.coef_[unit], glm.intercept_[unit]), (best.coef_, best.intercept_))
        )
        assert ours - least < 1e-6 * abs(least)


def test_bernoulli_noise_is_logistic_regression():
    X, Y = simulated()
    spiked = Y[:, 3] > 0
    glm = cal.PoissonGLM([2], noise="bernoulli").fit(X, spiked)
    expected = LogisticRegression(C=0.5, solver="newton-cholesky", tol=1e-12).fit(X, spiked)
    np.testing.assert_allclose(glm.predict(X), expected.predict_proba(X)[:, 1], atol=1e-5)


@pytest.mark.parametrize(
    ("link", "noise"),
    [("softplus", "poisson"), ("exp", "negative_binomial"), ("softplus", "negative_binomial")],
)
def test_other_families_have_the_most_likely_weights_and_dispersion(link, noise):
    rng = np.random.default_rng(0)
    X, linked = (
        rng.standard_normal((3000, 2)),
        {"exp": np.exp}.get(link, lambda d: np.logaddexp(0, d)),
    )
    y = rng.poisson(linked(X @ [0.8, -0.4] + 0.5) * rng.gamma(2, 0.5, 3000))

    def loss(p):
        mean, shape = linked(X @ p[:2] + p[2]), np.exp(-p[3])
        law = (
            stats.poisson(mean)
            if noise == "poisson"
            else stats.nbinom(shape, shape / (shape + mean))
        )
        return -law.logpmf(y).sum() + 1.5 * p[:2] @ p[:2]

    best = optimize.minimize(loss, np.zeros(4)).x
    glm = cal.PoissonGLM([3], link=link, noise=noise).fit(X, y)
    np.testing.assert_allclose([*glm.coef_, glm.intercept_], best[:3], atol=5e-4)
    if noise != "poisson":
        assert (
            glm.dispersion_ == pytest.approx(np.exp(best[3]), rel=0.01) == pytest.approx(0.5, 0.2)
        )


def test_each_unit_takes_the_penalty_with_the_least_held_out_loss():
    X, Y = simulated(600, 20, 5)
    groups, alphas = np.arange(600) % 4, np.logspace(-1, 4, 6)
    glm = cal.PoissonGLM(alphas).fit(X, Y, groups=groups)
    assert len(set(glm.alpha_)) > 1
    for unit, y in enumerate(Y.T):
        means = np.empty((6, 600))
        for (at, alpha), group in ((a, g) for a in enumerate(alphas) for g in range(4)):
            held = groups == group
            means[at, held] = reference(X[~held], y[~held], alpha).predict(X[held])
        losses = np.sum(means - y * np.log(means), axis=1)
        chosen = alphas.tolist().index(glm.alpha_[unit])
        assert losses[chosen] < losses.min() + 0.1
        r2 = 1 - np.mean((y - means[chosen]) ** 2) / y.var()
        assert glm.cv_r2_[unit] == pytest.approx(r2, abs=0.005)


def test_the_default_penalties_follow_the_scale_of_x_and_find_nothing_in_shuffled_counts():
    X, Y = simulated(width=30)
    plain, scaled = (cal.PoissonGLM().fit(X * scale, Y) for scale in (1, 1e-4))
    np.testing.assert_allclose(scaled.predict(X * 1e-4), plain.predict(X), rtol=1e-4)
    shuffled = cal.PoissonGLM().fit(X, np.random.default_rng(1).permutation(Y))
    assert shuffled.cv_r2_.max() < 0.01 < 0.3 < plain.cv_r2_[3]


def test_a_small_budget_and_lazy_arrays_change_nothing():
    X, Y = simulated(5000, 10, 12)
    plain = cal.PoissonGLM().fit(X, Y)
    lazy = [dask.array.from_array(each, (700, 5)) for each in (X, Y)]
    small = cal.PoissonGLM(memory="600kB").fit(*lazy)
    np.testing.assert_allclose(small.alpha_, plain.alpha_)
    np.testing.assert_allclose(small.coef_, plain.coef_, atol=1e-6)


@pytest.mark.parametrize(
    ("value", "noise", "says"),
    [
        (-1, "poisson", "channel 2 is -1 at sample 40, but counts are whole numbers"),
        (0.25, "poisson", "channel 2 is 0.25 at sample 40, but counts are whole numbers"),
        (2, "bernoulli", "channel 2 is 2 at sample 40, but Bernoulli noise allows one spike"),
    ],
)
def test_values_that_are_no_counts_are_refused(value, noise, says):
    X, Y = simulated(200)
    Y = np.minimum(Y, 1.0)
    Y[40, 2] = value
    with pytest.raises(cal.InputError, match=says):
        cal.PoissonGLM(noise=noise).fit(X, Y)


def test_silent_and_diverging_units_are_named_and_a_single_spike_is_fitted(caplog):
    X, Y = simulated(400)
    X[:, 0] = np.arange(400) % 10 == 0
    Y[:, :2], Y[X[:, 0] == 1, 2], Y[7, 1] = 0, 0, 1
    chosen = cal.PoissonGLM().fit(X, Y)
    assert chosen.unfitted_ == {0: "constant"} and not caplog.text
    assert np.isfinite(chosen.predict(X)).all(axis=0).tolist() == [False, True, True, True]
    free = cal.PoissonGLM([0]).fit(X, Y)
    assert free.unfitted_ == {0: "constant", 1: "diverging", 2: "diverging"}
    assert "2 of the units diverge" in caplog.text
    np.testing.assert_allclose(free.coef_[3], reference(X, Y[:, 3], 0).coef_, atol=1e-5)
    for y in Y.T[[0, 2]]:
        assert np.isnan(cal.PoissonGLM([0]).fit(X, y).predict(X)).all()


def test_outliers_and_huge_counts_do_not_overflow():
    X, Y = simulated(500)
    X[3, 1], Y[:, 0], Y[9, 1] = 3000, Y[:, 0] * 10**5, 5000
    glm = cal.PoissonGLM([1]).fit(X, Y)
    assert not glm.unfitted_ and np.isfinite(glm.predict(1e3 * X)).all()
    np.testing.assert_allclose(glm.predict(X).sum(axis=0), Y.sum(axis=0), rtol=1e-4)
    assert not cal.PoissonGLM().fit(X, Y).unfitted_


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"alphas": [-1]}, "alphas must be"),
        ({"alphas": []}, "alphas must be"),
        ({"alphas": "auto"}, "alphas must be"),
        ({"link": "log"}, "link must be one of"),
        ({"noise": "bernoulli", "link": "softplus"}, "logistic link"),
        ({"history": -1}, "must be a time in seconds"),
        ({"coupling": True}, "must be a time in seconds"),
        ({"history_bases": 0}, "whole number"),
        ({"history": 0.1}, "fit with Encoder"),
    ],
)
def test_bad_settings_are_refused(settings, says):
    with pytest.raises(cal.InputError, match=says):
        cal.PoissonGLM(**settings).fit(*simulated(100))


def test_the_docstring_s_example():
    assert doctest.testmod(estimator) == (0, 4)


def test_three_spikes_in_one_place_do_not_choose_a_penalty_that_explodes(monkeypatch):
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((2000, 10)), np.zeros(2000)
    y[[100, 900, 1700]], X[[100, 900, 1700], 0] = 1, 4
    new = 1.5 * rng.standard_normal((5000, 10))
    highest = cal.PoissonGLM().fit(X, y).predict(new).max()
    monkeypatch.setattr(population, "_CAUTION", 0)
    assert cal.PoissonGLM().fit(X, y).predict(new).max() > 20 * highest
