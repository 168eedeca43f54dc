"""Frame times from simulated photodiode and TTL traces."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import calcarine as cal

RATE = 5000
MOVIE = cal.Stream.from_array(np.random.default_rng(0).standard_normal((300, 2)), 30)
SHOWN = 1 + 1.002 * MOVIE.times
TIMES = np.arange(12 * RATE) / RATE


def pulses(onsets):
    return np.searchsorted(onsets, TIMES) > np.searchsorted(onsets + 0.005, TIMES)


def photodiode(onsets):
    """A patch that is white and black in turn, through a slow and noisy sensor."""
    light = lfilter([0.3], [1, -0.7], np.searchsorted(onsets, TIMES) % 2)
    return 2 - light + 0.06 * np.random.default_rng(0).standard_normal(len(TIMES))


def test_a_noisy_photodiode_gives_every_frame_whatever_the_chunks():
    trace = cal.Stream.from_array(photodiode(SHOWN), RATE)
    found = cal.find_frames(trace, MOVIE, "both")
    np.testing.assert_allclose(found, SHOWN, atol=1e-3)
    np.testing.assert_allclose(cal.find_frames(trace.rechunk(101), MOVIE, "both"), found)
    with pytest.raises(cal.InputError, match=r"150 rising edges.*should give 300"):
        cal.find_frames(trace, MOVIE)


def test_a_line_of_a_digital_word_may_mark_only_some_frames():
    word = (4 * pulses(SHOWN[::10]) + np.arange(len(TIMES)) % 4).astype(np.uint16)
    trace = cal.Stream.from_array(np.c_[0 * word, word], RATE, channels=["other", "sync"])
    found = cal.find_frames(trace, MOVIE, every=10, channel="sync", bit=2)
    np.testing.assert_allclose(found, SHOWN, atol=1e-3)


def test_a_skipped_frame_has_no_time():
    found = cal.find_frames(cal.Stream.from_array(pulses(np.delete(SHOWN, 70)) + 0, RATE), MOVIE)
    assert np.flatnonzero(np.isnan(found)).tolist() == [70]
    np.testing.assert_allclose(found[71:], SHOWN[71:], atol=1e-3)


def test_flicker_is_debounced():
    light = (np.searchsorted(SHOWN, TIMES) % 2) * (np.arange(len(TIMES)) % 20 > 2)
    found = cal.edge_times(cal.Stream.from_array(light, RATE), "both", debounce=0.002)
    np.testing.assert_allclose(found, SHOWN, atol=1e-3)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.zeros(99), "has no edge"),
        (np.random.default_rng(0).standard_normal(9999), "two clear levels"),
        (np.zeros((99, 2)), "choose one with channel="),
        (np.r_[0, 1, np.nan], "not finite"),
    ],
)
def test_traces_without_pulses_are_refused(values, message):
    with pytest.raises(cal.InputError, match=message):
        cal.edge_times(cal.Stream.from_array(values, RATE))


def test_a_study_reads_a_photodiode_and_running_speed(tmp_path):
    rng = np.random.default_rng(1)
    stamps = np.arange(0, 12, 0.02)
    speed = np.interp(stamps, np.arange(40) / 3, rng.random(40))
    rates = {"sees": 20 + 6 * MOVIE.read()[:, 0], "runs": 40 * np.interp(SHOWN, stamps, speed)}
    trains = {k: SHOWN.repeat(rng.poisson(each.clip(0))) + 0.01 for k, each in rates.items()}
    cal.Spikes.from_times(trains, sample_rate=1).save(tmp_path / "spikes.h5")
    np.save(tmp_path / "diode.npy", photodiode(SHOWN))
    np.save(tmp_path / "movie.npy", MOVIE)
    pd.DataFrame({"time": stamps, "speed": speed}).to_csv(tmp_path / "wheel.csv", index=False)
    (tmp_path / "study.toml").write_text("""
    parts = 3
    held_out = { part = 3 }
    lags = [0, 0]
    [response]
    path = "spikes.h5"
    frame_times = "diode.npy"
    photodiode = { rate = 5000, edges = "both" }
    [features.raw]
    stimulus = { path = "movie.npy", rate = 30 }
    [features.speed]
    kind = "basis"
    n = 5
    stimulus = "wheel.csv"
    """)
    cal.fit_study(tmp_path / "study.toml")
    scores = pd.read_csv(tmp_path / "study-results/scores.tsv", sep="\t", index_col="name")
    assert min(scores.r2_raw["sees"], scores.r2_speed["runs"]) > 0.4
    assert (tmp_path / "study-results/tuning_speed.png").exists()


def test_an_extra_edge_may_end_the_frames_but_never_shifts_them():
    def found(extra):
        return cal.find_frames(
            cal.Stream.from_array(pulses(np.sort(np.r_[SHOWN, extra])) + 0, RATE), MOVIE
        )

    np.testing.assert_allclose(found(SHOWN[-1] + 0.5), SHOWN, atol=1e-3)
    for extra in (0.2, SHOWN[100] + 0.015):
        with pytest.raises(cal.InputError, match="one edge too many"):
            found(extra)
