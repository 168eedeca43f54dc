"""Simulated designs whose stimuli recur by nature, and lose no scored sample."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter, gaussian_filter1d
from scipy.signal import lfilter
from scipy.stats import gamma

import calcarine as cal

S = cal.Stream.from_array
WORDS = np.array([f"w{rank}" for rank in range(3000)])


def zipf(rng, count, kinds):
    odds = 1 / np.arange(1, kinds + 1)
    return rng.choice(kinds, count, p=odds / odds.sum())


def blocks_in_one_order(rng):
    return cal.EventTable(12 + 36 * np.arange(8), 22, list("abcdefgh")), 300, 0.4


def fast_events(rng):
    onsets = np.sort(rng.choice(290, 80, replace=False))
    return cal.EventTable(onsets, 0, rng.choice(list("abcdefghij"), 80)), 300, 0.5


def forty_conditions(rng):
    return cal.EventTable(4 * np.arange(80), 1, WORDS[rng.permutation(80) % 40]), 320, 0.5


def words(rng):
    onsets = np.cumsum(rng.uniform(0.2, 0.5, 1500))
    return cal.EventTable(onsets, 0.2, WORDS[zipf(rng, 1500, 3000)]), 560, 0.5


def labelled_seconds(rng):
    onsets = np.repeat(np.arange(300), 2)
    return cal.EventTable(onsets, 1, WORDS[zipf(rng, 600, 60)]), 300, 0.5


def one_hot_conditions(rng):
    return S(np.eye(12)[rng.integers(12, size=400)], 1), 400, 1


def boxcar(rng):
    return S((np.arange(240) // 10 % 2.0)[:, None], 0.5), 480, 0.5


def word_vectors(rng):
    vectors = np.random.default_rng(0).standard_normal((3000, 50))
    return S(vectors[zipf(rng, 500, 3000)], 2), 250, 2


def conditions_beside_covariates(rng):
    conditions = np.eye(12)[rng.integers(12, size=400)]
    return S(np.hstack([conditions, rng.standard_normal((400, 2))]), 1), 400, 1


def tones_by_band(rng):
    bands = gaussian_filter1d(np.eye(32), 0.7, truncate=2)[rng.integers(32, size=400)]
    return S(np.repeat(bands, 10, axis=0) * (np.arange(4000) % 10 < 5)[:, None], 100), 40, 100


def tones_by_band_and_level(rng):
    tones = np.eye(24)[rng.integers(24, size=600)] * rng.integers(1, 6, size=(600, 1))
    return S(tones, 5), 120, 5


def tones_as_sound(rng):
    pitch = np.geomspace(200, 3800, 24)[rng.integers(24, size=150)]
    time = np.arange(1600) / 8000
    pips = np.sin(2 * np.pi * pitch[:, None] * time) * (time < 0.1)
    return S(pips.reshape(-1, 1), 8000), 30, 50


def full_field_flicker(rng):
    return S(rng.choice([-1.0, 1.0], (12_000, 1)), 120), 100, 120


def flicker_as_frames(rng):
    return S(rng.integers(256, size=(3000, 1, 1), dtype="u1").repeat(8, 1).repeat(8, 2), 60), 50, 60


def gaussian_flicker(rng):
    return S(rng.standard_normal((20_000, 1)).round(2), 100), 200, 100


def bars(rng):
    return S(rng.choice([-1.0, 1.0], (20_000, 16)), 100), 200, 100


def coarse_checkerboard(rng):
    checks = rng.integers(2, size=(4000, 3, 3), dtype="u1") * 255
    return S(checks.repeat(8, 1).repeat(8, 2), 20), 200, 20


def sparse_noise(rng):
    spots = np.eye(64)[rng.integers(64, size=2000)] * rng.choice([-1, 1], (2000, 1))
    return S(spots.reshape(-1, 8, 8).repeat(2, 1).repeat(2, 2) + 0.5, 10), 200, 10


def sparse_noise_of_three_spots(rng):
    spots = np.eye(100)[rng.integers(100, size=(3, 3000))].max(axis=0)
    return S(spots.reshape(-1, 10, 10), 10), 300, 10


def eight_gratings_and_a_blank(rng):
    angle, (y, x) = np.arange(8)[:, None, None] * np.pi / 8, np.indices((16, 16))
    frames = np.vstack([np.sin(x * np.cos(angle) + y * np.sin(angle)), np.zeros((1, 16, 16))])
    order = np.column_stack([rng.integers(8, size=150), np.full(150, 8)]).ravel()
    return S(frames[order].repeat(5, axis=0), 10), 150, 10


def twelve_orientations(rng):
    angle, (y, x) = np.arange(12)[:, None, None] * np.pi / 12, np.indices((16, 16))
    return (
        S(np.sin(0.8 * (x * np.cos(angle) + y * np.sin(angle)))[rng.integers(12, size=200)], 1),
        200,
        1,
    )


def drifting_gratings(rng):
    (y, x), phase = np.indices((24, 24)), np.arange(30)[:, None, None] * np.pi / 15
    waves = [
        np.sin((x * np.cos(a) + y * np.sin(a)) / 2 - phase) for a in rng.permutation(8) * np.pi / 4
    ]
    trials = np.concatenate([np.vstack([each, 0 * each[:15]]) for each in waves])
    return S((128 + 100 * trials).astype("u1"), 15), 24, 15


def flashed_bars(rng):
    bars = np.eye(16)[rng.integers(16, size=600)] * rng.choice([-1, 1], (600, 1))
    return S(bars[:, None].repeat(16, axis=1), 20), 30, 20


def broad_tones(rng):
    bands = np.exp(-((np.geomspace(1, 3, 20)[:, None] * 15 - 14 - np.arange(32)) ** 2) / 8)
    return S(bands[rng.integers(20, size=400)], 2), 200, 2


def _blocks(rng):
    order = np.concatenate([rng.permutation(4) for _ in range(3)])
    return np.kron(np.eye(4)[order], (np.arange(14) < 8)[:, None])


def blocks_beside_drift_columns(rng):
    time = np.linspace(0, 1, 168)[:, None]
    return S(np.hstack([_blocks(rng), time, np.cos(np.pi * time * [1, 2, 3])]), 0.5), 336, 0.5


def convolved_blocks(rng):
    return S(lfilter(gamma.pdf(np.arange(0, 30, 2), 6), 1, _blocks(rng), axis=0), 0.5), 336, 0.5


def jittered_events_of_one_kind(rng):
    return cal.EventTable(np.cumsum(rng.integers(2, 7, 60)), 1), 370, 1


def speed(rng):
    running = gaussian_filter1d(rng.standard_normal(20_000), 30) * 100
    return S(running.clip(0).round()[:, None], 50), 400, 50


def position(rng):
    place = gaussian_filter1d(rng.standard_normal((20_000, 2)), 60, axis=0) * 1500
    return S(place.round(), 50), 400, 10


def laps(rng):
    place = np.cumsum(1 + 3 * gaussian_filter1d(rng.standard_normal(20_000), 20)) % 200
    return S(place.round()[:, None], 50), 400, 50


def place_fields(rng):
    place = np.asarray(laps(rng)[0])
    return S(np.exp(-(((place - np.arange(0, 200, 10)) / 10) ** 2)), 50), 400, 50


def licks(rng):
    return S((rng.random((20_000, 2)) < 0.01) * 1.0, 100), 200, 100


def a_ramp_and_a_wave(rng):
    time = np.arange(300.0)
    return S(np.column_stack([time, np.sin(time / 7)]), 1), 300, 1


def other_films_between_blanks(rng):
    film = 128 + 900 * gaussian_filter(rng.standard_normal((900, 16, 16)), (4, 2, 2))
    film[:100] = film[400:450] = film[-100:] = 128
    return S(film.clip(0, 255).astype("u1"), 15), 60, 1


def other_images_between_fixation(rng):
    frames = 128 + 200 * gaussian_filter(rng.standard_normal((300, 16, 16)), (0, 2, 2))
    frames[1::2], frames[:, 8, 8] = 128, 0
    return S(frames.clip(0, 255).astype("u1"), 1), 300, 1


DESIGNS = [
    blocks_in_one_order,
    fast_events,
    forty_conditions,
    words,
    labelled_seconds,
    one_hot_conditions,
    boxcar,
    word_vectors,
    conditions_beside_covariates,
    tones_by_band,
    tones_by_band_and_level,
    tones_as_sound,
    full_field_flicker,
    flicker_as_frames,
    gaussian_flicker,
    bars,
    coarse_checkerboard,
    sparse_noise,
    sparse_noise_of_three_spots,
    eight_gratings_and_a_blank,
    twelve_orientations,
    drifting_gratings,
    flashed_bars,
    broad_tones,
    blocks_beside_drift_columns,
    convolved_blocks,
    jittered_events_of_one_kind,
    speed,
    position,
    laps,
    place_fields,
    licks,
    a_ramp_and_a_wave,
    other_films_between_blanks,
    other_images_between_fixation,
]


@pytest.mark.parametrize("design", DESIGNS)
def test_no_sample_is_left_out(design):
    rng, runs = np.random.default_rng(1), []
    for _ in range(4):
        stimulus, seconds, rate = design(rng)
        response = S(rng.standard_normal((round(seconds * rate), 2)), rate)
        runs.append(cal.Run(stimulus, response, trim=True))
    space = cal.Pixels(2) if getattr(stimulus, "ndim", 0) > 2 else cal.Raw()
    if isinstance(stimulus, cal.EventTable):
        space = (
            cal.Events(np.unique(stimulus.type)[:8].tolist())
            if design is not words
            else cal.WordRate()
        )
    encoder = cal.Encoder(space, cal.Lags(0, 3 / rate), cleaning=cal.Cleaning(None, "run", False))
    total = len(response)
    scores = encoder.fit(runs[:3]).score(runs[3])
    assert (scores.n_samples, scores.n_left_out) == (total, 0)
    crossed = cal.cross_validate(encoder, runs)
    assert (crossed.n_samples, crossed.folds) == (4 * total, [f"run {at}" for at in range(4)])
