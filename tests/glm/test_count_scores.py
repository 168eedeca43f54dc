"""Scores for counts, their intervals, and time rescaling. The data are simulated."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import d2_tweedie_score
from spiking_network import encoder

import calcarine as cal


@pytest.fixture(scope="module")
def plain(runs):
    return encoder().fit(runs[:3])


def test_scores_are_those_of_the_predictions_and_say_what_they_are_given(coupled, plain, runs):
    y, scores = np.asarray(runs[3].response), coupled.score(runs[3])
    null = stats.poisson.logpmf(y, y.mean(axis=0)).sum(axis=0)
    for history, bits in ((False, scores.stimulus_bits_per_spike), (True, scores.bits_per_spike)):
        expected = np.asarray(coupled.predict(runs[3], history=history), float)
        likelihood = stats.poisson.logpmf(y, expected).sum(axis=0)
        np.testing.assert_allclose(bits, (likelihood - null) / y.sum(axis=0) / np.log(2), rtol=1e-5)
    np.testing.assert_allclose(scores.log_likelihood, likelihood, rtol=1e-6)
    assert scores.pseudo_r2[0] == pytest.approx(d2_tweedie_score(y[:, 0], expected[:, 0], power=1))
    alone = plain.score(runs[3])
    np.testing.assert_allclose(scores.r, alone.r, atol=1e-5)
    np.testing.assert_allclose(scores.stimulus_bits_per_spike, alone.bits_per_spike, atol=1e-5)
    assert "measured spike history" in repr(scores) and "stimulus alone" in repr(alone)
    assert "history" in scores.quantities["bits_per_spike"].title and "pseudo_r2" in alone.table


def test_what_has_no_likelihood_says_why(plain, runs):
    ridge = cal.Encoder(cal.Raw(), cal.Lags(0, 0.015)).fit(runs[:3])
    with pytest.raises(cal.InputError, match="does not predict expected counts"):
        _ = ridge.score(runs[3]).bits_per_spike
    with pytest.raises(cal.InputError, match="a likelihood needs expected counts of 0 or more"):
        cal.compare(plain, ridge, runs[3], metric="bits_per_spike")
    halved = cal.Run(runs[3].stimulus, cal.Stream.from_array(np.asarray(runs[3].response) / 2, 200))
    scores = plain.score(halved)
    assert scores.r.min() > 0.05 and not cal.bootstrap(plain, halved).counts
    with pytest.raises(cal.InputError, match=r"is 0\.5 at sample"):
        _ = scores.bits_per_spike


@pytest.mark.parametrize("metric", ["bits_per_spike", "log_likelihood", "pseudo_r2"])
def test_history_wins_a_comparison_only_where_it_is_given(coupled, plain, runs, metric):
    found = cal.compare(coupled, plain, runs[3], metric=metric)
    np.testing.assert_allclose(found.a, getattr(coupled.score(runs[3]), metric))
    np.testing.assert_allclose(found.b, getattr(plain.score(runs[3]), metric))
    assert found.mean.low > 0 and found.mean.p < 1e-4 and "history" in repr(found)
    without = cal.compare(coupled, plain, runs[3], metric=metric, history=False)
    assert np.abs(without.difference).max() < 1e-3 * found.difference.max()


def population(noise, units, seed, samples=3000):
    """Units that are all tuned alike."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((samples, 1))
    mean = np.exp(0.5 * x - 0.7).repeat(units, axis=1)
    if noise == "negative_binomial":
        mean = mean * rng.gamma(0.5, 2, mean.shape)
    y = rng.random(mean.shape) < mean / (1 + mean) if noise == "bernoulli" else rng.poisson(mean)
    return cal.Run(cal.Stream.from_array(x, 100), cal.Stream.from_array(1 * y, 100, kind="counts"))


def fitted(noise, run):
    return cal.Encoder(cal.Raw(), cal.Lags(0, 0), cal.PoissonGLM([1], noise=noise)).fit(run)


def test_intervals_hold_the_score_of_far_more_data():
    model = fitted("poisson", population("poisson", 60, 0))
    truth = model.score(population("poisson", 60, 1, 40_000)).bits_per_spike
    found = [cal.bootstrap(model, population("poisson", 60, seed, 1500)) for seed in range(2, 7)]
    inside = [(f.bits_per_spike_low < truth) & (truth < f.bits_per_spike_high) for f in found]
    assert 0.9 < np.mean(inside) < 0.995 and found[0].mean_pseudo_r2.low > 0
    assert {"log_likelihood_low", "r_low"} <= set(found[0].table) and "bits" in repr(found[0])


@pytest.mark.parametrize("noise", ["poisson", "bernoulli", "negative_binomial"])
def test_time_rescaling_passes_a_right_model_and_its_simulation_in_long_bins(noise):
    model, test = fitted(noise, population(noise, 30, 0, 10_000)), population(noise, 30, 1, 1000)
    drawn = cal.Run(test.stimulus, model.simulate(test, seed=0))
    for found in (cal.time_rescaling(model, run) for run in (test, drawn)):
        assert stats.kstest(found.p, "uniform").pvalue > 0.005
    y, mean = np.asarray(test.response), np.asarray(model.predict(test), float)
    law = stats.bernoulli(mean) if noise == "bernoulli" else stats.poisson(mean)
    if noise == "negative_binomial":
        shape = 1 / model.regressor.dispersion
        law, poisson = (
            stats.nbinom(shape, shape / (shape + mean)),
            fitted("poisson", population(noise, 30, 2)),
        )
        assert cal.time_rescaling(poisson, test).q.max() < 0.01
        assert cal.compare(model, poisson, test, metric="bits_per_spike").low.min() > 0
    np.testing.assert_allclose(
        model.score(test).log_likelihood, law.logpmf(y).sum(axis=0), rtol=1e-6
    )


def test_time_rescaling_shows_that_history_is_needed(coupled, network):
    run = network.run(100, 9)
    right, wrong = (cal.time_rescaling(coupled, run, history=each) for each in (True, False))
    assert np.sum(right.q < 0.01) <= 1 and np.sum(wrong.q < 0.01) >= 7
    assert len(wrong.plot().axes) == 8 and len(right.plot(2).axes) == 1 and "alone" in repr(wrong)


def test_cross_validation_has_them_too(runs):
    own, alone = (cal.cross_validate(encoder(**each), runs[:3]) for each in ({"history": 0.05}, {}))
    assert np.all(own.bits_per_spike > own.stimulus_bits_per_spike) and "history" in own.given
    np.testing.assert_allclose(own.stimulus_bits_per_spike, alone.bits_per_spike, atol=1e-5)
    np.testing.assert_allclose(cal.bootstrap(own).bits_per_spike, own.bits_per_spike)
    assert cal.compare(own, alone, metric="bits_per_spike").mean.low > 0
