import pickle
import tracemalloc

import numpy as np
import pytest

import calcarine as cal
from streams.ephys import store


def trains(seconds=60.0, rates=(5, 20, 40), seed=0):
    rng = np.random.default_rng(seed)
    return {f"u{r}": np.sort(rng.uniform(0, seconds, rng.poisson(r * seconds))) for r in rates}


def plain_counts(times, starts, stops):
    return np.array(
        [
            [np.sum((t >= a) & (t < b)) for t in times.values()]
            for a, b in zip(starts, stops, strict=True)
        ]
    )


def movie(frames, rate=60, width=4):
    values = np.random.default_rng(1).standard_normal((frames, width)).astype(np.float32)
    return cal.Stream.from_array(values, rate, name="movie")


@pytest.fixture(autouse=True)
def small_zones(monkeypatch):
    monkeypatch.setattr(store, "ZONE", 64)
    monkeypatch.setattr(store, "BATCH", 512)


def test_even_bins_are_a_histogram_whatever_the_chunks():
    times = trains()
    counts = cal.Spikes.from_times(times).bin("30000/1001", 2, 50)
    edges = 2 + np.arange(len(counts) + 1) * 1001 / 30000
    expected = np.column_stack([np.histogram(t, edges)[0] for t in times.values()])
    assert counts.kind == "counts" and counts.start == 2 and edges[-1] <= 50
    assert counts.channels.table["name"].tolist() == list(times)
    for stream in (counts, counts.rechunk(7), pickle.loads(pickle.dumps(counts))):
        np.testing.assert_array_equal(stream, expected)


def test_default_bins_hold_every_spike():
    times = trains()
    counts = np.asarray(cal.Spikes.from_times(times).bin(7))
    assert counts.sum(axis=0).tolist() == [len(t) for t in times.values()]


def test_a_spike_on_an_edge_belongs_to_the_later_bin():
    spikes = cal.Spikes.from_times(np.arange(1000) * 300, sample_rate=30_000)
    assert (np.asarray(spikes.bin(100, 0.07, 9.07)) == 1).all()


def test_unsorted_times_give_the_sorted_result_and_fingerprint():
    times = trains()
    flat = np.concatenate(list(times.values()))
    units = np.repeat([2, 10, 31], [len(t) for t in times.values()])
    order = np.random.default_rng(0).permutation(len(flat))
    shuffled, ordered = (
        cal.Spikes.from_times(flat[order], units[order]),
        cal.Spikes.from_times(times),
    )
    assert shuffled.names == ("2", "10", "31")
    np.testing.assert_array_equal(shuffled[10], times["u20"])
    assert shuffled.bin(50, 0, 60).fingerprint() == ordered.bin(50, 0, 60).fingerprint()
    moved = cal.Spikes.from_times(flat + 0.01, units)
    assert moved.bin(50, 0, 60).fingerprint() != ordered.bin(50, 0, 60).fingerprint()


def test_days_of_millisecond_bins_take_no_memory():
    times = np.concatenate([day * 86400 + trains(10)["u40"] for day in range(9)])
    tracemalloc.start()
    counts = cal.Spikes.from_times(times).bin(1000)
    first = int((8 * 86400 - counts.start) * 1000)
    last_day = counts.read(first, len(counts))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(counts) > 6e8 and last_day.sum() == len(times) / 9 and peak < 5e6


def test_a_frame_is_counted_on_its_own_measured_times():
    times, clip = trains(), movie(600)
    lengths = np.full(600, 1.0005 / 60)
    lengths[100] *= 2  # held for a second refresh
    shown = 5 + np.r_[0, np.cumsum(lengths)]
    logged = shown.copy()
    logged[300] = np.nan  # skipped
    run = cal.Spikes.from_times(times).run(clip, logged[:-1], {"day": 1}, settle=0.1)
    expected = plain_counts(times, shown[:-1], shown[:-1] + 1.0005 / 60)
    np.testing.assert_array_equal(run.response, expected)
    assert run.response.clock == clip.clock and run.labels == {"day": 1}
    assert np.flatnonzero(~run.valid).tolist() == [*range(100, 107), *range(300, 307)]


def test_pulldown_is_not_taken_for_dropped_frames():
    shown = np.cumsum(np.tile([2, 3], 100)) / 60
    assert cal.Spikes.from_times(trains()).run(movie(200, 24), shown).valid is None


