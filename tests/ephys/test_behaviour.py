"""Signals beside the spikes, their gaps, and units that are found or lost during a run."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d

import calcarine as cal

S = cal.Stream.from_array


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("rate", [60, 30000 / 1001, 0.5, 1000])
def test_even_stamps_give_the_values_back(rng, rate):
    values = rng.standard_normal((500, 2))
    stream = cal.Stream.from_samples(values, 4397.0317 + np.arange(500) / rate)
    assert float(stream.rate) == pytest.approx(rate, rel=1e-9)
    np.testing.assert_allclose(stream, values, atol=1e-12)


def test_uneven_stamps_do_not_drift_whatever_the_chunks(rng):
    times = np.cumsum(rng.uniform(0.01, 0.03, 20_000))
    stream = cal.Stream.from_samples(np.sin(times), times)
    np.testing.assert_allclose(np.asarray(stream)[:, 0], np.sin(stream.times), atol=0.02)
    np.testing.assert_allclose(stream.rechunk(77), stream, atol=1e-12)


def test_a_signal_logged_at_its_changes_is_held():
    stream = cal.Stream.from_samples([0, 1, 0, 1], [0, 1, 2.5, 30], rate=1, max_gap=np.inf)
    assert np.asarray(stream)[:31, 0].tolist() == [0, 1, 0.5, *[0] * 27, 1]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ([0, 1, 2], "one time for each row"),
        ([0, 2, 1, 3], "before sample 1"),
        ([0, 1, np.nan, 3], "sample 2 has the time nan"),
        ([1, 1, 1, 1], "equal to the one before"),
        ([0, 1, 2, 1e12], "check the first and last"),
    ],
)
def test_bad_stamps_are_refused(times, message):
    with pytest.raises(cal.InputError, match=message):
        cal.Stream.from_samples(np.ones(4), times)


@pytest.fixture
def running(rng):
    """Spikes that follow speed, and a movie that starts 100 s in on a screen that runs 1% slow."""
    times = np.arange(0, 400, 0.01)
    speed = abs(gaussian_filter1d(rng.standard_normal(len(times)), 50))
    speed /= speed.std()
    spikes = cal.Spikes.from_times([np.repeat(times, rng.poisson(0.3 * speed)) + 0.003])
    movie = S(rng.standard_normal((6000, 4)), 30)
    return spikes, movie, 100 + 1.01 * np.arange(6000) / 30, times, speed


def test_behaviour_is_aligned_with_the_frames(running):
    spikes, movie, shown, times, speed = running
    stamped = {"movie": movie, "speed": cal.Stream.from_samples(speed, times)}
    runs = [
        spikes.run(stamped, shown),
        spikes.run(dict(reversed(stamped.items())), shown),
        spikes.run({"movie": movie}, shown, signals={"speed": S(speed[:, None], 100)}),
        cal.Run(stamped, spikes.bin_frames(movie, shown), trim=True),
    ]
    runs.append(cal.Run(runs[0].stimulus, runs[0].response))
    expected = np.interp(shown + 1.01 / 60, times + 0.005, speed)
    for run in runs:
        np.testing.assert_allclose(np.asarray(run.stimulus["speed"])[:, 0], expected, atol=0.04)
    encoder = cal.Encoder({"movie": cal.Raw(), "speed": cal.Raw()}, cal.Lags(0, 0))
    assert encoder.fit(runs[0]).cv_r2[0] > 0.37


def test_stamps_that_happen_to_be_the_movies_own_times_still_follow_the_frames(running):
    spikes, movie = running[:2]
    count = cal.Stream.from_samples(np.arange(6000.0), movie.times)
    assert count.clock == movie.clock
    run = spikes.run({"movie": movie, "count": count}, 2 + movie.times)
    np.testing.assert_allclose(run.stimulus["count"].read(0, 3).ravel(), [60, 61, 62])


def test_a_signal_that_could_be_on_either_clock_is_refused(running):
    spikes, movie, shown, _, speed = running
    both = {"movie": movie, "speed": S(speed[:, None], 100)}
    with pytest.raises(cal.InputError, match="signals="):
        cal.Run(both, spikes.bin_frames(movie, shown), trim=True)
    with pytest.raises(cal.InputError, match="signals="):
        spikes.run(both, shown)
    assert len(cal.Run(movie, spikes.bin_frames(movie[:50], shown[:50]), trim=True).response) == 50


def test_events_follow_the_frames_too(running):
    spikes, movie, shown, *_ = running
    licks = cal.EventTable([shown[3000], shown[5970], 390])
    run = spikes.run({"movie": movie}, shown, signals={"licks": licks})
    np.testing.assert_allclose(run.stimulus["licks"].onset, [100, 199])


@pytest.mark.parametrize(("scale", "shift"), [(1000, 0), (1, 5000)])
def test_stamps_on_another_clock_are_refused(running, scale, shift):
    spikes, movie, shown, times, speed = running
    signal = cal.Stream.from_samples(speed, scale * times + shift)
    with pytest.raises(cal.InputError, match="in seconds and on one clock"):
        spikes.run({"movie": movie, "speed": signal}, shown)


def test_parts_of_one_signal_are_not_repeats_of_each_other(running):
    spikes, *_, times, speed = running
    signal = cal.Stream.from_samples(speed, times)
    train, test = (cal.Run(signal, spikes.bin(20, *span)) for span in [(0, 300), (300, 399)])
    scores = cal.Encoder(cal.Basis(), cal.Lags(0, 0)).fit(train).score(test)
    assert (scores.n_samples, scores.n_left_out) == (1980, 0)
    assert scores.r[0] > 0.6


@pytest.mark.parametrize("stamped", [True, False])
def test_samples_whose_lags_see_a_gap_are_not_fitted_or_scored(rng, stamped):
    def run_and_reference():
        pupil = rng.standard_normal((2000, 1))
        y = np.roll(pupil, 2, axis=0) + 0.1 * rng.standard_normal((2000, 1))
        y[500:513] = 1e3
        holed, valid = pupil.copy(), np.ones(2000, bool)
        holed[500:510], valid[500:513] = np.nan, False
        reference = cal.Run(S(pupil, 10), S(y, 10), valid=valid)
        if stamped:
            kept = np.isfinite(holed[:, 0])
            signal = cal.Stream.from_samples(pupil[kept], np.arange(2000)[kept] / 10)
            return cal.Run(signal, S(y, 10)), reference
        return cal.Run(S(holed, 10), S(y, 10), valid=np.isfinite(holed[:, 0])), reference

    (train, same_train), (test, same_test) = run_and_reference(), run_and_reference()
    assert np.flatnonzero(~train.valid).tolist() == list(range(500, 510))
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 0.3), cleaning=cal.Cleaning(None, "run", False))
    model, expected = encoder.fit(train), encoder.fit(same_train)
    np.testing.assert_allclose(model.weights(), expected.weights(), atol=2e-3)
    scores = model.score(test)
    assert scores.n_samples == 1987
    np.testing.assert_allclose(scores.r, expected.score(same_test).r, atol=1e-4)
    assert np.flatnonzero(np.isnan(model.predict(test))).tolist() == list(range(500, 513))
    assert np.isfinite(model.predict(test, fill_gaps=True)).all()
    alone = cal.Stream.from_samples([1, np.nan, 3, 4, 5, 6], np.arange(6) / 10)
    assert np.flatnonzero(np.isnan(model.predict(alone))).tolist() == [1, 2, 3, 4]
    held = cal.cross_validate(encoder, [train, test])
    assert held.n_samples == 2 * 1987
    assert held.r[0] > 0.99
    assert cal.Decoder(model).fit(train).identify(test).accuracy > 0


def test_nan_that_nobody_called_a_gap_is_refused_with_the_way_out(rng):
    x = rng.standard_normal((200, 1))
    x[50] = np.nan
    with pytest.raises(cal.InputError, match="from_samples"):
        cal.Encoder(cal.Raw(), cal.Lags(0, 0)).fit(cal.Run(S(x, 10), S(np.roll(x, 1) > 0, 10)))


def counted(rng, length=3000):
    x = rng.standard_normal((length, 3))
    drive = 3 + np.roll(x, 1, axis=0) @ [[1, 0, 0.5], [0, 1, 0], [0, 0, 0.5]]
    return x, rng.poisson(drive.clip(0)).astype(float)


def run_of(x, y, **options):
    return cal.Run(S(x, 50), S(y, 50, kind="counts"), **options)


def lose(y):
    y = y.copy()
    y[2000:, 1] = y[:500, 2] = y[1200:1300, 2] = np.nan
    return y


def test_a_unit_is_fitted_and_scored_where_it_was_observed(rng, tmp_path):
    (x, y), (new_x, new_y) = counted(rng), counted(rng)
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 0.04), cal.RidgeCV([1.0]))
    encoder.fit(run_of(x, lose(y))).save(tmp_path / "model")
    model, test = cal.load(tmp_path / "model"), run_of(new_x, lose(new_y))
    assert (model.unfitted, len(model.runs)) == ({}, 1)
    scores = model.score(test)
    assert scores.n_samples == 3000
    for unit, valid in enumerate(np.isfinite(lose(y)).T):
        alone = encoder.fit(run_of(x, y[:, [unit]], valid=valid))
        found = model.weights().values[..., [unit]]
        np.testing.assert_allclose(found, alone.weights(), atol=2e-3)
        expected = alone.score(run_of(new_x, new_y[:, [unit]], valid=valid))
        assert scores.r2[unit] == pytest.approx(expected.r2[0], abs=1e-3)


def test_lost_units_reach_updates_statistics_and_reports(rng, tmp_path):
    runs = [run_of(x, lose(y)) for x, y in (counted(rng) for _ in range(3))]
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 0.04))
    model = encoder.fit(runs[:2])
    updated = encoder.fit(runs[0]).update(runs[1])
    np.testing.assert_allclose(updated.weights(), model.weights(), atol=1e-4)
    assert (cal.cross_validate(encoder, runs).r > 0.3).all()
    assert (cal.permutation_test(model, runs[2], n_permutations=99).p < 0.02).all()
    assert (cal.bootstrap(model, runs[2]).maps["r_low"] > 0.25).all()
    cal.report(model, runs[2], tmp_path / "report.html")
    assert "Left out as invalid" not in (tmp_path / "report.html").read_text("utf-8")
    assert cal.Decoder(model).fit(runs[:2]).identify(runs[2]).accuracy > 0


def test_a_lost_unit_has_a_noise_ceiling(rng):
    x, y = counted(rng)
    repeats = [lose(rng.poisson(y).astype(float)), *(rng.poisson(y) + 0.0 for _ in range(2))]
    found = cal.noise_ceiling([run_of(x, each) for each in repeats])
    np.testing.assert_allclose(found.cc_max, cal.noise_ceiling(np.array(repeats)).cc_max, 1e-3)


def test_a_lone_unit_that_is_lost_gets_default_lags(rng):
    x, y = counted(rng)
    model = cal.Encoder(cal.Raw()).fit(run_of(x, lose(y)[:, [1]]))
    assert model.weights().values[:, 1, 0].max() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    "options",
    [
        {"regressor": cal.KernelRidgeCV(kernel="rbf", n_centers=100)},
        {"regressor": cal.BoostedVolterra(1)},
        {"nonlinearity": True},
    ],
)
def test_other_regressors_fit_a_lost_unit(rng, options):
    x, y = counted(rng)
    model = cal.Encoder(cal.Raw(), cal.Lags(0.02, 0.02), **options).fit(run_of(x, lose(y)))
    assert (model.score(run_of(*counted(rng))).r > 0.3).all()


def test_a_lost_unit_has_a_likelihood_with_its_history(rng):
    (x, y), (new_x, new_y) = counted(rng), counted(rng)
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0.02, 0.02), cal.PoissonGLM([1.0], history=0.06))
    model = encoder.fit(run_of(x, lose(y)))
    scores, valid = model.score(run_of(new_x, lose(new_y))), np.isfinite(lose(y)[:, 1])
    alone = encoder.fit(run_of(x, y[:, [1]], valid=valid))
    expected = alone.score(run_of(new_x, new_y[:, [1]], valid=valid)).bits_per_spike
    assert scores.bits_per_spike[1] == pytest.approx(expected[0], rel=0.02)
    assert np.isfinite(cal.time_rescaling(model, run_of(new_x, lose(new_y))).ks).all()


def test_intervals_of_observation_are_followed(running):
    spikes, *_, times, speed = running
    spikes = replace(spikes, observed=(np.array([[50.0, 250.0]]),))
    run = cal.Run(cal.Stream.from_samples(speed, times), spikes.bin(20, 0, 399))
    model = cal.Encoder(cal.Raw(), cal.Lags(0, 0)).fit(run)
    assert model.weights().values.item() == pytest.approx(1.5, rel=0.05)


def test_signals_are_read_from_tables_arrays_and_nwb_files(tmp_path):
    import h5py

    times, values = 7 + np.arange(4) / 2, np.array([[1, 2], [3, np.nan], [5, 6], [7, 8]])
    (tmp_path / "a.csv").write_text("time_ms,x,y\n7000,1,2\n7500,3,\n8000,5,6\n8500,7,8\n")
    np.savez(tmp_path / "a.npz", t=times, xy=values)
    with h5py.File(tmp_path / "a.nwb", "w") as file:
        file["processing/behavior/position/timestamps"] = times
        file["processing/behavior/position/data"] = 100 * values
        file["processing/behavior/position/data"].attrs["conversion"] = 0.01
    options = {"csv": {}, "npz": {"key": "xy", "times": "t"}, "nwb": {"key": "position"}}
    for suffix, own in options.items():
        signal = cal.read_signal(tmp_path / f"a.{suffix}", **own)
        assert (signal.start, signal.rate) == (7, 2)
        np.testing.assert_allclose(signal, values)
    with pytest.raises(cal.InputError, match=r"a\.nwb: choose one.*position"):
        cal.read_signal(tmp_path / "a.nwb")
