"""Data as users have them give the right result with no options."""

import itertools

import numpy as np
import pandas as pd
import pytest
import reference

import calcarine as cal
from encoding.solvers.ridge import planning

stream = cal.Stream.from_array


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("space", [cal.Raw(), cal.MotionEnergy(spatial_frequencies=[0, 2, 4])])
def test_a_clip_repeated_at_another_time_is_a_repeat(rng, space):
    clips, evoked = rng.random((4, 600, 12, 12), np.float32), rng.standard_normal((4, 40, 20))
    runs = [
        cal.Run(
            stream(np.concatenate(clips[order]), 15),
            stream(np.concatenate(evoked[order]) + rng.normal(0, 0.3, (120, 20)), 1),
        )
        for order in ([0, 1, 2], [1, 2, 3], [2, 3, 0], [3, 0, 1])
    ]
    together, apart = (
        cal.Encoder(space, cal.Lags(0, 1), repeats=how).fit(runs).cv_r2.mean()
        for how in ("together", "apart")
    )
    assert together < 0.12 and apart > 0.35


def test_images_in_a_new_order_under_lags_are_not_scored_as_new(rng):
    images, evoked = rng.standard_normal((100, 150)), rng.standard_normal((100, 5))
    orders = [rng.permutation(100) for _ in range(3)]
    runs = [cal.Run(stream(images[o], 1), stream(evoked[o], 1)) for o in orders]
    new = cal.cross_validate(cal.Encoder(cal.Raw(), cal.Lags(0, 1)), runs)
    assert new.r.mean() < 0.1 and new.n_left_out + new.n_samples == 300 and new.n_samples >= 100
    seen = cal.cross_validate(cal.Encoder(cal.Raw(), cal.Lags(0, 1), repeats="apart"), runs)
    assert seen.r.min() > 0.7


@pytest.mark.parametrize("count", [2, 8])
def test_a_handful_of_stimuli_are_conditions(rng, count):
    images, tuning = rng.random((count, 8, 8)), rng.standard_normal((count, 10))
    runs = [
        cal.Run(stream(images[o], 10), stream(tuning[o] + rng.normal(0, 0.01, (200, 10)), 10))
        for o in rng.integers(count, size=(3, 200))
    ]
    assert np.median(cal.Encoder(cal.Raw()).fit(runs[:2]).score(runs[2]).r2) > 0.99


@pytest.mark.parametrize("form", ["float", "int16", "censored"])
def test_raw_bold_in_an_array_gets_its_lags_and_loses_its_drift(rng, form):
    runs = []
    for x in rng.standard_normal((4, 200, 3)):
        y = 8 * np.roll(x, 2, axis=0) + rng.normal(0, 2, x.shape) + rng.normal(1000, 60, 3)
        y += np.outer(np.linspace(0, 1, 200), rng.normal(0, 60, 3))
        valid = np.arange(200) != (3 if form == "censored" else -1)
        y = np.where(valid[:, None], y, 0).astype("int16" if form == "int16" else float)
        runs.append(cal.Run(stream(x, 0.5), stream(y, 0.5), valid=valid))
    assert cal.Encoder(cal.Raw()).fit(runs[:3]).score(runs[3]).r.min() > 0.9


@pytest.mark.parametrize("unit", [1, 1.0, 0.37])
def test_trials_as_short_runs_keep_their_means(rng, unit):
    shown, weights = rng.standard_normal((60, 4)), np.array([2.0, -1, 0, 1])
    runs = [
        cal.Run(
            stream(x + rng.normal(0, 0.01, (10, 4)), 20),
            stream(rng.poisson(12 + x @ weights, 10) * unit, 20),
        )
        for x in shown
    ]
    found = cal.Encoder(cal.Raw()).fit(runs).weights().values.ravel()
    np.testing.assert_allclose(found / unit, weights, atol=0.5)


def test_a_baseline_that_would_absorb_the_features_is_refused(rng):
    runs = [
        cal.Run(stream(np.full(200, k), 20), stream(rng.normal(k, 1, 200), 20)) for k in range(4)
    ]
    with pytest.raises(cal.InputError, match="only between runs"):
        cal.Encoder(cal.Raw(), cleaning=cal.Cleaning(None, "run", False)).fit(runs)
    model = cal.Encoder(cal.Raw(), cal.Lags(0, 0)).fit(runs)
    np.testing.assert_allclose(model.weights().values, 1, atol=0.1)


