"""Scaling frees a fit from its features' units, and magnifies none that hardly moves."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.linear_model import Ridge

import calcarine as cal
from encoding.solvers.volterra import descent as boosting_descent

NOW, AS_THEY_ARE = cal.Lags(0, 0), cal.Cleaning(None, "shared", False)
REGRESSORS = {
    "ridge": cal.RidgeCV(),
    "kernel": cal.KernelRidgeCV("polynomial", degree=2),
    "nystrom": cal.KernelRidgeCV(n_centers=100),
    "volterra": cal.BoostedVolterra(2, n_units=8, max_rounds=2),
    "scikit-learn": Ridge(),
}


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(boosting_descent, "_MOST_CHECKS", 4)


def run_of(x, y, rate=1):
    def stream(values):
        return cal.Stream.from_array(values, rate)

    stimulus = {k: stream(v) for k, v in x.items()} if isinstance(x, dict) else stream(x)
    return cal.Run(stimulus, stream(y))


def waking(murmur, width=8, length=150):
    """Five simulated runs. The last column is `murmur` until it reaches 1 in the last run."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((5, length, width))
    y = x[..., :7] @ rng.standard_normal((7, 2)) + rng.standard_normal((5, length, 2))
    x[..., -1] = murmur * np.abs(x[..., -1])
    x[-1, ::10, -1] = 1
    return x, y


def held_out(x, y, regressor=None, features=None):
    runs = [run_of(*pair) for pair in zip(x, y, strict=True)]
    encoder = cal.Encoder(features or cal.Raw(), NOW, regressor, cleaning=AS_THEY_ARE)
    model = encoder.fit(runs[:-1])
    return model, model.score(runs[-1]).r2.mean()


@pytest.mark.parametrize("name", REGRESSORS)
@pytest.mark.parametrize("murmur", [1e-12, 1e-6, 1e-2])
def test_a_nearly_silent_feature_does_no_more_harm_than_a_silent_one(name, murmur):
    silent, nearly = (held_out(*waking(each), REGRESSORS[name])[1] for each in (0, murmur))
    assert silent > 0.6 and nearly > silent - 0.03


def test_the_guard_holds_in_the_dual_form_and_after_saving_and_updating(tmp_path):
    x, y = waking(1e-6, width=100, length=30)
    model, r2 = held_out(x, y)
    assert model.solution.solver == "dual"
    assert r2 == pytest.approx(held_out(*waking(0, width=100, length=30))[1], abs=0.03)
    runs = [run_of(*pair) for pair in zip(x, y, strict=True)]
    first = cal.Encoder(cal.Raw(), NOW, cleaning=AS_THEY_ARE).fit(runs[:3])
    first.save(tmp_path / "first.zarr")
    cal.load(tmp_path / "first.zarr").update(runs[3]).save(tmp_path / "all.zarr")
    assert cal.load(tmp_path / "all.zarr").score(runs[4]).r2.mean() == pytest.approx(r2)


def test_a_nearly_silent_band_is_judged_against_the_others():
    x, y = waking(1e-6)
    named = [{"live": each[:, :-1], "silent": each[:, -1:]} for each in x]
    assert held_out(named, y, features={"live": cal.Raw(), "silent": cal.Raw()})[1] > 0.6


def test_an_event_type_of_next_to_no_amplitude_is_not_magnified():
    rng, runs = np.random.default_rng(0), []
    for amplitude in (1e-6, 1e-6, 1e-6, 1):
        onsets = rng.permutation(200)[:80]
        types, sizes = np.repeat(["loud", "faint"], 40), np.repeat([1, amplitude], 40)
        y = 5 * np.bincount(onsets[:40], minlength=200)[:, None] + rng.standard_normal((200, 2))
        table = cal.EventTable(onsets, np.ones(80), types, sizes)
        runs.append(cal.Run(table, cal.Stream.from_array(y, 1)))
    model = cal.Encoder(cal.Events(), NOW, cleaning=AS_THEY_ARE).fit(runs[:3])
    assert model.score(runs[3]).r2.min() > 0.7