def test_a_fit_survives_drift_and_dropped_frames_that_ruin_nominal_times():
    rng, clip = np.random.default_rng(0), movie(12_000)
    lengths = np.where(rng.random(12_000) < 0.002, 2, 1) * 1.0003 / 60
    shown = 3 + np.cumsum(lengths) - lengths
    rate = np.exp(np.roll(np.asarray(clip)[:, 0], 3))
    times = np.repeat(shown, rng.poisson(rate))
    spikes = cal.Spikes.from_times({"cell": times + rng.uniform(0, 1 / 60, len(times)), "mute": []})
    encoder = cal.Encoder(cal.Raw(), lags=cal.Lags(0, 0.1))
    model = encoder.fit(spikes.run(clip, shown))
    weights = model.weights().values[..., 0]
    assert weights[3, 0] == pytest.approx(np.exp(0.5), rel=0.1)
    assert np.sort(np.abs(weights).ravel())[-2] < 0.1
    assert model.unfitted == {1: "constant"} and spikes.silent == ["mute"]
    nominal = encoder.fit(cal.Run(clip, spikes.bin_frames(clip, 3.0)))
    assert nominal.weights().values[3, 0, 0] < 0.5


def test_times_move_between_clocks():
    sent = np.arange(0, 100, 1.0)
    moved = cal.transfer_times([-1, 0.5, np.nan, 120], sent, 7 + 1.0001 * sent)
    np.testing.assert_allclose(moved, 7 + 1.0001 * np.array([-1, 0.5, np.nan, 120]))
    with pytest.raises(cal.InputError, match="pulses 39 and 40"):
        cal.transfer_times([1], sent[:-1], np.delete(sent, 40))
    with pytest.raises(cal.InputError, match="in seconds"):
        cal.transfer_times([1], sent, 1000 * sent)


def test_repeats_have_gaps_where_frames_were_lost():
    times, clip = trains(), movie(120)
    shown = [start + np.arange(120) / 60 for start in (1, 10, 20)]
    shown[1][50], shown[2] = np.nan, shown[2][:80]
    repeats = cal.Spikes.from_times(times).repeats(clip, shown, settle=0.05)
    np.testing.assert_array_equal(repeats[0], plain_counts(times, shown[0], shown[0] + 1 / 60))
    gaps = [np.flatnonzero(np.isnan(each[:, 0])).tolist() for each in repeats]
    assert gaps == [[], [50, 51, 52, 53], list(range(80, 120))]
    assert (repeats.rate, repeats.names) == (60, tuple(map(str, times)))
    assert repeats[..., ::-1].names is None  # the columns are no longer those
    assert type(repeats.mean(axis=0)) is np.ndarray
    assert type(repeats[0].sum()) is np.float32


def test_silent_units_and_spikes_outside_the_run_are_named():
    spikes = cal.Spikes.from_times({"a": [1.0, 2.5, 2.6, 9.0], "late": [8.0], "mute": []})
    census = spikes.census(2, 5)
    assert census["status"].tolist() == ["active", "outside", "silent"]
    assert census.loc["a", ["before", "inside", "after"]].tolist() == [1, 2, 1]
    assert np.asarray(spikes.bin(1, 2, 5)).sum(axis=0).tolist() == [2, 0, 0]
    assert "1 silent" in repr(spikes)


def test_time_that_was_not_recorded_is_not_silence():
    spikes = cal.Spikes.from_times(trains(), name="day1")
    for start in (55, 62, 5000, -30):
        with pytest.raises(cal.InputError, match=r"day1 has spikes from .* frames of movie"):
            spikes.run(movie(1200), start)
    told = cal.Spikes.from_times(trains(), span=(0, 100))
    assert not np.asarray(told.bin_frames(movie(1200), 62)).any()
    with pytest.raises(cal.InputError, match="was recorded from 0 to 100 s"):
        told.bin(10, 0, 101)
    with pytest.raises(cal.InputError, match="no spikes"):
        cal.Spikes.from_times({"a": []}).bin(10, 0, 1)


@pytest.mark.parametrize("ticks", [1000, 30_000, 1 / 3600])
def test_spike_times_in_other_units_are_refused_until_told(ticks):
    times = trains()
    scaled = {name: t * ticks for name, t in times.items()}
    with pytest.raises(cal.InputError, match="do not look like seconds"):
        cal.Spikes.from_times(scaled)
    np.testing.assert_allclose(cal.Spikes.from_times(scaled, sample_rate=ticks)["u5"], times["u5"])


def test_a_fast_units_milliseconds_are_refused_too():
    times = np.random.default_rng(0).exponential(4, 30_000).cumsum()
    with pytest.raises(cal.InputError, match="do not look like seconds"):
        cal.Spikes.from_times(times)
    assert np.mean(cal.Spikes.from_times(times, sample_rate=1000).bin(1, 0, 100)) > 240


