"""Spike history, coupling, baselines and simulation, on a simulated network."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import PoissonRegressor
from spiking_network import RATE, Network, encoder, intervals

import calcarine as cal
from encoding.solvers.glm import population


def with_counts(run, counts, **more):
    return cal.Run(run.stimulus, cal.Stream.from_array(counts, RATE, kind="counts"), **more)


def lagged(values, lags):
    """(samples, lags, columns), with zeros from before the first sample."""
    return np.stack([np.pad(values, ((lag, 0), (0, 0)))[: len(values)] for lag in lags], axis=1)


def test_a_prediction_is_the_filters_applied_to_earlier_spikes(coupled, runs):
    filters, counts = cal.spike_filters(coupled), np.array(runs[3].response, float)
    both = filters.coupling.filters + filters.history[:, None] * np.eye(8)
    silent = coupled.predict(with_counts(runs[3], 0 * counts), history=True)
    gain = np.log(np.asarray(coupled.predict(runs[3], history=True)) / np.asarray(silent))
    np.testing.assert_allclose(gain, np.tensordot(lagged(counts, range(1, 11)), both), atol=1e-4)
    part = coupled.predict(runs[3], history=True)[1001:1100]
    np.testing.assert_allclose(
        part, np.asarray(coupled.predict(runs[3], history=True))[1001:1100], 1e-5
    )
    np.testing.assert_array_equal(coupled.predict(runs[3]), coupled.predict(runs[3].stimulus))


def test_history_stops_at_a_run_s_border_and_at_invalid_samples(runs):
    """Against scikit-learn, on short runs. Filters of three lags have a weight for each."""
    valid, pieces = np.arange(50) % 11 != 5, range(0, 3000, 50)
    x, y = np.array(runs[0].stimulus, float), np.array(runs[0].response, float)[:, :2]
    short = [
        cal.Run(*(cal.Stream.from_array(e[at : at + 50], RATE) for e in (x, y)), valid=valid)
        for at in pieces
    ]
    glm = cal.PoissonGLM([population._HISTORY_PENALTY], history=3 / RATE)
    model = cal.Encoder(cal.Raw(), cal.Lags(0, 0), glm, standardize=False).fit(short)
    kept = np.tile(valid, len(short))
    for unit, counts in enumerate(y[:3000].T):
        centred = ((counts - counts[kept].mean()) * kept)[:, None]
        past = np.vstack([lagged(centred[at : at + 50], (1, 2, 3))[..., 0] for at in pieces])
        expected = PoissonRegressor(
            alpha=glm.alphas[0] / kept.sum(), solver="newton-cholesky", tol=1e-12
        )
        expected.fit(np.hstack([x[:3000], past])[kept], counts[kept])
        np.testing.assert_allclose(
            model.weights().values[0, :, unit], expected.coef_[:5], atol=1e-4
        )
        np.testing.assert_allclose(
            cal.spike_filters(model).history[:, unit], expected.coef_[5:], atol=1e-3
        )


def test_planted_connections_are_found_and_whole_filters_are_zero(network, coupled):
    filters = cal.spike_filters(coupled)
    coupling, true = filters.coupling, network.connected
    assert np.sum(coupling.found & true) >= 0.8 * true.sum() and np.sum(coupling.found & ~true) <= 1
    hits = coupling.found & true
    assert np.array_equal(
        np.sign(coupling.strength[hits]), np.sign(network.filters.sum(axis=1)[hits])
    )
    assert np.sum(~coupling.filters.any(axis=0)) > 8 + 10 and filters.history[0].max() < -2
    assert len(coupling.table) == filters.table["n_inputs"].sum() == coupling.found.sum()
    assert len(filters.plot().axes) == 4 and "connections found" in repr(filters)


def test_the_group_lasso_is_at_its_optimum(coupled, runs):
    """Every kept source's gradient is its penalty's, and no other's is as large."""
    fit, gradient, curvature = coupled.solution.feedback, 0, 0
    for run in runs[:3]:
        counts, expected = (
            np.array(run.response, float),
            np.asarray(coupled.predict(run, history=True)),
        )
        features = np.einsum(
            "tls,lk->tks", lagged(counts - fit.means, range(1, 11)), fit.coupling_basis
        )
        gradient = gradient + np.einsum("tu,tks->uks", expected - counts, features)
        curvature = curvature + np.einsum("tu,tks->us", expected, features**2) / 4
    gradient += population._COUPLING_PENALTY * fit.coupling
    sizes, norms = np.linalg.norm(gradient, axis=1), np.linalg.norm(fit.coupling, axis=1)
    for unit, kept in enumerate(norms > 0):
        if kept.any():
            cosines = (
                np.sum(gradient * fit.coupling, axis=1)[unit, kept] / (sizes * norms)[unit, kept]
            )
            np.testing.assert_allclose(cosines, -1, atol=0.001)
            own = np.sqrt(sizes[unit] ** 2 / curvature[unit])
            np.testing.assert_allclose(own[kept], own[kept].mean(), rtol=0.2)
            assert np.all(np.delete(own, unit) < 1.2 * own[kept].mean())


