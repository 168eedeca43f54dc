"""Channels that some runs lack get the same fit, whether or not their runs share a factor."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import calcarine as cal
from encoding.solvers.ridge.absent import sharing

ALPHAS = 10.0 ** np.arange(-1, 5)
CLEANINGS = {
    "run": cal.Cleaning(None, "run", False),
    "day": cal.Cleaning(None, "day", False),
    "shared": cal.Cleaning(None, "shared", False),
    "drift": cal.Cleaning(30.0, "run", True),
}


def ragged(width, n_runs=8, length=30, complete=2, noise=1.0, dtype=np.float64):
    """Runs of uneven lengths and levels, some censored, and the third a repeat of the first."""
    rng, runs = np.random.default_rng(0), []
    weights = rng.standard_normal((width, 12)) / np.sqrt(width) * np.linspace(0.2, 3, 12)
    for run in range(n_runs):
        x = rng.standard_normal((length + run % 2, width)) + 0.3 * run
        if run == 2:
            x[:20] = np.asarray(runs[0].stimulus["a"].data)[:20].repeat(2, axis=1)
        x[:, 1::2] = x[:, ::2] if run in (0, 2) else x[:, 1::2]
        y = x @ weights + noise * (rng.standard_normal((len(x), 12)) + run // 2)
        y[:, complete:][:, rng.random(12 - complete) < 0.25] = np.nan
        a, b, y = (cal.Stream.from_array(v.astype(dtype), 1) for v in (x[:, ::2], x[:, 1::2], y))
        valid = np.arange(len(x)) % 11 != run
        runs.append(cal.Run({"a": a, "b": b}, y, valid=valid, labels={"day": run // 2}))
    return runs


@pytest.fixture
def both(monkeypatch):
    """Fits with a factor for each set of runs, and then with one for all."""

    def fit(runs, regressor, cleaning="run", **options):
        features = {"a": cal.Raw(), "b": cal.Raw()}
        encoder = cal.Encoder(features, cal.Lags(0, 1), regressor, cleaning=CLEANINGS[cleaning])
        apart, shared, split = encoder.fit(runs, device="cpu"), [], sharing.Sharing.split

        def counted(self, patterns):
            shared.extend((found := split(self, patterns))[1])
            return found

        with monkeypatch.context() as patched:
            patched.setattr(sharing.Sharing, "_apart", lambda s, r: 1e20 * (r != s.problem.runs))
            patched.setattr(sharing.Sharing, "split", counted)
            together = encoder.fit(runs, **options)
        assert len(shared) > 4
        return apart, together

    return fit


def assert_same(models, run, atol=1e-7):
    assert_allclose(*(each.alpha for each in models))
    assert_allclose(*(each.cv_r2 for each in models), atol=atol)
    assert_allclose(*(np.asarray(each.predict(run)) for each in models), atol=10 * atol)


@pytest.mark.parametrize("cleaning", CLEANINGS)
@pytest.mark.parametrize(("width", "solver"), [(70, "primal"), (200, "dual")])
def test_a_shared_factor_gives_each_channel_the_fit_to_its_own_runs(both, width, solver, cleaning):
    runs = ragged(width)
    models = both(runs, cal.RidgeCV(ALPHAS), cleaning)
    assert models[1].solution.solver == solver and len(set(models[1].alpha)) > 1
    assert_same(models, runs[1])


@pytest.mark.parametrize("width", [70, 200])
def test_bands_are_weighted_alike_even_if_no_channel_has_every_run(both, width):
    runs = ragged(width, complete=0)
    models = both(runs, cal.BandedRidgeCV(alphas=ALPHAS, n_candidates=4))
    assert_array_equal(*(each.solution.prior for each in models))
    assert_same(models, runs[1])


def test_folds_of_several_runs_and_no_intercept(both):
    runs = ragged(70, n_runs=26, length=20)
    assert_same(both(runs, cal.RidgeCV(ALPHAS, fit_intercept=False), "shared"), runs[1])


@pytest.mark.parametrize("noise", [1.0, 1e-3])
@pytest.mark.parametrize("width", [60, 80, 200])
def test_single_precision_and_the_usual_penalties(both, as_if_large, width, noise):
    runs = ragged(width, noise=noise, dtype=np.float32)
    apart, together = both(runs, cal.RidgeCV())
    assert together.solution.dtype == np.float32
    assert_allclose(together.cv_r2, apart.cv_r2, atol=0.015)


def test_blocks_and_files_change_nothing(both, tmp_path, monkeypatch):
    monkeypatch.setattr("encoding.solvers.ridge.planning._USUAL_BLOCK", 5)
    runs = ragged(200)
    assert_same(both(runs, cal.RidgeCV(ALPHAS), checkpoint=tmp_path), runs[1])


def test_runs_are_taken_out_on_any_device(both, other_device):
    runs = ragged(200)
    assert_same(both(runs, cal.RidgeCV(ALPHAS), "day", device=other_device), runs[1])