def test_a_cell_array_is_a_list_of_units():
    cells = np.empty((1, 2), object)
    cells[0] = [np.array([[0.5], [0.1]]), np.array([[0.2]])]
    spikes = cal.Spikes.from_times(cells)
    assert {name: spikes[name].tolist() for name in spikes} == {"0": [0.1, 0.5], "1": [0.2]}


def test_a_bare_array_is_explained_and_frame_times_may_be_a_file(tmp_path):
    spikes = cal.Spikes.from_times(trains())
    with pytest.raises(cal.InputError, match="from_array"):
        spikes.run(np.zeros((100, 2)), 1.0)
    file, times = tmp_path / "frames.txt", 1 + movie(100).times
    np.savetxt(file, np.column_stack([np.arange(100), times]), header="frame time")
    expected = spikes.bin_frames(movie(100), times)
    np.testing.assert_array_equal(spikes.run(movie(100), file).response, expected)
    np.testing.assert_array_equal(spikes.repeats(movie(100), [file])[0], expected)
    with pytest.raises(cal.InputError, match=r"frames\.txt: .* has 90 frames"):
        spikes.run(movie(90), file)


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (np.arange(100) * 1000 / 60, "milliseconds"),
        (np.arange(100) * 500, "samples"),
        (np.arange(100) / 75, "correct the stimulus's rate"),
        (np.arange(98) / 60, "has 100 frames"),
        (np.arange(100)[::-1] / 60, "must rise"),
        (np.full(100, np.nan), "finite"),
    ],
)
def test_wrong_frame_times(times, message):
    with pytest.raises(cal.InputError, match=message):
        cal.Spikes.from_times(trains()).run(movie(100), times)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0.1, np.nan],), "spike 2 is at time nan"),
        ((np.ones((5, 3)),), "vector of times"),
        (([0.1, 0.2], [1]), "2 times, but 1 units"),
        (({},), "no units"),
    ],
)
def test_wrong_spikes(arguments, message):
    with pytest.raises(cal.InputError, match=message):
        cal.Spikes.from_times(*arguments)


def test_trial_windows_may_overlap_and_keep_their_order():
    times, rng = trains(), np.random.default_rng(2)
    onsets, shown = rng.uniform(1, 58, 200), rng.integers(0, 12, 200)
    trials = cal.Spikes.from_times(times).trials(onsets, shown)
    expected = plain_counts(times, onsets + 0.07, onsets + 0.57)
    np.testing.assert_array_equal(trials.counts(0.07, 0.57), expected)
    rates, psth = trials.rates(0.07, 0.57), trials.psth(-0.1, 0.3, 0.1)
    np.testing.assert_allclose(psth.times, [-0.05, 0.05, 0.15, 0.25])
    for image in range(12):
        mine = shown == image
        np.testing.assert_allclose(rates[: mine.sum(), image], 2 * expected[mine])
        assert np.isnan(rates[mine.sum() :, image]).all()
        third = 10 * plain_counts(times, onsets[mine] + 0.1, onsets[mine] + 0.2)
        np.testing.assert_allclose(psth.rates[image, 2], third.mean(axis=0))
        np.testing.assert_allclose(psth.errors[image, 2], third.std(0, ddof=1) / mine.sum() ** 0.5)


def test_window_counts_make_trial_runs():
    rng, images = np.random.default_rng(3), movie(40, 1)
    shown, onsets = rng.integers(0, 39, 600), 1 + 0.2 * np.arange(600)
    counts = rng.poisson(5 * np.exp(0.5 * np.asarray(images)[shown, 1]))
    spikes = cal.Spikes.from_times(
        np.repeat(onsets, counts) + rng.uniform(0.07, 0.17, counts.sum())
    )
    trials = spikes.trials(cal.EventTable(onsets, type=shown))
    run, means = trials.run(images, 0.07, 0.17), trials.run(images, 0.07, 0.17, average=True)
    np.testing.assert_array_equal(run.stimulus, np.asarray(images)[shown])
    np.testing.assert_array_equal(np.asarray(run.response)[:, 0], counts)
    np.testing.assert_array_equal(means.stimulus, np.asarray(images)[:39])
    assert np.asarray(means.response)[11, 0] == pytest.approx(counts[shown == 11].mean())
    assert cal.Encoder(cal.Raw()).fit(run).weights().values.argmax() == 1
    with pytest.raises(cal.InputError, match="row numbers of movie, from 0 to 19"):
        trials.run(images[:20], 0.07, 0.17)
    with pytest.raises(cal.InputError, match=r"not \(70, 170\)"):
        trials.counts(70, 170)
    with pytest.raises(cal.InputError, match="both are in seconds"):
        spikes.trials(1000 * onsets).counts(0.07, 0.17)