def test_no_connection_is_found_between_independent_units():
    apart = Network.drawn(10, inputs=0, seed=1)
    coupling = cal.spike_filters(encoder(coupling=0.05).fit(apart.run(60, 0))).coupling
    assert not coupling.found.any() and 0.35 < np.nanmean(coupling.p) < 0.7


def test_independent_bursts_make_no_connection_and_ruin_no_score():
    rng, made = np.random.default_rng(0), []
    for x in rng.standard_normal((4, 10_000, 1)):
        onsets = rng.random((10_000, 12)) < 0.3 / RATE
        counts = rng.poisson(0.7 * lagged(onsets, range(8)).sum(axis=1))
        made.append(cal.Run(*(cal.Stream.from_array(each, RATE) for each in (x, counts))))
    model = encoder(alphas=[100], coupling=0.05).fit(made[:3])
    coupling = cal.spike_filters(model).coupling
    assert not coupling.found.any() and np.sum(coupling.p < 0.01) <= 2
    assert model.score(made[3]).bits_per_spike.min() > 1
    endless = model.predict(with_counts(made[3], np.full((10_000, 12), 3)), history=True)
    assert np.max(np.asarray(endless) / model.solution.filters.most) == pytest.approx(1, 1e-5)


def test_simulated_trains_have_the_data_s_rates_intervals_and_correlations(network, coupled):
    run = network.run(100, 9)
    drawn, measured = coupled.simulate(run.stimulus, seed=1), np.array(run.response, float)
    assert (drawn.kind, drawn.rate, drawn.runaway) == ("counts", RATE, {})
    np.testing.assert_allclose(np.mean(drawn, axis=0), measured.mean(axis=0), rtol=0.15)
    without = encoder().fit(run).simulate(run, seed=1)
    errors = [
        np.abs(intervals(e) - intervals(measured)).mean(axis=1).max() for e in (drawn, without)
    ]
    assert errors[0] < 0.03 < errors[1]
    after = [
        np.corrcoef(y[:-2].T, y[2:].T)[:8, 8:][network.connected]
        for y in (np.asarray(drawn), measured)
    ]
    assert np.corrcoef(after)[0, 1] > 0.85
    short = run.stimulus[:400]
    np.testing.assert_array_equal(*(coupled.simulate(short, seed=3) for _ in range(2)))
    assert not np.array_equal(*(coupled.simulate(short, seed=seed) for seed in (3, 4)))


def test_runaway_excitation_is_capped_and_named(coupled, runs, caplog):
    fit = coupled.solution
    history = np.array(fit.filters.history)
    history[2] = 2
    wild = replace(coupled, solution=replace(fit, filters=replace(fit.filters, history=history)))
    drawn = wild.simulate(runs[3].stimulus[:2000], seed=0)
    assert min(drawn.runaway, key=drawn.runaway.get) == 2 and "first in channel 2" in caplog.text
    assert np.mean(drawn[1000:], axis=0)[2] == pytest.approx(fit.filters.most[2], rel=0.1)
    with pytest.raises(cal.InputError, match="excitation ran away"):
        wild.simulate(runs[3].stimulus[:2000], seed=0, runaway="error")
    with pytest.raises(cal.InputError, match="cannot draw spikes"):
        cal.Encoder(cal.Raw()).fit(runs[0]).simulate(runs[1])