def test_single_trial_estimates_get_no_lags(rng, tmp_path):
    import nibabel

    shown = rng.standard_normal((120, 8))
    betas = 2 * shown.T.reshape(2, 2, 2, 120)
    nibabel.save(nibabel.Nifti1Image(betas, np.eye(4)), tmp_path / "b.nii")
    with pytest.raises(cal.InputError, match="trials=True"):
        cal.read_fmri(tmp_path / "b.nii")
    run = cal.Run(stream(shown, 1), cal.read_fmri(tmp_path / "b.nii", trials=True))
    assert cal.Encoder(cal.Raw()).fit(run).cv_r2.min() > 0.99


def test_functions_that_differ_do_not_share_cached_features(rng):
    class Pick:
        def __init__(self, column):
            self.column = column

        def __call__(self, block):
            return block[:, [self.column]]

    x = rng.standard_normal((200, 2))
    run = cal.Run(stream(x, 1), stream(2 * x[:, 0], 1))
    first, second = (cal.Encoder(cal.Function(Pick(k), version=1)).fit(run) for k in (0, 1))
    assert first.cv_r2[0] > 0.99 and second.cv_r2[0] < 0.1


def test_a_tables_columns_keep_their_names(rng):
    table = pd.DataFrame({"a": rng.standard_normal(200), "b": rng.random(200) > 0.5})
    model = cal.Encoder(cal.Raw()).fit(cal.Run(stream(table, 10), stream(table["a"], 10)))
    assert model.weights().features["name"].tolist() == ["a", "b"]
    with pytest.raises(cal.InputError, match="name b against a"):
        model.predict(stream(table[["b", "a"]], 10))


def test_a_small_signal_on_a_large_offset_survives(rng):
    x = rng.standard_normal((300, 1))
    model = cal.Encoder(cal.Raw()).fit(cal.Run(stream(x + 1e8, 10), stream(x, 10)))
    np.testing.assert_allclose(model.weights().values, 1, atol=1e-3)


def test_one_huge_column_does_not_drown_a_wide_fit(rng, monkeypatch):
    monkeypatch.setattr(planning, "_DOUBLE_BELOW", 0)
    X, Y = reference.simulate(260, 300, 5, dtype=np.float32, noise=0.3)
    X[:, -1] *= 1e6
    model = cal.RidgeCV([1.0]).fit(X[:200], Y[:200])
    expected = reference.predict(X[:200], Y[:200], np.ones(5), X[200:])
    np.testing.assert_allclose(model.predict(X[200:]), expected, atol=1e-2)


def test_groups_in_any_form(rng):
    X, Y = reference.simulate(60, 3, 4)
    run = np.arange(60) // 20
    expected = cal.RidgeCV().fit(X, Y, groups=run).cv_r2_
    for groups in (run[:, None], [("day", k) for k in run], [[None, "a", "b"][k] for k in run]):
        np.testing.assert_allclose(cal.RidgeCV().fit(X, Y, groups=groups).cv_r2_, expected)


def test_settings_that_cannot_be_right_are_refused(study, as_runs):
    runs = as_runs(*study()[:2], "bold")
    with pytest.raises(cal.InputError, match="fit_intercept"):
        cal.Encoder(cal.Raw(), regressor=cal.RidgeCV(fit_intercept=False)).fit(runs)
    model = cal.Encoder(cal.Raw()).fit(runs)
    with pytest.raises(cal.InputError, match=r"every 0\.25 s"):
        model.predict(cal.Run(runs[0].stimulus, cal.resample(runs[0].response, 4)))
    with pytest.raises(cal.InputError, match="must last"):
        model.predict(runs[0].stimulus, duration=0)


def test_drift_stays_out_of_the_weights_of_a_sparse_design_in_float32(data, monkeypatch):
    folder, rate = data / "prf_szinte2024", 1 / 1.317025
    bold = np.asarray(cal.read_array(folder / "mask-v1_bold.tsv.gz", rate))[:, :50]
    bars = cal.read_array(folder / "dm_gazecenter.npz", rate)
    run, weights = cal.Run(bars, stream(bold, rate, kind="bold")), []
    for limit in (0, np.inf):
        monkeypatch.setattr(planning, "_DOUBLE_BELOW", limit)
        model = cal.Encoder(cal.Raw(), regressor=cal.RidgeCV([500.0])).fit(run)
        weights.append(np.nan_to_num(model.weights().values))
    assert np.linalg.norm(weights[0] - weights[1]) < 0.01 * np.linalg.norm(weights[1])