def test_boosting_guards_the_arrays_that_it_scales():
    x, y = waking(1e-6)
    fit = clone(REGRESSORS["volterra"]).fit(np.vstack(x[:4]), np.vstack(y[:4]))
    assert fit.score(x[4], y[4]) > 0.6
    x[4, 3, -1] = np.inf
    with pytest.raises(cal.InputError, match="column 7 of X holds NaN or infinity at sample 3"):
        fit.predict(x[4])


@pytest.mark.parametrize("name", ["ridge", "kernel", "nystrom"])
def test_units_change_nothing(name):
    x, y = waking(1)
    plain, mixed = (held_out(x * u, y, REGRESSORS[name])[1] for u in (1, np.logspace(-12, 6, 8)))
    assert plain > 0.6 and mixed == pytest.approx(plain, abs=1e-6)


def test_features_of_one_size_are_followed_however_far_they_go():
    x, y = waking(1)
    model, far = held_out(x, y)[0], 1000 * x[-1]
    predicted = [np.asarray(model.predict(cal.Stream.from_array(v, 1))) for v in (far, 0 * far)]
    np.testing.assert_allclose(np.subtract(*predicted), far @ model.weights().values[0], atol=1e-6)


@pytest.mark.parametrize(("off", "on"), [(0, 1), (0, 255), (1, -1)])
def test_rare_binary_features_fit_as_well_as_unscaled(off, on):
    rng = np.random.default_rng(0)
    x = rng.random((5, 120, 300)) < np.maximum(1 / np.arange(2, 302), 0.004)
    y = x @ rng.standard_normal((300, 40)) + 2 * rng.standard_normal((5, 120, 40))

    def r(values, standardize):
        runs = [run_of(*pair) for pair in zip(values, y, strict=True)]
        encoder = cal.Encoder(cal.Raw(), NOW, cleaning=AS_THEY_ARE, standardize=standardize)
        return encoder.fit(runs[:-1]).score(runs[-1]).r.mean()

    shown = np.where(x, float(on), off)
    z_scored = shown / np.maximum(shown[:-1].std(axis=(0, 1)), 1e-3)
    assert r(shown, True) > r(shown, False) - 0.01 > r(z_scored, False) + 0.02


def test_dense_features_are_divided_by_their_standard_deviations():
    rng = np.random.default_rng(0)
    draws = (rng.standard_normal, rng.standard_exponential, rng.random)
    x = np.stack([*(draw((3, 500)) for draw in draws), rng.random((3, 500)) < 0.3], axis=2)
    model = held_out(x, rng.standard_normal((3, 500, 1)))[0]
    np.testing.assert_allclose(model.solution.scales[0], x[:-1].std(axis=(0, 1)))


def test_the_largest_weight_is_not_in_a_band_without_sound():
    rng, rate, space = np.random.default_rng(0), 8000, cal.Spectrogram(12, 100, 4000)
    time, runs = np.arange(4 * rate) / rate, []
    for _ in range(3):
        knots = rng.normal(-4, 1, (2, 81))
        loudness = [np.exp(np.interp(time, np.linspace(0, 4, 81), each)) for each in knots]
        sound = sum(
            a * np.sin(2 * np.pi * f * time) for a, f in zip(loudness, (250, 600), strict=True)
        )
        sound = cal.Stream.from_array(sound * np.minimum(1, 2 - abs(time - 2)) ** 2, rate)
        heard = np.asarray(space(sound))[:, 3:4]
        response = cal.Stream.from_array(heard + rng.normal(0, 30, (400, 20)), 100)
        runs.append(cal.Run(sound, response))
    model = cal.Encoder(space, cal.Lags(0, 0.02), cleaning=AS_THEY_ARE).fit(runs)
    spread = np.asarray(space(runs[0].stimulus)).std(axis=0)
    empty = spread < 0.02 * spread.max()
    assert empty.sum() == 5
    assert not empty[np.abs(model.weights().values).max(axis=0).argmax(axis=0)].any()
