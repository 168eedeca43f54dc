import dask.array as da
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import block_diag

import calcarine as cal
from encoding.holdout.exact import first_of
from encoding.holdout.folds import by_run
from streams.cleaning import nuisance_of

ALPHAS = np.logspace(-1, 4, 6)
LAGS = cal.Lags(0, 2)


def encoder(lags=LAGS, alphas=ALPHAS, **options):
    return cal.Encoder(cal.Raw(), lags, cal.RidgeCV(alphas), **options)


def stream(values, rate=1, **options):
    return cal.Stream.from_array(np.asarray(values), rate=rate, **options)


def predictions(model, run):
    return np.asarray(model.predict(run.stimulus))


@pytest.mark.parametrize("baseline", ["run", "day", "shared"])
@pytest.mark.parametrize("lags", [cal.Lags(-1, 1), cal.Lags(1, 3, smoothness=1.0)])
def test_matches_a_plain_reference(study, as_runs, shape, baseline, lags):
    stimuli, responses, _ = study(**shape[0])
    count, length = stimuli.shape[:2]
    stimuli = stimuli * np.arange(1, stimuli.shape[2] + 1) + np.arange(count)[:, None, None] / 3
    valid = np.random.default_rng(1).random((count, length)) > 0.1
    days = np.arange(count) // 2
    runs = as_runs(stimuli, np.where(valid[..., None], responses, np.nan), days=days, valid=valid)
    model = encoder(lags, cleaning=cal.Cleaning(None, baseline, False)).fit(runs)
    assert model.solution.solver == shape[1]

    mean, scale = stimuli.mean(axis=(0, 1)), stimuli.std(axis=(0, 1))
    basis = lags.basis(1) if lags.smoothness else np.eye(3)
    basis = np.kron(basis, np.eye(len(mean)))

    def design(x, rest):
        return reference.lagged((x - mean) / scale, lags.samples(1), (rest - mean) / scale) @ basis

    X = np.concatenate([design(x, x.mean(axis=0)) for x in stimuli])[valid.ravel()]
    Y, run = responses[valid], np.nonzero(valid)[0]
    group = {"run": run, "day": days[run], "shared": 0 * run}[baseline]
    B = np.eye(group.max() + 1)[group]
    losses = np.zeros((len(ALPHAS), Y.shape[1]))
    for index, alpha in enumerate(ALPHAS):
        for train, test in reference.group_splits(run):
            W, b = reference.ridge(X[train], Y[train], alpha, B[train])
            error = Y[test] - X[test] @ W - B[test] @ b
            losses[index] += ((error - (baseline == "run") * error.mean(axis=0)) ** 2).sum(axis=0)
    np.testing.assert_array_equal(model.alpha, ALPHAS[losses.argmin(axis=0)])
    W = np.column_stack([reference.ridge(X, Y, a, B)[0][:, i] for i, a in enumerate(model.alpha)])
    expected = (design(stimuli[0], mean) - X.mean(axis=0)) @ W + Y.mean(axis=0)
    np.testing.assert_allclose(predictions(model, runs[0]), expected, atol=1e-8)
    by_lag = (basis @ W).reshape(3, len(mean), -1) / scale[:, None]
    np.testing.assert_allclose(model.weights().values, by_lag, atol=1e-9)


def test_drift_and_confounds_leave_the_features_as_they_leave_the_responses(study, as_runs, shape):
    stimuli, responses, _ = study(**shape[0])
    rng = np.random.default_rng(2)
    confounds = stimuli[..., :2] + rng.standard_normal(stimuli[..., :2].shape)
    valid = rng.random(stimuli.shape[:2]) > 0.05
    runs = as_runs(stimuli, responses, "bold", confounds=confounds, valid=valid)
    cleaning = cal.Cleaning(drift=60)
    model = encoder(alphas=[3.0], cleaning=cleaning, standardize=False).fit(runs)
    nuisance = [nuisance_of(cleaning, run)[flags] for run, flags in zip(runs, valid, strict=True)]
    cleaned = [y[f] - N @ (N.T @ y[f]) for y, f, N in zip(responses, valid, nuisance, strict=True)]
    X = np.concatenate([reference.lagged(x, range(3), x.mean(axis=0)) for x in stimuli])
    Y = np.concatenate([y / y.std(axis=0) for y in cleaned])
    W = reference.ridge(X[valid.ravel()], Y, 3.0, block_diag(*nuisance))[0]
    np.testing.assert_allclose(model.weights().values.reshape(W.shape), W, atol=1e-8)


