import numpy as np
import pytest
from scipy.stats import zscore

import calcarine as cal
from encoding.statistics import ceilings


def repeats_of(sim, signal, count, noise=1.0):
    return np.array([signal + noise * sim.series(*signal.shape) for _ in range(count)])


def test_the_published_formulas_at_any_block_size(sim, monkeypatch):
    signal, n = sim.series(80, 5), 4
    y, predicted = 1e4 + repeats_of(sim, signal, n), signal + sim.series(80, 5)
    power = (y.sum(0).var(0, ddof=1) - y.var(1, ddof=1).sum(0)) / (n * (n - 1))
    ev = zscore(y, axis=1).mean(0).var(0)
    covariance = np.diag(np.cov(y.mean(0).T, predicted.T), 5)
    monkeypatch.setattr(ceilings, "BLOCK_VALUES", 200)
    found = cal.noise_ceiling(y, predicted)
    np.testing.assert_allclose(found.signal_power, power)
    np.testing.assert_allclose(found.explainable_variance, ev - (1 - ev) / (n - 1))
    np.testing.assert_allclose(found.cc_max, np.sqrt(power / y.mean(0).var(0, ddof=1)))
    np.testing.assert_allclose(
        found.cc_norm, covariance / np.sqrt(power * predicted.var(0, ddof=1))
    )


def test_gaps_and_offsets_do_not_bias_planted_values(sim):
    signal = sim.series(200, 300)
    y = repeats_of(sim, signal, 6, noise=3**0.5) + 10 * np.arange(6)[:, None, None]
    y[sim.rng.random(y.shape) < 0.3] = y[5, 3:] = np.nan
    y[1:, :, 0], y[:, :, 1] = np.nan, 0.1
    table = cal.noise_ceiling(y, signal).table
    assert table.isna().all(axis=1).tolist() == [True, True] + [False] * 298
    means = table.mean()[["explainable_variance", "signal_power", "noise_power", "cc_norm"]]
    np.testing.assert_allclose(means, [0.25, 1, 3, 1], rtol=0.03)


def test_runs_are_cleaned_and_grouped_by_stimulus(sim):
    weights = np.linalg.qr(sim.series(40, 40))[0][:4]
    weights /= np.linalg.norm(weights, axis=0)

    def showing(x):
        drift = sim.rng.normal(1000, 50) + np.linspace(0, 30, len(x))[:, None]
        valid = sim.rng.random(len(x)) > 0.1
        y = drift + x @ weights + sim.series(len(x), 40) + 99 * ~valid[:, None]
        return sim.run(x.copy(), y * sim.rng.uniform(1, 3), "bold", valid=valid)

    encoder = cal.Encoder(cal.Raw(), lags=cal.Lags(0, 0))
    model = encoder.fit([showing(sim.series(300, 4)) for _ in range(3)])
    repeats = [showing(x) for x in [sim.series(300, 4), sim.series(200, 4)] * 3]
    found = cal.noise_ceiling(repeats, model)
    assert found.explainable_variance.mean() == pytest.approx(0.5, abs=0.03)
    assert found.cc_norm.mean() == pytest.approx(1, abs=0.02)
    np.testing.assert_allclose(cal.noise_ceiling(repeats, memory="1kB").cc_max, found.cc_max)


def test_what_is_no_repeat_is_refused(sim):
    with pytest.raises(cal.InputError, match="no other run shows the stimulus of run 0"):
        cal.noise_ceiling(sim.planted(2))
    with pytest.raises(cal.InputError, match=r"\(repeats, samples, channels\)"):
        cal.noise_ceiling(np.zeros((10, 3)))
