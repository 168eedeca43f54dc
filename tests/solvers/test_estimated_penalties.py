"""A Nyström fit of many targets diagonalises no fold, and must do as well as one that does."""

import numpy as np
import pytest
from scipy.signal import lfilter

import calcarine as cal
from encoding.solvers.ridge import from_moments
from encoding.solvers.ridge.choosing import estimated

N = 3000


@pytest.fixture
def diagonalised(monkeypatch, as_if_large):
    """Small fits take the path of large ones. It lists the eigendecompositions that were made."""
    monkeypatch.setattr(from_moments, "_SMALL_GRAM", 0)
    monkeypatch.setattr(estimated, "FEWEST_SAMPLES", 0)
    calls, spectrum = [], from_moments.gram_spectrum
    monkeypatch.setattr(from_moments, "gram_spectrum", lambda *a: calls.append(1) or spectrum(*a))
    return calls


def simulate(smoothness, width=20):
    """Targets from pure noise to mostly signal."""
    rng = np.random.default_rng(0)
    X, noise = (
        lfilter([np.sqrt(1 - smoothness**2)], [1, -smoothness], rng.normal(size=(N, k)), axis=0)
        for k in (width, 30)
    )
    signal = np.abs(X @ rng.normal(size=(width, 30)) / np.sqrt(width) + 1)
    return X.astype(np.float32), (signal * np.linspace(0, 2, 30) ** 2 + noise).astype(np.float32)


def model(solver="auto"):
    return cal.KernelRidgeCV(gamma=0.05, n_centers=150, solver=solver)


@pytest.mark.parametrize("smoothness", [0, 0.7, 0.98])
def test_it_does_as_well_whatever_the_noise(smoothness, diagonalised):
    X, Y = simulate(smoothness)
    found = model().fit(X, Y)
    assert len(diagonalised) == 1
    exact = model("direct").fit(X, Y)
    same, lost = np.isclose(found.alpha_, exact.alpha_, rtol=1e-2), exact.cv_r2_ - found.cv_r2_
    assert same.mean() > 0.5  # with so few samples, many are near ties
    assert np.abs(lost[same]).max() < 1e-5
    assert lost.mean() < found.tol
    np.testing.assert_allclose(found.predict(X)[:, same], exact.predict(X)[:, same], atol=2e-3)


def test_blocks_and_checkpoints_change_nothing(diagonalised, tmp_path):
    X, Y = simulate(0.7)
    plain = {"cleaning": cal.Cleaning(None, "shared", False), "standardize": False}
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 0), model(), **plain)
    runs = [cal.Run(*(cal.Stream.from_array(each, 1) for each in (X, y))) for y in (Y, Y[:, 9:20])]
    together, some = encoder.fit(runs[:1]), encoder.fit(runs[1:], checkpoint=tmp_path)
    assert len(diagonalised) == 2
    np.testing.assert_allclose(some.alpha, together.alpha[9:20], rtol=1e-4)
    np.testing.assert_allclose(some.cv_r2, together.cv_r2[9:20], atol=1e-5)


def test_a_kernel_that_lacks_directions_has_its_folds_diagonalised(diagonalised):
    X, Y = simulate(0, width=2)
    found, exact = model().fit(X, Y), model("direct").fit(X, Y)
    np.testing.assert_allclose(found.cv_r2_, exact.cv_r2_, atol=1e-3)
