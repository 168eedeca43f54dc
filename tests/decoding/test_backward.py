"""Backward models and the live decoder, on simulated responses."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge

import calcarine as cal
from encoding.solvers import driver

SHARED = cal.Cleaning(None, "shared", False)
TUNING = np.random.default_rng(0).standard_normal((2, 10))


def simulate(count=4, length=200, kind="signal", seed=1):
    """Ten channels follow two features two samples later. Raw BOLD also drifts."""
    rng, runs = np.random.default_rng(seed), []
    for x in rng.standard_normal((count, length, 2)):
        y = 3 + 0.5 * rng.standard_normal((length, 10))
        y[2:] += x[:-2] @ TUNING
        if kind == "bold":
            y += 1000 + 50 * rng.random(10) + np.outer(np.arange(length), rng.normal(0, 0.02, 10))
        response = cal.Stream.from_array(y, 1, kind=kind, channels=list("abcdefghij"))
        runs.append(cal.Run(cal.Stream.from_array(x + 7, 1), response))
    return runs


def test_a_backward_model_is_ridge_on_later_responses_of_the_same_run():
    runs = simulate()
    model = cal.BackwardModel(lags=cal.Lags(1, 3), cleaning=SHARED).fit(runs[:3])
    level = np.mean([run.response for run in runs[:3]], axis=(0, 1))

    def design(run):
        y = np.pad(np.asarray(run.response) - level, ((0, 3), (0, 0)))
        return np.hstack([y[lag : lag + 200] for lag in (1, 2, 3)])

    X = np.vstack([design(run)[:-1] for run in runs[:3]])
    x = np.concatenate([np.asarray(run.stimulus)[:-1] for run in runs[:3]])
    scale = np.tile(model.state.solution.scales[0], 3)
    plain = Ridge(model.state.solution.alpha).fit(X / scale, x)
    expected = plain.predict(design(runs[3]) / scale)
    np.testing.assert_allclose(model.predict(runs[3].response), expected, atol=1e-3)
    weights = (plain.coef_ / scale).reshape(2, 3, 10).transpose(1, 0, 2)
    np.testing.assert_allclose(model.weights(), weights, atol=1e-3)
    np.testing.assert_allclose(model.patterns(runs[:3])[1], TUNING, atol=0.15)


def test_pixels_share_a_penalty_that_one_fit_finds(monkeypatch):
    fits, fit_task = [], driver.fit_task
    monkeypatch.setattr(driver, "fit_task", lambda *given: fits.append(1) or fit_task(*given))
    rng, runs = np.random.default_rng(0), []
    for frames in rng.random((4, 200, 3, 3)):
        y = frames[:, 0] + 0.2 * rng.standard_normal((200, 3))  # only the top row is seen
        runs.append(cal.Run(*(cal.Stream.from_array(each, 1) for each in (frames, y))))
    model = cal.BackwardModel(lags=cal.Lags(0, 0), cleaning=SHARED).fit(runs[:3])
    assert len(fits) == len(set(model.state.solution.alpha)) == 1
    assert model.score(runs[3:]).r[:3].min() > 0.7


def test_drifting_responses_are_decoded_and_shuffled_ones_are_not():
    runs = simulate(kind="bold")
    assert cal.BackwardModel().cross_validate(runs).r.min() > 0.9
    unnamed = [
        cal.Run(*(cal.Stream.from_array(np.asarray(s), 0.5) for s in (run.stimulus, run.response)))
        for run in runs
    ]  # known for fMRI by their look, as an Encoder knows them, and so read 2 to 8 s later
    assert cal.BackwardModel().fit(unnamed[:3]).score(unnamed[3]).r.min() > 0.9
    mixed = [cal.Run(runs[i - 1].stimulus, runs[i].response) for i in range(4)]
    assert np.abs(cal.BackwardModel().cross_validate(mixed).r).max() < 0.12


@pytest.mark.parametrize("lags", [(0, 0), (-1, 2)])
def test_repeats_stay_in_one_fold(lags):
    """Each image has a response of its own, which says nothing of any other image."""
    rng = np.random.default_rng(0)
    images, codes = rng.standard_normal((20, 5, 5)), rng.standard_normal((20, 60))
    order = rng.permutation(np.arange(120) % 20)
    y = codes[order] + 0.1 * rng.standard_normal((120, 60))
    run = cal.Run(cal.Stream.from_array(images[order], 1), cal.Stream.from_array(y, 1))
    model = cal.BackwardModel(lags=cal.Lags(*lags))
    held = model.cross_validate(run)
    assert held.r2.mean() < 0
    assert held.decoded[0].shape == (120, 5, 5)
    assert model.fit(run).state.solution.cv_r2.mean() < 0.2


@pytest.mark.parametrize("kind", [cal.BackwardModel, cal.LiveDecoder])
def test_each_fold_learns_its_words_and_its_baseline_from_its_training_runs(kind):
    rng, runs = np.random.default_rng(0), []
    for index in range(3):
        said = rng.integers(6, size=240)
        words = np.array([*"abcde", f"only{index}"])[said]
        y = np.eye(6)[said].reshape(-1, 3, 6).sum(axis=1) + index + rng.normal(size=(80, 6))
        table = cal.EventTable(np.arange(240) / 3, 0.2, words)
        runs.append(cal.Run(table, cal.Stream.from_array(y, 1)))
    model = kind(cal.Cooccurrence(window=2), cal.Lags(0, 1), cleaning=SHARED)
    held, by_hand = model.cross_validate(runs), model.fit(runs[:2]).predict(runs[2])
    names, known = held.channels.table.name.tolist(), by_hand.channels.table.name.tolist()
    decoded = np.asarray(held.decoded[2])
    np.testing.assert_allclose(decoded[:, [names.index(n) for n in known]], by_hand, atol=1e-4)
    assert np.isnan(decoded[:, names.index("only2")]).all() and np.isfinite(held.r).all()


def test_broken_channels_and_constant_features_do_no_harm():
    runs = []
    for run in simulate():
        y, x = np.asarray(run.response), np.asarray(run.stimulus)
        y[:, 0], y[5, 1], y[9], x[:, 1] = 1, np.nan, np.nan, 4
        streams = (cal.Stream.from_array(each, 1) for each in (x, y))
        runs.append(cal.Run(*streams, valid=np.arange(200) != 9))
    model = cal.BackwardModel(lags=cal.Lags(2, 2)).fit(runs[:3])
    assert model.score(runs[3]).r[0] > 0.9
    with pytest.raises(cal.InputError, match="decoder was fitted on samples"):
        model.score(runs[2:])
    assert model.score(runs[2], allow_fitted=True).r[0] > 0.9
    assert np.all(np.asarray(model.predict(runs[3]))[:, 1] == 4)
    assert np.isnan(model.weights()).all(axis=(0, 1)).tolist() == [True] * 2 + [False] * 8


@pytest.mark.parametrize(
    ("kind", "lags", "delay"),
    [("bold", (1, 3), 3), ("signal", (-1, 2), 2), ("counts", (2, 2), 2), ("counts", (-2, -1), 0)],
)
def test_live_equals_offline_and_never_looks_ahead(kind, lags, delay, tmp_path):
    runs = simulate(kind=kind)
    cal.LiveDecoder(lags=cal.Lags(*lags)).fit(runs[:3]).save(tmp_path / "live")
    decoder = cal.load_decoder(tmp_path / "live")
    y = np.asarray(runs[3].response)
    y[20], y[30, 4] = np.nan, np.nan
    live = decoder.start()
    answers = [live.push(None if t == 20 else sample) for t, sample in enumerate(y)]
    assert (decoder.delay, live.time) == (delay, 199 - delay)
    assert all(each is None for each in answers[:delay])
    offline = np.asarray(decoder.predict(cal.Stream.from_array(y, 1)))
    np.testing.assert_allclose(answers[delay:], offline[: 200 - delay], atol=1e-4)
    assert (decoder.score(runs[3]).r.min() > 0.9) == bool(delay)


def test_a_live_run_refuses_other_channels_and_carries_on():
    runs = simulate()
    decoder = cal.LiveDecoder(lags=cal.Lags(0, 2)).fit(runs)
    live, y = decoder.start(), np.asarray(runs[0].response)
    live.push(y[0]), live.push(runs[0].response[1:2])
    with pytest.raises(cal.InputError, match=r"sample 2 .* each of its 10 channels"):
        live.push(y[2, :9])
    with pytest.raises(cal.InputError, match="channel 0 has name j against a"):
        live.push(cal.Stream.from_array(y[2:3], 1, channels=list("jihgfedcba")))
    np.testing.assert_allclose(live.push(y[2]), np.asarray(decoder.predict(runs[0]))[0], atol=1e-4)
    with pytest.raises(cal.InputError, match="confounds"):
        decoder.fit(cal.Run(runs[0].stimulus, runs[0].response, confounds=y[:, 0]))


def test_another_device_decodes_the_same(other_device):
    runs = simulate()
    decoded = [
        cal.BackwardModel(lags=cal.Lags(1, 3), device=device).fit(runs[:3]).predict(runs[3])
        for device in ("cpu", other_device)
    ]
    np.testing.assert_allclose(*decoded, atol=1e-3)


def test_a_saved_backward_model_gets_its_function_back(tmp_path):
    runs = simulate()
    model = cal.BackwardModel(np.negative, cal.Lags(2, 2)).fit(runs[:3])
    model.save(tmp_path / "backward")
    again = cal.load_decoder(tmp_path / "backward", features={"features": np.negative})
    np.testing.assert_allclose(again.score(runs[3]).r, model.score(runs[3]).r, atol=1e-6)