def test_a_runaway_is_named_though_a_refractory_period_breaks_it_up():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((3000, 1)), rng.poisson(0.02, (3000, 1)).clip(max=1)
    run = cal.Run(*(cal.Stream.from_array(each, 1000) for each in (x, y)))
    model = encoder(alphas=[1], history=0.05).fit(run)
    assert not model.simulate(run, seed=0).runaway
    own = np.repeat([-30, 1.5], [5, 45])[:, None]
    filters = replace(
        model.solution.filters, history_basis=own, history=np.ones((1, 1)), means=np.zeros(1)
    )
    drawn = replace(model, solution=replace(model.solution, filters=filters)).simulate(run, seed=0)
    assert np.mean(drawn) > 0.15 and drawn.runaway[0] < 0.5


@pytest.fixture(scope="module")
def days():
    """The rate is five times as high on day 1, where the stimulus's mean is lower. Unit 1 is silent
    on day 0, and unit 2 absent."""
    rng, made = np.random.default_rng(0), []
    for day in (0, 0, 1, 1, 1, 2):
        x = rng.standard_normal((3000, 1)) - day
        y = rng.poisson(np.exp(0.5 * (x + day) + [0, 0, 0]) * [0.2, 1, 0.1][day]).astype(float)
        if day == 0:
            y[:, 1:] = 0, np.nan
        made.append(cal.Run(*(cal.Stream.from_array(each, 50) for each in (x, y)), {"day": day}))
    return made


@pytest.mark.parametrize("chosen", [[0, 1, 2, 3], [0, 2]])
@pytest.mark.parametrize("settings", [{}, {"link": "softplus"}, {"coupling": 0.04}])
def test_each_day_has_its_own_baseline(days, chosen, settings):
    model = cal.Encoder(cal.Raw(), cal.Lags(0, 0), cal.PoissonGLM(**settings)).fit(
        [days[i] for i in chosen]
    )
    if "link" not in settings:
        np.testing.assert_allclose(model.weights().values.ravel(), 0.5, atol=0.05)
    np.testing.assert_allclose(np.mean(model.predict(days[4]), axis=0), np.exp(0.125), rtol=0.06)
    assert np.mean(model.predict(days[0]), axis=0)[1] < 1e-3
    # A new day's rate is not known, and costs nothing: the truth gains ½ · 0.5² nats a spike.
    np.testing.assert_allclose(model.score(days[4:]).bits_per_spike, 0.125 / np.log(2), atol=0.04)


@pytest.mark.parametrize("settings", [{"history": 0.001}, {"coupling": 50}])
def test_filters_of_no_lag_or_longer_than_a_run_are_refused(runs, settings):
    with pytest.raises(cal.InputError, match="it is in seconds"):
        encoder(**settings).fit(runs[0])


def test_cleaning_that_would_change_the_counts_is_refused(runs):
    with pytest.raises(cal.InputError, match="needs them as they were recorded"):
        cal.Encoder(cal.Raw(), cal.Lags(0, 0), cal.PoissonGLM(), cleaning=cal.Cleaning()).fit(runs)


def test_scikit_learn_s_regressor_fits_one_day_and_points_here_for_two(days):
    recipe = cal.Encoder(cal.Raw(), cal.Lags(0, 0), PoissonRegressor(alpha=0))
    ours = cal.Encoder(cal.Raw(), cal.Lags(0, 0), cal.PoissonGLM([0])).fit(days[2])
    np.testing.assert_allclose(recipe.fit(days[2]).predict(days[4]), ours.predict(days[4]), 2e-3)
    with pytest.raises(cal.InputError, match="PoissonGLM"):
        recipe.fit(days[2:])


def test_a_population_that_never_fires_has_no_scores(runs):
    model = encoder(history=0.05).fit(with_counts(runs[0], np.zeros((8000, 8))))
    assert set(model.unfitted.values()) == {"constant"}
    assert np.isnan(model.score(runs[1]).bits_per_spike).all()
    assert np.isnan(model.simulate(runs[1])).all()
