"""`Encoder(nonlinearity=True)`, on simulated cells."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import lsq_linear
from sklearn.linear_model import Ridge

import calcarine as cal
from encoding.nonlinearity import curves, learning
from encoding.nonlinearity.fit import CurvedFit
from encoding.solvers.contract import Fit

WEIGHTS = np.array([0.8, -0.6, 0, 0])
LAGS = cal.Lags(0, 0.1)


def rates(x):
    """Of a rectifying cell, a saturating one and a linear one."""
    drive = np.pad(x @ WEIGHTS, (1, 0))[:-1]
    return np.column_stack([3 * np.maximum(drive - 0.5, 0), 2 + 2 * np.tanh(3 * drive), 9 + drive])


def run_of(x, y, kind="signal", **more):
    response = replace(cal.Stream.from_array(y, rate=10), kind=kind)
    return cal.Run(cal.Stream.from_array(x, rate=10), response, **more)


def run(seed, length=1500, kind="signal", baseline=0, **labels):
    rng = np.random.default_rng(seed)
    y = rates(x := rng.standard_normal((length, 4)))
    y = rng.poisson(y) if kind == "counts" else y + 0.5 * rng.standard_normal(y.shape) + baseline
    return run_of(x, y, kind, labels=labels)


def encoder(regressor=None, **more):
    more.setdefault("cleaning", cal.Cleaning(None, "day", False))
    return cal.Encoder(cal.Raw(), LAGS, regressor, nonlinearity=True, **more)


def error(model):
    """Each cell's, as a share of its rate's variance."""
    x = np.random.default_rng(99).standard_normal((3000, 4))
    predicted = np.asarray(model.predict(cal.Stream.from_array(x, rate=10)))
    return np.mean((predicted - rates(x)) ** 2, axis=0) / rates(x).var(axis=0)


@pytest.fixture(scope="module")
def model():
    return encoder().fit([run(seed) for seed in range(3)])


def test_planted_curves_are_recovered_and_a_line_is_left(model):
    plain, shown = model.without_nonlinearity(), model.nonlinearity
    assert error(model).max() < 0.01 and error(plain)[:2].min() > 0.15
    assert shown.bent.tolist() == [True, True, False] and plain.nonlinearity is None
    assert np.diff(shown.outputs).min() >= 0
    assert np.array_equal(model.predict(run(5)).read()[:, 2], plain.predict(run(5)).read()[:, 2])
    assert np.array_equal(model.weights().values, plain.weights().values)
    assert model.info()["nonlinearity"] == "bent for 2 of the channels"
    assert shown.plot().axes[0].lines[1].get_ydata() == pytest.approx(shown.outputs[0])
    assert shown.table["change"].tolist()[2] == 0


@pytest.mark.parametrize(
    "regressor",
    [Ridge(), cal.BoostedVolterra(1, n_units=2, max_rounds=1), cal.KernelRidgeCV(kernel="linear")],
    ids=lambda each: type(each).__name__,
)
def test_any_regressor_and_a_single_run(regressor):
    assert error(encoder(regressor).fit(run(0, 900))).max() < 0.06


def test_the_curve_is_not_learnt_from_fitted_samples():
    """On those, a fit that has memorised skewed noise would seem to need a steep curve."""
    rng = np.random.default_rng(0)
    noise = [run_of(rng.normal(size=(60, 40)), rng.exponential(size=(60, 40)) ** 2) for _ in "abc"]
    assert encoder(Ridge(1e-3)).fit(noise).nonlinearity.bent.mean() <= 0.1


def test_the_baselines_of_days_do_not_bend_it():
    model = encoder().fit([run(day, baseline=10 * day, day=day) for day in range(3)])
    assert not model.nonlinearity.bent[2]
    assert model.score(run(7, baseline=-4, day=7)).r2 == pytest.approx([0.85, 0.91, 0.8], abs=0.04)


def test_drift_is_removed_as_the_fit_did():
    def drifting(seed):
        each = run(seed)
        return run_of(
            np.asarray(each.stimulus), each.response.read() + np.arange(1500)[:, None] / 99
        )

    model = encoder(cleaning=cal.Cleaning(40)).fit([drifting(seed) for seed in range(3)])
    gain = model.score(drifting(7)).r2 - model.without_nonlinearity().score(drifting(7)).r2
    assert gain[:2].min() > 0.1 and abs(gain[2]) < 0.01


def test_faulty_channels_gaps_and_blocks_of_channels(monkeypatch):
    def spoilt(seed):
        each, valid = run(seed), np.arange(1500) % 50 > 3
        y = np.column_stack([each.response.read(), np.zeros(1500), each.response.read()[:, 0]])
        y[~valid], y[:, 4] = 1e6, y[:, 4] if seed else np.nan
        return run_of(np.asarray(each.stimulus), y, valid=valid, labels={"day": seed})

    runs = [spoilt(seed) for seed in range(3)]
    expected = encoder().fit(runs).predict(runs[1]).read()
    assert np.isnan(expected[:, 3]).all()
    assert np.corrcoef(expected[:, 4], rates(np.asarray(runs[1].stimulus))[:, 0])[0, 1] > 0.99
    monkeypatch.setattr(learning, "_CHANNELS", 2)
    assert encoder().fit(runs).predict(runs[1]).read() == pytest.approx(expected, nan_ok=True)


def test_it_is_saved_and_takes_more_runs(model, tmp_path):
    model.save(tmp_path / "model.zarr")
    loaded, test = cal.load(tmp_path / "model.zarr"), run(7)
    assert np.array_equal(loaded.predict(test), model.predict(test))
    some = loaded.predict(test).read(columns=slice(1, 2))
    assert some == pytest.approx(model.predict(test).read()[:, 1:2])
    updated = loaded.update(run(3))
    assert np.array_equal(updated.nonlinearity.outputs, model.nonlinearity.outputs)
    assert error(updated).max() < 0.01 and "was kept" in updated.info()["updated"]
    assert not np.array_equal(updated.weights().values, model.weights().values)


def test_it_is_planned_and_cross_validated():
    runs, plain = [run(seed, 500) for seed in range(4)], cal.Encoder(cal.Raw(), LAGS)
    plain.cleaning = encoder().cleaning
    assert encoder().plan(runs).operations == pytest.approx(3 * plain.plan(runs).operations)
    gain = cal.cross_validate(encoder(), runs).r2 - cal.cross_validate(plain, runs).r2
    assert gain[:2].min() > 0.1 and abs(gain[2]) < 0.005


def test_variance_is_partitioned_with_the_curves():
    spaces = {"first": lambda x: x[:, :1], "rest": lambda x: x[:, 1:]}
    curved = cal.Encoder(spaces, LAGS, cleaning=encoder().cleaning, nonlinearity=True)
    found = cal.partition_variance(curved, [run(seed, 500) for seed in range(3)], run(7))
    assert found.scores.r2[:2].min() > 0.8


def test_a_cluster_and_a_checkpoint_give_the_same(model, cluster, tmp_path):
    from distributed import Client

    with Client(cluster):
        found = encoder().fit([run(seed) for seed in range(3)], checkpoint=tmp_path / "steps")
    assert found.nonlinearity.outputs == pytest.approx(model.nonlinearity.outputs, abs=1e-6)


def test_a_glm_keeps_its_scores_and_its_history():
    runs, test = [run(seed, kind="counts") for seed in range(3)], run(7, kind="counts")
    model = encoder(cal.PoissonGLM(1.0, history=0.3)).fit(runs)
    plain = model.without_nonlinearity()
    ours, theirs = (each.score(test) for each in (model, plain))
    assert (ours.stimulus_bits_per_spike > theirs.stimulus_bits_per_spike + 0.05)[:2].all()
    assert np.array_equal(ours.bits_per_spike, theirs.bits_per_spike)
    assert np.array_equal(model.simulate(test, seed=0), plain.simulate(test, seed=0))


def test_predicted_counts_are_positive():
    model = encoder().fit([run(seed, kind="counts") for seed in range(3)])
    loud = cal.Stream.from_array(20 * np.asarray(run(7).stimulus), rate=10)
    assert model.predict(loud).read().min() > 0


def test_decoders_use_the_curve_or_refuse(model):
    decoder = cal.Decoder(model).fit([run(seed) for seed in range(3)])
    with pytest.raises(cal.InputError, match="needs a linear model"):
        cal.LinearGaussian(decoder).fit([run(0)])


def test_all_that_a_fit_can_be_asked_reaches_the_regressors_fit():
    own = {"is_linear", "splits_by_band", "with_penalties", "fresh_regressor", "checked_target"}
    assert {name for name in vars(Fit).keys() - vars(CurvedFit).keys() if name[0] != "_"} == own


def test_bad_input_is_named(model):
    with pytest.raises(cal.InputError, match="nonlinearity must be True or False, not 'exp'"):
        cal.Encoder(cal.Raw(), nonlinearity="exp")
    with pytest.raises(cal.InputError, match="too few to hold some out"):
        encoder().fit(run(0, 5))
    with pytest.raises(cal.InputError, match="without_nonlinearity"):
        model.predict(run(7), space="features").read()


def test_the_slopes_are_scipys_bounded_least_squares():
    rng = np.random.default_rng(0)
    z = rng.standard_normal((2000, 1))
    y, knots = z**2 + z + rng.standard_normal(z.shape), curves.knots_among(z)
    sums = curves.about_means(curves.products(knots, z, y, np.ones(z.shape, bool)))
    ramps = np.clip(z, knots[0, :-1], knots[0, 1:])
    expected = lsq_linear(ramps - ramps.mean(axis=0), (y - y.mean())[:, 0], (0, np.inf)).x
    assert (expected < 1e-6).any()
    assert curves._slopes(sums, np.zeros(1))[0] == pytest.approx(expected, abs=1e-3)


def count_encoder(**settings):
    glm = cal.PoissonGLM([1], **settings)
    return cal.Encoder(cal.Raw(), cal.Lags(0, 0), glm, nonlinearity=True)


def test_trials_without_a_spike_count_towards_the_curve():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((60, 20, 1))
    y = rng.poisson(0.1 * np.maximum(x, 0))
    model = count_encoder().fit([run_of(*each, "counts") for each in zip(x, y, strict=True)])
    assert np.mean(y.sum(axis=1) == 0) > 0.3
    assert model.solution.curves.means[0] == pytest.approx(y.mean())


def test_a_unit_with_one_spike_keeps_its_prediction_and_the_others_their_scores():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2000, 1)), np.zeros((2000, 20), int)
    y[np.arange(20) * 97, np.arange(20)] = 1
    model, test = count_encoder().fit(run_of(x, y, "counts")), run_of(x[::-1] / 2, y, "counts")
    plain = model.without_nonlinearity()
    np.testing.assert_array_equal(model.predict(test), plain.predict(test))
    assert np.isfinite(model.score(test).bits_per_spike).all()


def test_a_curve_leaves_a_probability_below_one():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (6000, 1))
    y = rng.random(x.shape) < 0.2 + 0.7 * np.maximum(x, 0) ** 4
    model = count_encoder(noise="bernoulli").fit(run_of(x, 1 * y, "counts"))
    strong = np.asarray(model.predict(cal.Stream.from_array(2 * x, rate=10)))
    assert model.nonlinearity.bent[0] and strong.max() == pytest.approx(0.99)
