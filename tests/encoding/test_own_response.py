"""A response that is given as a feature is seen only from its past."""

import numpy as np
import pytest

import calcarine as cal

stream = cal.Stream.from_array
BOTH = {"stimulus": cal.Raw(), "spikes": cal.Raw()}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def noise_with(rng, given):
    """A run of noise, with what `given` makes of its response and of finer counts beside it."""
    fine = rng.poisson(0.15, (4000, 4))
    y = stream(fine.reshape(2000, 2, 4).sum(axis=1), 100)
    shown = {"stimulus": stream(rng.standard_normal((2000, 2)), 100), "spikes": given(y, fine)}
    return cal.Run(shown, y, trim=True)


FORMS = {
    "itself": lambda y, _: y,
    "a copy": lambda y, _: stream(np.asarray(y, np.float32), 100),
    "one unit": lambda y, _: stream(np.asarray(y)[:, 2], 100),
    "z-scored": lambda y, _: stream((np.asarray(y) - 0.3) / 0.55, 100),
    "square root": lambda y, _: stream(np.sqrt(np.asarray(y)), 100),
    "negated": lambda y, _: stream(-np.asarray(y), 100),
    "any spike": lambda y, _: stream(np.asarray(y) > 0, 100),
    "population mean": lambda y, _: stream(np.asarray(y).mean(axis=1), 100),
    "off the grid": lambda y, _: stream(np.array(y), 100, start=0.004),
    "a copy from the future": lambda y, _: stream(np.array(y), 100, start=-0.024),
    "finer bins off the grid": lambda _, fine: stream(fine, 200, start=-0.002),
    "finer bins": lambda _, fine: stream(fine, 200),
    "resampled": lambda y, _: cal.resample(y, 30),
    "from the future": lambda y, _: y.starting_at(-0.02),
    "smoothed": lambda y, _: y.map_blocks(
        lambda block: block + np.roll(block, -2, axis=0), sample_shape=(4,), margin=(0, 2)
    ),
}


