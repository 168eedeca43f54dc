"""Tuning curves and maps of simulated units."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d

import calcarine as cal

RATE = 10


def run_of(signal, hertz, names=None):
    counts = np.random.default_rng(1).poisson(hertz / RATE).astype(np.float32)
    stamped = cal.Stream.from_samples(signal, np.arange(len(signal)) / RATE, channels=names)
    return cal.Run(stamped, cal.Stream.from_array(counts[:, None], RATE, kind="counts"))


def heading_rate(degrees):
    return 5 + 40 * np.exp(2 * (np.cos(np.radians(degrees - 350)) - 1))


@pytest.mark.parametrize(
    ("lags", "regressor"), [(cal.Lags(0, 0), cal.PoissonGLM()), (cal.LagBasis(0, 0.4, 3), None)]
)
def test_a_heading_curve_wraps_and_is_in_spikes_a_second(lags, regressor):
    heading = np.cumsum(np.random.default_rng(0).normal(0, 15, 8000)) % 360
    run = run_of(heading, heading_rate(heading), ["heading"])
    model = cal.Encoder(cal.Basis("circular", 10, (0, 360)), lags, regressor).fit(run)
    curves = cal.tuning_curves(model, run)
    assert (curves.unit, curves.signals) == ("spikes/s", ["heading"])
    np.testing.assert_allclose(curves.values[:, 0], heading_rate(curves.grid[0]), atol=2.5)
    np.testing.assert_allclose(curves.measured, curves.values, atol=6)
    assert curves.occupancy.sum() == pytest.approx(800)
    assert curves.preferred.item() == pytest.approx(350, abs=10)
    np.testing.assert_allclose(curves.plot().axes[0].lines[0].get_ydata(), curves.values[:, 0])


def test_a_place_field_is_mapped_only_where_the_animal_went():
    place = np.random.default_rng(0).random((12_000, 2)) * [100, 50]
    place = place[(place[:, 0] < 50) | (place[:, 1] < 25)]
    run = run_of(place, 1 + 40 * np.exp(-np.sum((place - [25, 35]) ** 2, 1) / 200), ["x", "y"])
    model = cal.Encoder(cal.Basis(n=(10, 8)), cal.Lags(0, 0)).fit(run)
    for maps in (cal.tuning_curves(model, run), cal.tuning_curves(model)):
        np.testing.assert_allclose(maps.preferred, [[25, 35]], atol=4)
        assert np.isnan(maps.values[-3:, -3:]).all()
        assert np.isfinite(maps.values[2:12, 2:-2]).all()
        maps.plot().canvas.draw()


def test_each_of_several_signals_has_a_curve():
    both = np.random.default_rng(0).random((4000, 2))
    run = run_of(both, 10 + 40 * both[:, 1] ** 2, ["pupil", "speed"])
    model = cal.Encoder(cal.Basis("raised_cosine", 6), cal.Lags(0, 0)).fit(run)
    spans = [np.ptp(cal.tuning_curves(model, run, signal=s).values) for s in ("pupil", "speed")]
    assert spans[0] < 4 < 33 < spans[1]
    with pytest.raises(cal.InputError, match="choose with signal="):
        cal.tuning_curves(model)


def test_bursts_do_not_leave_a_glm_of_place_unpenalised():
    rng = np.random.default_rng(0)
    along = 0.5 + 0.5 * np.sin(np.cumsum(rng.uniform(0, 0.1, 4000)))
    place = along[:, None] + 0.03 * gaussian_filter1d(rng.normal(0, 4, (4000, 2)), 5, axis=0)
    field = 0.02 + 0.2 * np.exp(-((along[:, None] - [0.2, 0.4, 0.6, 0.8]) ** 2) / 0.01)
    bursts = rng.exponential(1, (400, 4)).repeat(10, axis=0) ** 2
    counts = cal.Stream.from_array(rng.poisson(3 * field * bursts), RATE, kind="counts")
    signal = cal.Stream.from_samples(place, counts.times)
    encoder = cal.Encoder(cal.Basis(n=(10, 10)), cal.Lags(0, 0), cal.PoissonGLM())
    model = encoder.fit(cal.Run(signal, counts[:3000]))
    assert model.alpha.min() > 1
    bits = model.score(cal.Run(signal, counts[3000:])).bits_per_spike
    assert bits.min() > -5
    assert np.median(bits) > 0


@pytest.mark.parametrize("options", [{}, {"average": True}, {"width": 0.125}])
def test_a_curve_over_trials_is_in_spikes_a_second_of_their_window(options):
    rng, directions = np.random.default_rng(0), np.arange(24) * 15.0
    onsets, shown = 1 + np.arange(1200.0), rng.permutation(1200) % 24
    fired = onsets.repeat(rng.poisson(heading_rate(directions[shown]) * 0.25))
    spikes = cal.Spikes.from_times([fired + rng.uniform(0, 0.25, len(fired))], span=(0, 1202))
    stimulus = cal.Stream.from_array(directions, 1)
    run = spikes.trials(onsets, shown).run(stimulus, 0, 0.25, **options)
    curves = cal.tuning_curves(cal.Encoder(cal.Basis("circular", 8, (0, 360))).fit(run), run)
    assert curves.unit == "spikes/s"
    np.testing.assert_allclose(curves.values[:, 0], heading_rate(curves.grid[0]), atol=5)
    assert np.nanmax(curves.measured) == pytest.approx(45, abs=6)