def test_a_voxel_outside_one_runs_mask_is_fitted_on_the_others(rng):
    def runs(missing):
        made = []
        for index, (x, y) in enumerate(zip(features, signals, strict=True)):
            y = y.copy()
            y[:, 0] = missing if index == 1 else y[:, 0]
            y[:, 1] = 0
            made.append(cal.Run(stream(x, 0.5), stream(y, 0.5, kind="bold")))
        return made

    features = rng.standard_normal((4, 120, 5))
    signals = 500 + features @ rng.standard_normal((5, 3)) + rng.standard_normal((4, 120, 3))
    zero, nan = (cal.Encoder(cal.Raw(), cal.Lags(0, 0)).fit(runs(each)) for each in (0, np.nan))
    new = stream(rng.standard_normal((20, 5)), 0.5)
    np.testing.assert_allclose(np.asarray(zero.predict(new)), np.asarray(nan.predict(new)))
    assert zero.unfitted == {1: "constant"}
    np.testing.assert_allclose(
        zero.score(runs(0), allow_fitted=True).r, nan.score(runs(np.nan), allow_fitted=True).r
    )


def test_event_types_that_differ_in_letter_case_must_be_meant():
    table = cal.EventTable([0, 1, 2, 3], type=["face", "Face", "a", "A"])
    with pytest.raises(cal.InputError, match="'Face' and 'face' differ only in letter case"):
        cal.Events().learn([table])
    assert cal.Events(["face", "Face"]).learn([table]).types == ("face", "Face")


@pytest.mark.parametrize(
    ("regressor", "lags", "message"),
    [
        (cal.BoostedVolterra(order=99), None, "order must be"),
        (cal.KernelRidgeCV(kernel="rfb"), None, "kernel must be"),
        (None, cal.Lags(0, 500), "lags are in seconds"),
    ],
)
def test_settings_are_refused_before_any_feature_is_computed(rng, regressor, lags, message):
    run = cal.Run(*(stream(rng.standard_normal((50, 2)), 1) for _ in range(2)))
    with pytest.raises(cal.InputError, match=message):
        cal.Encoder(lambda block: pytest.fail("a feature was computed"), lags, regressor).fit(run)


def test_endless_folds_are_refused(rng):
    endless = type("Endless", (), {"split": lambda *_: itertools.repeat(([0], [1]))})()
    with pytest.raises(cal.InputError, match="more folds than the limit"):
        cal.RidgeCV(cv=endless).fit(np.eye(5), np.ones(5))


def test_weights_are_served_by_name(rng):
    response = stream(rng.standard_normal((50, 3)), 1, channels=["2", "u", "0"])
    model = cal.Encoder(cal.Raw()).fit(cal.Run(stream(rng.standard_normal((50, 2)), 1), response))
    np.testing.assert_array_equal(
        model.weights(channels=["0", "u"]), model.weights(channels=[2, 1])
    )
    for wrong in ("v", 3):
        with pytest.raises(cal.InputError, match="the model has"):
            model.weights(channels=wrong)


def test_a_run_is_not_added_twice(rng, tmp_path):
    x, y = rng.standard_normal((2, 200, 3))
    early, late = (
        cal.Run(stream(x, 1)[at], stream(y, 1)[at]) for at in (slice(90), slice(90, 200))
    )
    cal.Encoder(cal.Raw()).fit(early).update(late).save(tmp_path / "model")
    for at in (slice(90), slice(90, 200), slice(200)):
        again = cal.Run(stream(x[at].copy(), 1), stream(y[at].copy(), 1))
        with pytest.raises(cal.InputError, match="would count twice"):
            cal.load(tmp_path / "model").update(again)


def test_spike_counts_are_fitted_at_a_neurons_latency(rng):
    def run():
        frames = rng.standard_normal((2000, 4))
        counts = rng.poisson(np.exp(np.roll(frames[:, :1], 4, axis=0)))
        return cal.Run(stream(frames, 60), stream(counts, 60))

    model = cal.Encoder(cal.Raw()).fit([run(), run()])
    weights = model.weights()
    assert weights.lags[weights.values[:, 0, 0].argmax()] == pytest.approx(4 / 60)
    assert model.score(run()).r[0] > 0.5


def test_the_default_regressor_is_the_one_that_its_attribute_shows(rng):
    runs = [
        cal.Run(stream(rng.standard_normal((60, 5)), 1), stream(rng.standard_normal((60, 3)), 1))
        for _ in range(3)
    ]
    for features in (cal.Raw(), {"raw": cal.Raw(), "squares": np.square}):
        encoder = cal.Encoder(features)
        unasked = encoder.fit(runs)
        assert isinstance(encoder.regressor, cal.RidgeCV)
        assert vars(encoder.fit(runs).solution.penalties) == vars(unasked.solution.penalties)