@pytest.mark.parametrize("lags", [None, cal.Lags(0, 0), cal.Lags(-0.02, 0.05)], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_noise_is_not_predicted_from_itself(rng, form, lags):
    training, test = (noise_with(rng, FORMS[form]) for _ in range(2))
    model = cal.Encoder(BOTH, lags, cal.RidgeCV()).fit(training)
    assert abs(model.score(test).r.mean()) < 0.04
    assert model.weights("spikes").lags[0] >= 0.01 and model.weights("stimulus").lags[0] <= 0
    assert "only from its past" in model.info()["lags of spikes"]


def first_lag_of(shown, y):
    run = cal.Run(shown, stream(y, 100))
    return cal.Encoder(cal.Raw(), cal.Lags(0, 0.03)).fit(run).weights().lags[0]


@pytest.mark.parametrize(
    "change",
    [
        lambda both: (both - both.mean(axis=0)) / both.std(axis=0),
        lambda both: both.astype(np.float16),
        lambda both: (1000 - 3 * both).astype(np.float16),
        lambda both: both.round(1),
        lambda both: 5 * both[:, [0, 4]],
    ],
    ids=["z-scored", "float16", "rescaled float16", "rounded", "one channel"],
)
def test_it_is_found_in_one_array_with_a_stimulus_that_drives_it(rng, change):
    x = rng.standard_normal((1000, 3))
    y = x[:, :1] + rng.standard_normal((1000, 4))
    assert first_lag_of(stream(change(np.c_[x, y]), 100), y) == 0.01


def test_a_copy_off_the_grid_keeps_its_last_sample(rng):
    y = rng.poisson(0.3, (1000, 4))
    assert first_lag_of(stream(y.copy(), 100, start=0.004), y) == 0.01
    assert first_lag_of(stream(y > 0, 100), y) == 0.01


def test_stimuli_that_drive_it_very_well_are_no_copies(rng):
    x, noise = rng.standard_normal((2, 1000, 3))
    on, levels = 1.0 * (x > 0.5), rng.integers(12, size=x.shape)
    rare, spikes = rng.random((2, 1000, 600)) < 0.03
    for shown, y in [
        (x, 2 * x),
        (x[:, :1], x[:, :1] * [1, 2, -3] + 1),
        (x, -np.exp(x)),
        (x, x[:, :2] + 0.01 * noise[:, :2]),
        (x, np.maximum(x[:, :1], 0)),
        (on, 10 * on + noise),
        (on, rng.poisson(8 * on)),
        (levels, levels + 0.01 * noise),
        (rare, 1.0 * spikes),
    ]:
        assert first_lag_of(stream(shown, 100), y) == 0


def test_a_few_trials_do_not_agree_by_chance(rng):
    for _ in range(10):
        shown = np.eye(4)[rng.integers(4, size=24)]
        tuned = rng.poisson(shown @ (rng.gamma(1, 6, (4, 30)) * (rng.random((4, 30)) < 0.3)))
        assert first_lag_of(stream(shown, 100), tuned) == 0
        rare = rng.random((24, 100)) < 0.1
        assert first_lag_of(stream(rare, 100), rng.poisson(0.1, (24, 100))) == 0


def test_it_is_found_behind_a_silence_and_in_every_fold(rng):
    y = rng.poisson(0.3, (4000, 100))
    y[:1000] = 0
    run = cal.Run(stream(y.copy(), 100), stream(y, 100))
    held = cal.cross_validate(cal.Encoder(cal.Raw(), cal.Lags(0, 0)), run)
    assert held.r.mean() < 0.27  # what knowing when the silence ends is worth


def test_its_past_is_used(rng):
    y = np.cumsum(rng.standard_normal((2, 1000, 2)), axis=1)
    runs = [cal.Run(stream(np.c_[rng.random(1000), each], 50), stream(each, 50)) for each in y]
    model = cal.Encoder(cal.Raw(), cal.Lags(0, 0.04)).fit(runs[0])
    assert model.weights().lags.tolist() == [0.02, 0.04]
    assert 0.9 < model.score(runs[1]).r.min() < 0.9999


def test_a_feature_space_that_looks_ahead_is_moved_back_as_far(rng):
    ahead = cal.Function(lambda y: y + np.pad(y[3:], ((0, 3), (0, 0))), future=0.03)
    run = noise_with(rng, FORMS["a copy"])
    model = cal.Encoder({"spikes": ahead}, cal.Lags(0, 0.05)).fit(run)
    assert model.weights().lags.tolist() == [0.04, 0.05]


def test_spikes_in_other_bins_or_as_events_are_the_response_too(rng):
    times = {unit: np.sort(rng.uniform(0, 30, 600)) for unit in "ab"}
    spikes = cal.Spikes.from_times(times)
    counts = spikes.select(["a"]).bin(100, 0, 30)

    def first_lag(given, features):
        model = cal.Encoder(features, cal.Lags(0, 0.1)).fit(cal.Run(given, counts))
        return model.weights().lags[0]

    assert first_lag(spikes.bin(70, 0, 30), cal.Raw()) > 0.01
    assert first_lag(cal.EventTable(times["a"]), cal.Events()) == 0.01
    assert first_lag(spikes.select(["b"]).bin(100, 0, 30), cal.Raw()) == 0


def test_lags_that_see_only_its_future_are_refused(rng):
    with pytest.raises(cal.InputError, match=r"'spikes' are made of the response.*0\.01 s or more"):
        cal.Encoder(BOTH, cal.Lags(-0.05, -0.02)).fit(noise_with(rng, FORMS["itself"]))


def test_a_study_that_reads_its_response_twice(rng, tmp_path):
    for run in range(2):
        np.save(tmp_path / f"x{run}.npy", rng.standard_normal((2000, 2)))
        np.save(tmp_path / f"y{run}.npy", rng.poisson(0.3, (2000, 4)))
    (tmp_path / "study.toml").write_text("""
    held_out = [1]
    lags = [0, 0.02]
    response = { path = "y{run}.npy", rate = 100 }
    features.shown = { kind = "raw", stimulus = { path = "x{run}.npy", rate = 100 } }
    features.spikes = { kind = "raw", stimulus = { path = "y{run}.npy", rate = 100 } }
    """)
    assert np.abs(cal.fit_study(tmp_path / "study.toml").scores.r).max() < 0.08
