import io

import numpy as np
import pytest
from scipy import ndimage, stats

import calcarine as cal
from streams.ephys.repeats import Repeats


def d_prime(a, b):
    return (np.mean(a) - np.mean(b)) / np.sqrt((np.var(a, ddof=1) + np.var(b, ddof=1)) / 2)


def plain_measures(site, splits=50):
    """Reliability and selectivity of (repeats, stimuli) trials, on random halves of its own."""
    rng, trials = np.random.default_rng(5), [each[np.isfinite(each)] for each in site.T]
    correlations, separations = [], []
    for _ in range(splits):
        shuffled = [rng.permutation(each).tolist() for each in trials]
        first, second = [t[: len(t) // 2] for t in shuffled], [t[len(t) // 2 :] for t in shuffled]
        means = [np.array([sum(t) / len(t) for t in half]) for half in (first, second)]
        correlations.append(stats.spearmanr(*means).statistic)
        best, worst = (rng.choice(np.flatnonzero(means[0] == f(means[0]))) for f in (max, min))
        if np.var(second[best]) + np.var(second[worst]):
            separations.append(d_prime(second[best], second[worst]))
    rho = np.mean(correlations)
    return 2 * rho / (1 + rho), np.mean(separations), stats.sem(separations)


def test_measures_match_theory():
    rng = np.random.default_rng(0)
    tuning = rng.standard_normal((300, 1)) * [0.0, 0.2, 1.0]
    responses = np.array([0.0, 1, 2]) + tuning + rng.standard_normal((20, 300, 3))
    quality = cal.site_quality(responses, rng.standard_normal((3000, 3)), names=["a", "b", "c"])
    power = tuning.var(axis=0)
    np.testing.assert_allclose(quality.drive, [0, 1, 2] / np.sqrt(1 + power / 2), atol=0.08)
    # Analysis of variance estimates the same share of signal in the mean, without any splits.
    np.testing.assert_allclose(
        quality.reliability, 1 - 1 / stats.f_oneway(*responses.swapaxes(0, 1)).statistic, atol=0.05
    )
    assert quality.selectivity[2] == pytest.approx(np.ptp(tuning[:, 2]), rel=0.15)
    assert quality.table["verdict"].to_dict() == {
        "a": "not driven",
        "b": "unreliable",
        "c": "included",
    }


def test_noise_is_not_selective_though_its_best_and_worst_differ():
    noise = np.random.default_rng(1).poisson(4, (10, 100, 40))
    quality = cal.site_quality(noise, np.random.default_rng(2).poisson(4, (500, 40)))
    assert abs(quality.selectivity.mean()) < 0.15 and abs(quality.reliability.mean()) < 0.08
    assert not quality.included.any() and (quality.drive_p < 0.05).sum() <= 5


def test_gaps_match_the_plain_reference_and_bad_sites_are_named():
    rng = np.random.default_rng(3)
    responses = rng.poisson(rng.gamma(4, 1, (60, 1)), (9, 60, 6)).astype(float)
    responses[5:][rng.random((4, 60, 6)) < 0.4] = np.nan
    responses[..., 1], responses[..., 2], responses[..., 3] = 0, 0.1, np.nan
    responses[2:, :, 4] = np.nan
    responses[..., 5] = np.arange(60)
    quality = cal.site_quality(responses, splits=200)
    reliability, selectivity, error = plain_measures(responses[..., 0], 200)
    assert quality.reliability[0] == pytest.approx(reliability, abs=0.01)
    assert quality.selectivity[0] == pytest.approx(selectivity, abs=4 * error)
    verdicts = ["included", "silent", "constant", "no trials", "too few trials", "included"]
    assert quality.verdict.tolist() == verdicts and "drive was not tested" in repr(quality)
    alone = cal.site_quality(responses[..., 0] / 0.07, splits=200)
    assert alone.selectivity[0] == pytest.approx(quality.selectivity[0])
    with pytest.raises(cal.InputError, match="at least two repeats"):
        cal.site_quality(responses[:1])
    with pytest.raises(cal.InputError, match="blank must hold"):
        cal.site_quality(responses, np.zeros(6))


def test_real_v4_trials(data):
    trials = np.load(data / "v4_cowley2023/trials_210325.npy").T[..., :4]
    quality = cal.site_quality(trials)
    for site in range(4):
        reliability, selectivity, error = plain_measures(trials[..., site])
        assert quality.reliability[site] == pytest.approx(reliability, abs=0.02)
        assert quality.selectivity[site] == pytest.approx(selectivity, abs=5 * error)


def test_real_it_drive(data):
    with np.load(data / "it_zhang2011/rasters.npz") as file:
        raster, neuron, shown = file["raster"], file["neuron"], file["object"]
    for cell in range(0, 132, 20):
        mine = raster[neuron == cell]
        trial, millisecond = np.nonzero(mine)
        times = 1000 * trial + millisecond
        spikes = cal.Spikes.from_times(times, sample_rate=1000, span=(0, len(mine)))
        trials = spikes.trials(np.arange(len(mine)) + 0.5, shown[neuron == cell])
        quality = cal.site_quality(trials.rates(0.1, 0.4), trials.rates(-0.3, 0), splits=1)
        after, before = mine[:, 600:900].sum(axis=1), mine[:, 200:500].sum(axis=1)
        assert quality.drive[0] == pytest.approx(d_prime(after, before))
        welch = stats.ttest_ind(after.astype(float), before.astype(float), equal_var=False)
        assert quality.drive_p[0] == pytest.approx(welch.pvalue, rel=1e-6)


def cells(count, rng):
    drive = ndimage.gaussian_filter1d(rng.standard_normal((450, count)), 2, axis=0)
    return 0.2 * np.exp(drive / drive.std(axis=0))


def test_a_swapped_cell_is_flagged_and_a_change_of_gain_is_not():
    rng = np.random.default_rng(0)
    rates, others = cells(44, rng), cells(20, rng)
    days = {}
    for day, gain in enumerate([1, 0.5, 2, 1]):
        today = gain * rates
        if day >= 2:
            today[:, 20:40], today[:, 40], today[:, 41] = others, 0, 0.3
        days[f"05/2{day}"] = counts = rng.poisson(today, (10, 450, 44)).astype(float)
        counts[3, 200:] = counts[:, 100:110] = np.nan
    days["05/20"][..., 42] = np.nan
    prints = cal.compare_days(days, 60)
    assert prints.same[:, :20].all() and prints.same[:2, 20:42].all()
    assert prints.similarity[1:, :20].mean() == pytest.approx(1, abs=0.02)
    assert (
        not prints.same[2:, 20:40].any() and (prints.verdict[2:, 20:40] == "changed").mean() > 0.8
    )
    assert prints.flagged["40"] == {"05/22": "silent", "05/23": "silent"}
    assert prints.flagged["41"]["05/22"] == "unreliable"
    assert prints.verdict[:, 42].tolist() == ["absent", "reference", "same", "same"]
    assert prints.table.loc[("0", "05/22"), "rate"] == pytest.approx(
        120 * rates[:, 0].mean(), rel=0.1
    )
    figure = prints.plot(25)
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    np.testing.assert_array_equal(figure.axes[1].lines[0].get_ydata(), prints.psths[2, :, 25])
    with pytest.raises(cal.InputError, match="use one clip"):
        cal.compare_days({1: counts, 2: counts[:, :300]}, 60)


def test_days_must_have_the_same_units():
    counts = np.random.default_rng(0).poisson(np.arange(80)[:, None] % 9, (6, 80, 2))

    def day(*names):
        known = counts.astype(np.float32).view(Repeats)
        known.rate, known.names = 30, names
        return known

    prints = cal.compare_days({1: day("3", "8"), 2: day("3", "8")})
    assert (prints.rate, prints.names) == (30, ["3", "8"]) and prints.same.all()
    with pytest.raises(cal.InputError, match="day 2 has the units '3', '9'"):
        cal.compare_days({1: day("3", "8"), 2: day("3", "9")}, 30)
    with pytest.raises(cal.InputError, match="give `rate`"):
        cal.compare_days({1: counts, 2: counts})