def test_recovers_planted_weights_and_nothing_from_shuffled_runs(study, as_runs):
    stimuli, responses, weights = study(runs=6, length=400, noise=0.1)
    runs = as_runs(stimuli, responses)
    model = cal.Encoder({"x": cal.Raw()}, LAGS).fit(runs[:5])
    found = model.weights("x")
    np.testing.assert_allclose(found.values, weights, atol=0.02)
    np.testing.assert_array_equal(found.lags, [0, 1, 2])
    assert len(found.features) == 6 and model.score(runs[5]).r.min() > 0.99
    shuffled = as_runs(stimuli, np.roll(responses, 1, axis=0))
    assert np.abs(cal.Encoder(cal.Raw(), LAGS).fit(shuffled[:5]).score(shuffled[5]).r).max() < 0.2


def test_scores_are_pearson_and_r_squared(study, as_runs):
    stimuli, responses, _ = study()
    runs = as_runs(stimuli, np.round(3 * responses + 20).astype(np.int16), "counts")
    model = encoder().fit(runs[:2])
    measured = np.concatenate([np.asarray(run.response) for run in runs[2:]])
    predicted = np.concatenate([predictions(model, run) for run in runs[2:]])
    scores = model.score(runs[2:])
    np.testing.assert_allclose(scores.r, reference.correlation(measured, predicted))
    error = ((measured - predicted) ** 2).mean(axis=0)
    np.testing.assert_allclose(scores.r2, 1 - error / measured.var(axis=0))
    assert abs(predicted.mean() - 20) < 1, "counts keep their units"


@pytest.mark.parametrize("kind", ["bold", None])
def test_raw_bold_gives_the_cleaned_result(study, as_runs, kind):
    stimuli, responses, _ = study(runs=6, length=200)
    rng = np.random.default_rng(3)
    time = np.linspace(0, 1, 200)[:, None]
    slow = rng.normal(0, 30, (6, 1, 8)) * time + rng.normal(0, 20, (6, 1, 8)) * np.cos(np.pi * time)
    raw = (responses + 1000 + rng.normal(0, 50, (6, 1, 8)) + slow).astype(np.float32)
    clean, dirty = as_runs(stimuli, responses, "bold"), as_runs(stimuli, raw, kind)
    expected = encoder().fit(clean[:4]).score(clean[4:]).r
    np.testing.assert_allclose(encoder().fit(dirty[:4]).score(dirty[4:]).r, expected, atol=0.01)
    assert expected.min() > 0.7


def test_days_may_differ_in_baseline_and_gain(study, as_runs):
    stimuli, responses, _ = study(runs=8, length=300)
    days = np.arange(8) // 2
    gain, level = np.array([[1, 2, 0.7, 3], [60, 100, 40, 200]])[:, days, None, None]
    steady = as_runs(stimuli, np.round(4 * responses + 60).astype(int), days=days)
    drifting = as_runs(stimuli, np.round(4 * gain * responses + level).astype(int), days=days)
    expected = encoder().fit(steady[:4]).score(steady[4:]).r
    np.testing.assert_allclose(
        encoder().fit(drifting[:4]).score(drifting[4:]).r, expected, atol=0.01
    )


