import numpy as np
import pytest
from scipy.stats import zscore

import calcarine as cal
from encoding import scores


def repeats_of(sim, signal, count, noise=1.0):
    return np.array([signal + noise * sim.series(*signal.shape) for _ in range(count)])


def test_the_published_formulas_at_any_block_size(sim, monkeypatch):
    signal, n = sim.series(80, 5), 4
    y, predicted = 1e4 + repeats_of(sim, signal, n), signal + sim.series(80, 5)
    power = (y.sum(0).var(0, ddof=1) - y.var(1, ddof=1).sum(0)) / (n * (n - 1))
    ev = zscore(y, axis=1).mean(0).var(0)
    covariance = np.diag(np.cov(y.mean(0).T, predicted.T), 5)
    monkeypatch.setattr(scores, "BLOCK_VALUES", 200)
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


def trials(sim, stimuli, signal, order, **options):
    noisy = signal[order] + sim.series(len(order), signal.shape[1])
    return sim.run(stimuli[order], noisy, "counts", **options)


@pytest.mark.parametrize("count", [1, 4, 7])
def test_shuffled_trials_give_what_the_sorted_array_gives(sim, count):
    images, signal = sim.series(70, 40), sim.series(70, 5)
    order = sim.rng.permutation(np.tile(np.arange(70), 4))
    runs = [trials(sim, images, signal, own) for own in np.split(order, count)]
    y = np.concatenate([np.asarray(run.response) for run in runs])
    array = y[np.argsort(order, kind="stable")].reshape(70, 4, 5).swapaxes(0, 1)
    found = cal.noise_ceiling(runs, [signal[own] for own in np.split(order, count)])
    np.testing.assert_allclose(
        found.table.iloc[:, -6:], cal.noise_ceiling(array, signal).table.iloc[:, -6:]
    )


@pytest.mark.parametrize(("distinct", "declared"), [(6, False), (100, False), (100, True)])
def test_trials_with_uneven_repeats_blanks_and_gaps(sim, distinct, declared):
    images, signal = sim.series(distinct, 40), zscore(sim.series(distinct, 300), ddof=1)
    images[0] = 0
    orders = [np.r_[sim.rng.integers(distinct, size=100), [0] * 8] for _ in range(3)]
    runs = [
        trials(
            sim,
            images[:, :1] * 0 if declared else images,
            signal,
            sim.rng.permuted(order, out=order),
            valid=sim.rng.random(108) > 0.1,
            identity=order + 1 if declared else None,
        )
        for order in orders
    ]
    found = cal.noise_ceiling(runs)
    assert found.signal_power.mean() == pytest.approx(1, abs=0.05)
    assert found.noise_power.mean() == pytest.approx(1, abs=0.05)


def test_reshuffled_clips_are_aligned_by_the_delay(sim):
    frames, signal = sim.series(200, 40), sim.series(200, 100)
    orders = [sim.rng.permutation(np.arange(200).reshape(10, 20)).ravel() for _ in range(4)]
    runs = [
        sim.run(frames[order], signal[np.roll(order, 2)] + sim.series(200, 100), "bold")
        for order in orders
    ]
    assert cal.noise_ceiling(runs).explainable_variance.mean() == pytest.approx(0.5, abs=0.02)


def test_a_shared_covariate_does_not_make_runs_repeats(sim):
    clips, signals, ramp = sim.series(2, 4000), sim.series(2, 10000), np.arange(100.0)
    runs = [
        sim.run(
            {"clip": clips[i].reshape(100, 40), "ramp": ramp, "pupil": sim.series(100, 1)},
            signals[i].reshape(100, 100) + sim.series(100, 100),
            "counts",
        )
        for i in (0, 1, 0, 1)
    ]
    assert cal.noise_ceiling(runs).explainable_variance.mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("shown", ["clip", "nothing", "zeros"])
def test_a_repeat_may_stop_early(sim, shown):
    clip, y = sim.series(80, 3), repeats_of(sim, sim.series(80, 5), 3)
    y[0, 50:] = np.nan
    stimulus = {"clip": clip, "zeros": clip * 0}.get(shown)
    runs = [
        cal.Run(
            {} if stimulus is None else cal.Stream.from_array(stimulus, 1),
            cal.Stream.from_array(each[np.isfinite(each[:, 0])], 1, kind="counts"),
            trim=True,
        )
        for each in y
    ]
    np.testing.assert_allclose(cal.noise_ceiling(runs).cc_max, cal.noise_ceiling(y).cc_max)
