"""Few targets are fitted with no eigendecomposition, and must get what one would give."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import ShuffleSplit

import calcarine as cal
from encoding.solvers.ridge import from_moments, planning
from encoding.solvers.ridge.krylov import fitting
from streams.compute.cholesky import cholesky, quadratic_forms, solve_cholesky
from streams.compute.devices import resolve_device, to_host

N, P = 2000, 220


@pytest.fixture(params=["float32", "float64"])
def diagonalised(request, monkeypatch):
    """Small designs take the path of wide ones. It lists the eigendecompositions that were made."""
    monkeypatch.setattr(planning, "_DOUBLE_BELOW", 0 if request.param == "float32" else np.inf)
    monkeypatch.setattr(fitting, "FEWEST_COLUMNS", 0)
    monkeypatch.setattr(fitting, "_COLUMNS_A_TARGET", 1)
    calls, spectrum = [], from_moments.gram_spectrum
    monkeypatch.setattr(from_moments, "gram_spectrum", lambda *a: calls.append(1) or spectrum(*a))
    return calls


def simulate(decay):
    """Targets with no, weak, strong and perfect signal, and one that lies in faint directions."""
    rng = np.random.default_rng(0)
    white, axes = rng.normal(size=(N, P)), np.linalg.qr(rng.normal(size=(P, P)))[0]
    X = white * np.arange(1, P + 1) ** (-decay / 2) @ axes
    signal = X @ rng.normal(size=P)
    Y = np.outer(signal / signal.std(), [0, 0.3, 3, 1, 0]) + rng.normal(size=(N, 5)) * [
        1,
        1,
        1,
        0,
        1,
    ]
    Y[:, 4] += white[:, -3:].sum(axis=1)
    return X + 3, Y


def agree(model, X, Y, **options):
    found = model.fit(X, Y, **options)
    exact = clone(model).set_params(solver="exact").fit(X, Y, **options)
    np.testing.assert_allclose(found.cv_r2_, exact.cv_r2_, atol=3e-4)
    differences = (found.predict(X) - exact.predict(X)).std(axis=0) / Y.std(axis=0)
    assert differences.max() < 5e-3
    return found, exact


@pytest.mark.parametrize("decay", [0, 1, 2.2])
def test_any_spectrum(decay, diagonalised):
    X, Y = simulate(decay)
    cal.RidgeCV().fit(X, Y)
    assert not diagonalised
    found, exact = agree(cal.RidgeCV(), X, Y)
    np.testing.assert_allclose(found.alpha_[1:3], exact.alpha_[1:3], rtol=1e-3)
    assert found.cv_r2_[4] > 0.65


def test_the_weights_at_a_given_penalty(diagonalised):
    X, Y = simulate(1)
    found, exact = agree(cal.RidgeCV([30.0], fit_intercept=False), X - 3, Y)
    np.testing.assert_allclose(found.coef_, exact.coef_, atol=2e-4)


def test_other_folds_bands_and_shared_penalties(diagonalised):
    X, Y = simulate(1)
    agree(cal.RidgeCV(cv=ShuffleSplit(3, train_size=0.6, test_size=0.3, random_state=0)), X, Y)
    agree(cal.BandedRidgeCV([20, 200], n_candidates=4), X, Y[:, 1:3])
    agree(cal.RidgeCV(shared_alpha=[0, 0, 1, 1, 1]), X, Y)


def test_columns_that_are_constant_repeated_or_in_one_run(diagonalised):
    (X, Y), runs = simulate(1), np.arange(N) * 4 // N
    X[:, 0], X[:, 1], X[runs != 2, 3] = 5, X[:, 2], 0
    agree(cal.RidgeCV(), X, Y[:, [1, 2, 4]], groups=runs)


@pytest.mark.parametrize("faint", [1e-3, 1e-4, 1e-5])
@pytest.mark.parametrize("kind", ["units", "difference"])
def test_a_faint_direction_is_found(faint, kind, diagonalised):
    X, signal = simulate(0)[0] - 3, np.random.default_rng(1).normal(size=N)
    X[:, 1] = X[:, 0] * (kind == "difference") + faint * signal
    assert cal.RidgeCV().fit(X, signal).score(X, signal) > 0.999


def test_a_target_does_not_depend_on_the_others(diagonalised):
    X, Y = simulate(1)
    together, alone = cal.RidgeCV().fit(X, Y), cal.RidgeCV().fit(X, Y[:, 1])
    assert together.alpha_[1] == alone.alpha_
    np.testing.assert_allclose(together.coef_[1], alone.coef_, atol=1e-5)


def test_lags_from_a_checkpoint(diagonalised, tmp_path):
    X, Y = simulate(1)
    run = cal.Run(*(cal.Stream.from_array(each, 1) for each in (X[:, :40], Y[:, 1:3])))
    found = cal.Encoder(cal.Raw(), cal.Lags(0, 4)).fit([run], checkpoint=tmp_path)
    assert not diagonalised
    exact = cal.Encoder(cal.Raw(), cal.Lags(0, 4), cal.RidgeCV(solver="exact")).fit([run])
    np.testing.assert_allclose(found.cv_r2, exact.cv_r2, atol=1e-4)


@pytest.mark.parametrize("size", [5, 192, 400])
def test_cholesky(size, other_device):
    device, rows = resolve_device(other_device), np.random.default_rng(0).normal(size=(30, size))
    factor = cholesky(device.put(rows.T @ rows), np.full(size, 2.0), device)
    found = to_host(solve_cholesky(factor, device.put(rows), device))
    np.testing.assert_allclose(found @ (rows.T @ rows + 2 * np.eye(size)), rows, atol=1e-9)
    forms = quadratic_forms(rows.T @ rows, rows)
    np.testing.assert_allclose(forms, np.sum((rows @ rows.T) ** 2, axis=1))