def test_lags_stop_at_the_border_of_a_run(as_runs):
    stimuli = np.array([[1.0, 2, 3], [101, 102, 103]])[..., None]
    responses = np.array([[2.0, 1, 2], [102, 101, 102]])[..., None]  # a run rests at its mean
    model = encoder(cal.Lags(1, 1), [1e-9], cleaning=cal.Cleaning(None, "shared", False))
    np.testing.assert_allclose(model.fit(as_runs(stimuli, responses)).weights().values, 1, 1e-8)


def test_chunks_storage_and_memory_change_nothing(study, as_runs, shape, tmp_path):
    stimuli, responses, _ = study(**shape[0], targets=600)
    runs = as_runs(stimuli, responses, "bold")
    whole = encoder(alphas=None).fit(runs)
    np.save(tmp_path / "y.npy", responses)
    lazy = as_runs(da.from_array(stimuli, (1, 7, 4)), np.load(tmp_path / "y.npy", "r"), "bold", 11)
    tight = encoder(alphas=None).fit(lazy, memory="4MB")
    assert len(tight.solution.blocks) > 1
    np.testing.assert_allclose(predictions(tight, lazy[0]), predictions(whole, runs[0]), atol=1e-8)
    np.testing.assert_allclose(
        tight.score(lazy, memory="1MB", allow_fitted=True).r2,
        whole.score(runs, allow_fitted=True).r2,
        atol=1e-8,
    )


def test_a_channel_may_be_missing_on_some_days(study, as_runs, shape):
    stimuli, responses, _ = study(**shape[0])
    gappy = responses.copy()
    gappy[0, :, 1] = gappy[1:, :, 2] = gappy[:, :, 3] = gappy[2, 5, 4] = np.nan
    gappy[:, :, 5] = 7
    runs, recipe = as_runs(stimuli, gappy), encoder(standardize=False)
    model = recipe.fit(runs)
    assert model.unfitted == {3: "absent from every run", 4: "not finite", 5: "constant"}
    complete = as_runs(stimuli, responses)
    for channel, used in ((0, complete), (1, complete[1:])):
        expected = recipe.fit(used).weights(channels=channel).values
        np.testing.assert_allclose(model.weights(channels=channel).values, expected, atol=1e-8)
    scores = model.score(runs, allow_fitted=True)
    assert np.isnan(scores.r[3:6]).all() and scores.r[:3].min() > 0.5
    assert scores.r[1] == pytest.approx(model.score(runs[1:], allow_fitted=True).r[1])


def test_a_repeated_clip_stays_on_one_side_of_every_fold(as_runs):
    rng = np.random.default_rng(0)
    clips, evoked = rng.standard_normal((3, 40, 60)), rng.standard_normal((3, 40, 30))
    for order in ([0, 1, 2, 0, 1, 2], [0, 0, 0, 0]):
        responses = evoked[order] + 0.1 * rng.standard_normal(evoked[order].shape)
        assert encoder().fit(as_runs(clips[order], responses)).cv_r2.mean() < 0.1


def test_repeated_figures_in_real_fmri_do_not_inflate_accuracy(data):
    from scipy.io import loadmat

    stored = loadmat(data / "miyawaki2008" / "V1_mean_figure.mat")
    figures, voxels = stored["I2"].T.astype(float), stored["R2"].T
    model = cal.Encoder(cal.Raw()).fit(cal.Run(stream(figures), stream(voxels)))
    identity = np.unique(figures, axis=0, return_inverse=True)[1]
    honest = cal.RidgeCV().fit(figures, voxels, groups=identity).cv_r2_.mean()
    leaky = cal.RidgeCV().fit(figures, voxels, groups=np.random.default_rng(0).permutation(80) % 5)
    assert abs(model.cv_r2.mean() - honest) < (leaky.cv_r2_.mean() - honest) / 3


@given(st.lists(st.lists(st.integers(0, 60), min_size=1, max_size=40), min_size=1, max_size=25))
def test_no_fold_trains_on_a_stimulus_that_it_tests(shown):
    identity = np.concatenate(shown)
    labels, folds = by_run([len(run) for run in shown], first_of(identity), span=1)
    cell = np.concatenate(labels)
    for train, test in zip(folds.train[:, cell], folds.test[:, cell], strict=True):
        assert not set(identity[train]) & set(identity[test])


