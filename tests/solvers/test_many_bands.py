"""With many bands each target learns its own weighting of them."""

import numpy as np
import pytest
from distributed import Client
from sklearn.base import clone
from sklearn.linear_model import Ridge

import calcarine as cal
from encoding.solvers.ridge import planning
from streams.compute.devices import HOST

BANDS, N = [6] * 10, 400
RUNS = np.arange(N) * 4 // N


def simulate(targets=12, strength=0.4):
    """Bands that are correlated, two of which drive each target. Samples from N on are to test."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2400, 60)) + np.tile(rng.normal(size=(2400, 6)), 10)
    drives = (np.arange(targets) - np.arange(10)[:, None]) % 10 < 2
    weights = strength * np.repeat(drives, 6, axis=0) * rng.normal(size=(60, targets))
    return X + 3, X @ weights + rng.normal(size=(2400, targets)), drives.T


def fitted(X, Y, **settings):
    return cal.BandedRidgeCV(BANDS, **settings).fit(X[:N], Y[:N], groups=RUNS)


def test_it_finds_the_bands_and_beats_the_list_of_weightings():
    X, Y, drives = simulate()
    learnt, listed = fitted(X, Y), fitted(X, Y, n_candidates=36)
    assert learnt.score(X[N:], Y[N:]) > listed.score(X[N:], Y[N:]) + 0.003
    assert np.take_along_axis(drives, learnt.band_alphas_.argsort()[:, :2], 1).mean() > 0.9


@pytest.mark.parametrize("double_below", [0, np.inf])
def test_the_weights_are_ridge_at_the_stated_penalties(double_below, monkeypatch):
    monkeypatch.setattr(planning, "_DOUBLE_BELOW", double_below)
    X, Y, _ = simulate(3)
    model = fitted(X, Y)
    for target, alphas in enumerate(model.band_alphas_):
        scaled = X / np.repeat(np.sqrt(alphas), 6)
        expected = Ridge(1).fit(scaled[:N], Y[:N, target]).predict(scaled)
        np.testing.assert_allclose(model.predict(X)[:, target], expected, atol=1e-3)


def test_noise_is_not_scored_as_signal():
    model = fitted(*simulate(60, strength=0)[:2])
    assert model.cv_r2_.mean() < 0.002


def test_units_and_other_targets_do_not_matter(other_device):
    X, Y, _ = simulate()
    whole = fitted(X, Y)
    alone = fitted(X * 1e-9, Y[:, 5] * 1e9, device=other_device)
    np.testing.assert_allclose(alone.predict(X * 1e-9) / 1e9, whole.predict(X)[:, 5], atol=1e-3)
    uneven = X * np.repeat(np.logspace(-2, 2, 10), 6)
    assert fitted(uneven, Y).score(uneven[N:], Y[N:]) > whole.score(X[N:], Y[N:]) - 0.005


def test_repeated_and_constant_bands_and_a_target_with_no_noise():
    X, Y, _ = simulate(2)
    X[:, 48:54], X[:, 54:], Y[:, 1] = X[:, :6], 1, X[:, 0] - X[:, 7]
    errors = (fitted(X, Y).predict(X[N:]) - Y[N:]).std(axis=0)
    np.testing.assert_array_less(errors, [2.0, 1e-3])


def study(X, Y, count):
    def run(x, y):
        spaces = {f"s{b}": cal.Stream.from_array(own, 1) for b, own in enumerate(np.hsplit(x, 10))}
        return cal.Run(spaces, cal.Stream.from_array(y, 1))

    runs = list(map(run, np.split(X, 24)[:count], np.split(Y, 24)))
    return cal.Encoder(dict.fromkeys(runs[0].stimulus, cal.Raw()), cal.Lags(0, 0)), runs


def test_absent_channels_checkpoints_saving_and_more_runs(tmp_path):
    X, Y, _ = simulate(40)
    Y[100:200, 3], Y[:, 4] = np.nan, 2

    encoder, runs = study(X, Y, 5)
    assert [step.name for step in encoder.plan(runs).steps][-2] == "Separating bands"
    encoder.fit(runs[:4], checkpoint=tmp_path / "steps").save(tmp_path / "model.zarr")
    updated, fresh = cal.load(tmp_path / "model.zarr").update(runs[4:]), encoder.fit(runs)
    np.testing.assert_allclose(updated.cv_r2, fresh.cv_r2, atol=1e-6)
    assert np.isnan(fresh.cv_r2).nonzero()[0].tolist() == [4]
    assert len(np.unique(fresh.solution.band_weights, axis=0)) > 36


def test_resampled_cells_are_refitted_at_each_targets_penalties():
    X, Y, _ = simulate(40)
    for run in np.split(X[:N], 4):  # no scatter between the cells, which a resample leaves out
        run -= run.mean(axis=0)
    encoder, runs = study(X, Y, 4)
    fit = encoder.fit(runs).solution
    again = fit.from_cells(fit.history.cells, np.arange(40), HOST)
    np.testing.assert_allclose(again.blocks[0], fit.blocks[0], atol=1e-4)


@pytest.mark.parametrize("shared", [False, True])
def test_on_a_cluster(shared, cluster):
    X, Y, _ = simulate(3)
    here = fitted(X, Y, shared_alpha=shared, n_candidates=3 if shared else None)
    with Client(cluster):
        there = clone(here).fit(X[:N], Y[:N], groups=RUNS)
    np.testing.assert_allclose(there.predict(X), here.predict(X), atol=1e-6)
