"""`score` counts the targets that have an R²."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV

import calcarine as cal

REGRESSORS = [
    cal.RidgeCV(),
    cal.BandedRidgeCV([2, 2]),
    cal.KernelRidgeCV(),
    cal.KernelRidgeCV(n_centers=30),
    cal.BoostedVolterra(1, n_units=4, max_rounds=1),
]


def simulated():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((150, 4))
    return X, X @ rng.standard_normal((4, 5)) + rng.normal(0, 0.3, (150, 5))


@pytest.mark.parametrize("regressor", REGRESSORS, ids=repr)
def test_targets_without_an_r2_are_left_out(regressor):
    X, Y = simulated()
    Y[:, 0], Y[5, 1], Y[100:, 2] = 0, np.nan, 0.1
    fit, weights = clone(regressor).fit(X[:100], Y[:100]), np.arange(50)
    for given in (None, weights):
        expected = r2_score(Y[100:, 3:], fit.predict(X[100:])[:, 3:], sample_weight=given)
        assert fit.score(X[100:], Y[100:], given) == pytest.approx(expected)


@pytest.mark.parametrize("regressor", REGRESSORS[:4], ids=repr)
def test_a_grid_search_survives_constant_targets(regressor):
    X, Y = simulated()
    Y[:, 0], Y[50:, 1] = 0, 0
    search = GridSearchCV(regressor, {"alphas": [[1e6], [0.1]]}, cv=3).fit(X, Y)
    assert search.best_params_ == {"alphas": [0.1]}


def test_nothing_to_score_is_nan_and_another_shape_is_refused():
    X, Y = simulated()
    assert np.isnan(cal.RidgeCV().fit(X, 0 * Y[:, 0]).score(X, Y[:, 0]))
    with pytest.raises(cal.InputError, match=r"\(150, 5\), but y has \(150, 4\)"):
        cal.RidgeCV().fit(X, Y).score(X, Y[:, 1:])