@given(st.integers(-5, 5), st.integers(0, 4), st.integers(0, 99))
def test_any_lags_and_censoring_match_the_explicit_design(first, span, seed):
    rng = np.random.default_rng(seed)
    x, y, valid = rng.standard_normal((90, 2)), rng.standard_normal((90, 1)), rng.random(90) > 0.2
    recipe = encoder(cal.Lags(first, first + span), [2.0], standardize=False)
    model = recipe.fit(cal.Run(stream(x), stream(y), valid=valid))
    X = reference.lagged(x, range(first, first + span + 1), x.mean(axis=0))
    expected = reference.predict(X[valid], y[valid], np.array([2.0]), X)
    np.testing.assert_allclose(np.asarray(model.predict(stream(x))), expected, atol=1e-9)


def test_features_are_brought_to_the_responses_clock():
    rng = np.random.default_rng(0)
    movies = [stream(rng.standard_normal((6000, 3)), "30000/1001") for _ in range(3)]
    slow = [np.asarray(cal.resample(movie, 0.5)) for movie in movies]
    runs = [
        cal.Run(m, stream(np.roll(s, 2, axis=0), 0.5)) for m, s in zip(movies, slow, strict=True)
    ]
    model = cal.Encoder(cal.Raw(), cal.Lags(3, 5)).fit(runs[:2])
    predicted = model.predict(movies[2])
    assert (predicted.rate, predicted.shape) == (0.5, (100, 3))
    assert model.score(runs[2]).r.min() > 0.95


def test_events_with_a_haemodynamic_basis_or_prior():
    rng = np.random.default_rng(0)
    shape = cal.HRF().basis(1)[:, 0]
    runs = []
    for _ in range(5):
        onsets = rng.choice(280, 30, replace=False)
        bold = np.convolve(np.bincount(onsets, minlength=300), shape)[:300, None]
        noisy = 500 + bold + rng.normal(0, 1, (300, 40))
        runs.append(cal.Run(cal.EventTable(onsets), stream(noisy, kind="bold")))
    options = [
        cal.HRF(),
        cal.Lags(0, 30, haemodynamic=True),
        cal.Lags(0, 30, smoothness=2),
        cal.Lags(0, 30),
    ]
    models = [cal.Encoder(cal.Events(), lags).fit(runs[:3]) for lags in options]
    *informed, plain = [model.score(runs[3:]).r2.mean() for model in models]
    assert min(informed) > plain + 0.005
    weights = models[0].weights()
    assert weights.lags[weights.values.mean(axis=(1, 2)).argmax()] == 5
    assert len(models[0].predict(runs[0].stimulus, duration=300)) == 300


def test_other_regressors(study, as_runs):
    from sklearn.linear_model import Ridge

    runs = as_runs(*study()[:2], "bold")
    theirs = cal.Encoder(cal.Raw(), LAGS, Ridge(10.0)).fit(runs[:3])
    ours = encoder(alphas=[10.0]).fit(runs[:3])
    np.testing.assert_allclose(theirs.score(runs[3]).r, ours.score(runs[3]).r, atol=1e-4)
    np.testing.assert_allclose(theirs.weights().values, ours.weights().values, atol=1e-4)


def test_on_another_device(study, as_runs, shape, other_device):
    stimuli, responses, _ = study(**shape[0])
    for kind, lags in (("bold", cal.Lags(0, 2, smoothness=1)), (None, LAGS)):
        runs = as_runs(stimuli, responses, kind, valid=responses[..., 0] < 2)
        here, there = (encoder(lags).fit(runs, device=d) for d in ("cpu", other_device))
        np.testing.assert_allclose(
            there.score(runs, device=other_device, allow_fitted=True).r,
            here.score(runs, allow_fitted=True).r,
        )
        found = there.weights(device=other_device).values
        np.testing.assert_allclose(found, here.weights().values, atol=1e-8)


def test_receptive_fields_are_found():
    rng = np.random.default_rng(0)
    y, x = np.mgrid[:16, :20]
    planted = np.array([[4, 5, 1.2, 1], [14, 10, 2.0, 1], [9, 3, 1.5, -1]])
    fields = np.array(
        [a * np.exp(-((x - cx) ** 2 + (y - cy) ** 2) / (2 * s**2)) for cx, cy, s, a in planted]
    )
    frames = rng.standard_normal((3000, 16, 20))
    drive = np.roll(np.einsum("tij,cij->tc", frames, fields), 1, axis=0)
    model = cal.Encoder(cal.Raw(), LAGS).fit(
        cal.Run(stream(frames), stream(drive + rng.normal(size=(3000, 3))))
    )
    found = cal.receptive_fields(model, x=x, y=y)
    np.testing.assert_allclose(
        np.column_stack([found.x, found.y, found.size]), planted[:, :3], atol=0.3
    )
    np.testing.assert_array_equal(found.lag, 1)


def test_mistakes_are_named(study, as_runs):
    stimuli, responses, _ = study()
    runs = as_runs(stimuli, responses)
    model = encoder().fit(runs)
    with pytest.raises(cal.InputError, match=r"run 1 .* other channels .*7 channels against 8"):
        encoder().fit([runs[0], *as_runs(stimuli[:1], responses[:1, :, :7])])
    with pytest.raises(cal.InputError, match="5 channels against 6"):
        model.predict(stream(stimuli[0, :, :5]))
    with pytest.raises(cal.InputError, match=r"sampled every 0\.5 s"):
        model.score(cal.Run(stream(stimuli[0], 2), stream(responses[0], 2)))
    with pytest.raises(cal.InputError, match="hold 0 samples"):
        encoder(cal.Lags(0.2, 0.8)).fit(runs)
    with pytest.raises(cal.InputError, match="lags are in seconds"):
        encoder(cal.Lags(0, 300)).fit(runs)
    with pytest.raises(cal.InputError, match=r"NaN or infinity at sample 0"):
        np.asarray(model.predict(stream(np.full((9, 6), np.nan))))
    with pytest.raises(cal.InputError, match="no runs"):
        encoder().fit([])


def test_a_tiny_second_run_does_not_set_the_penalty(study, as_runs):
    stimuli, responses, _ = study(runs=2, length=600)
    runs = as_runs([stimuli[0], stimuli[1, :5]], [responses[0], responses[1, :5]])
    assert encoder().fit(runs).cv_r2.min() > 0.5


def test_a_run_that_repeats_leave_partly_in_training_keeps_its_own_baseline(study, as_runs, shape):
    stimuli, responses, _ = study(**shape[0])
    count, length = stimuli.shape[:2]
    shared = length // 5
    stimuli[1, :shared] = stimuli[0, :shared]
    cleaning = cal.Cleaning(None, "run", False)
    model = encoder(cal.Lags(0, 0), [3.0], cleaning=cleaning, standardize=False).fit(
        as_runs(stimuli, responses)
    )
    X, Y, run = np.concatenate(stimuli), np.concatenate(responses), np.arange(count).repeat(length)
    fold, members = run.copy(), np.eye(count)[run]
    fold[length : length + shared] = 0
    loss = 0
    for each, (train, test) in enumerate(reference.group_splits(fold)):
        weights, baselines = reference.ridge(X[train], Y[train], 3.0, members[train])
        errors, own = (Y - X @ weights - members @ baselines)[test], run[test] == each
        errors[own] -= errors[own].mean(axis=0)
        loss += (errors**2).sum(axis=0)
    squares = length * responses.var(axis=1).sum(axis=0)
    np.testing.assert_allclose(model.cv_r2, 1 - loss / squares, atol=1e-6)
