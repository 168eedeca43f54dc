"""Lags and cleaning that nobody gave are told by a reader, or measured on the training runs."""

import json

import numpy as np
import pytest
from scipy.signal import lfilter
from typer.testing import CliRunner

import calcarine as cal
from calcarine.cli import app
from encoding.defaults.excerpts import read_excerpt
from streams.compute.devices import Device
from streams.matrices import as_matrix

stream = cal.Stream.from_array
HRF = [0, 0.1, 0.6, 1, 0.6, 0.2]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def smooth(rng, length, width, rho=0.0):
    noise = rng.standard_normal((length + 50, width))
    return lfilter([np.sqrt(1 - rho**2)], [1, -rho], noise, axis=0)[50:]


def simulate(rng, lengths, kernel, rho=0.0, noise=1.0, features=5, channels=12):
    """(stimulus, response) for each run. The signal has unit variance at each lag of weight 1."""
    weights = rng.standard_normal((features, channels)) / np.sqrt(features)
    shown = [smooth(rng, length, features, rho) for length in lengths]
    evoked = [lfilter(kernel, 1, x @ weights, axis=0) for x in shown]
    return [(x, y + rng.normal(0, noise, y.shape)) for x, y in zip(shown, evoked, strict=True)]


def late(samples):
    return np.eye(samples + 1)[samples]


def runs_of(pairs, rate, **options):
    return [cal.Run(stream(x, rate), stream(y, rate, **options)) for x, y in pairs]


def design(runs, features=None, **options):
    return cal.Encoder(features or cal.Raw(), **options).design(runs, Device())


def lags(runs, **options):
    return list(design(runs, **options).bands[0].lags)


@pytest.mark.parametrize(
    ("rate", "lengths", "delay"),
    [
        (0.5, [300] * 4, 2),
        (1, [300] * 4, 5),
        (64, [3000] * 4, 6),
        (200, [900] * 4, 4),
        (1000, [3000] * 3, 300),
        (100, [30] * 40 + [600], 6),
        (1, [150, 150], 0),
    ],
    ids=["BOLD", "1 Hz", "EEG", "PSTH", "1 kHz", "short runs", "trials"],
)
def test_the_delay_of_a_plain_array_is_found(rng, rate, lengths, delay):
    *training, test = runs_of(simulate(rng, lengths, late(delay), noise=0.5), rate)
    model = cal.Encoder(cal.Raw()).fit(training)
    assert np.round(model.weights().lags * rate).tolist() == [delay]
    assert model.score(test).r.mean() > 0.78
    assert model.info()["lags"] == f"measured on the training runs: {delay / rate:.4g} s"


def test_slow_features_do_not_smear_the_window(rng):
    found = lags(runs_of(simulate(rng, [2000] * 3, late(10), rho=0.98, noise=0.5), 50))
    assert 10 in found and len(found) <= 20
    assert lags(runs_of(simulate(rng, [300] * 2, late(0), rho=0.9, noise=0.5), 1)) == [0]


def test_a_long_faint_response_is_found(rng):
    kernel = np.r_[np.zeros(40), np.hanning(22) / 10]
    pairs = simulate(rng, [544] * 3, kernel, rho=0.95, noise=0.3, features=40, channels=5)
    *training, test = runs_of(pairs, 10)
    assert cal.Encoder(cal.Raw()).fit(training).score(test).r.mean() > 0.8


def test_one_training_run_leaves_later_runs_their_own_levels(rng):
    pairs = [(x, y + rng.normal(0, 5, 12)) for x, y in simulate(rng, [400] * 4, late(2), noise=0.3)]
    training, *test = runs_of(pairs, 50)
    assert cal.Encoder(cal.Raw()).fit(training).score(test).r.mean() > 0.9


def test_units_with_different_latencies_are_all_covered(rng):
    x = rng.standard_normal((3000, 3))
    y = np.hstack([np.roll(x, 3, axis=0), np.roll(x, 12, axis=0)[:, :1]])
    assert lags(runs_of([(x, y + rng.standard_normal(y.shape))], 100)) == [*range(3, 13)]


def test_a_few_responsive_channels_among_many_are_enough(rng):
    pairs = simulate(rng, [300] * 3, late(3), channels=3)
    pairs = [(x, np.hstack([y, rng.standard_normal((300, 200))])) for x, y in pairs]
    assert 3 in (found := lags(runs_of(pairs, 0.5))) and len(found) <= 2


def test_each_feature_space_gets_its_own_lags(rng):
    a, b, c = rng.standard_normal((3, 2000, 3))
    y = np.roll(a, 2, axis=0) + np.roll(b, 9, axis=0) + rng.standard_normal((2000, 3))
    run = cal.Run({"a": stream(a, 50), "b": stream(b, 50), "c": stream(c, 50)}, stream(y, 50))
    found = design([run], dict.fromkeys("abc", cal.Raw()))
    assert [(band.first, band.last) for band in found.bands] == [(2, 2), (9, 9), (2, 9)]
    assert "c 0.04 to 0.18 s like the others" in found.notes["lags"]


def test_events_in_a_fixed_rhythm_reach_their_first_peak(rng):
    onsets = np.arange(30.0)
    y = np.zeros((3000, 4))
    y[30::100] = 5
    run = cal.Run(cal.EventTable(onsets), stream(y + rng.standard_normal(y.shape), 100))
    assert 30 in (found := lags([run], features=cal.Events())) and found[-1] < 100


def test_invalid_samples_and_absent_channels_take_no_part(rng):
    (x, y), (other, wrong) = (simulate(rng, [900], late(k))[0] for k in (3, 8))
    valid = np.arange(1800) < 900
    run = cal.Run(stream(np.r_[x, other], 20), stream(np.r_[y, 50 * wrong], 20), valid=valid)
    assert lags([run]) == [3]
    pairs = simulate(rng, [400] * 3, late(3), channels=3)
    for channel, (_, y) in enumerate(pairs):
        y[:, channel] = np.nan
    assert lags(runs_of(pairs, 20), cleaning=cal.Cleaning(None, "shared", False)) == [3]


@pytest.mark.parametrize("gain", [0, 0.2])
def test_a_response_that_is_locked_to_repeated_clips_is_no_delay(rng, gain):
    clips, locked = smooth(rng, 360, 6, 0.5), smooth(rng, 360, 20, 0.5)
    weights, pairs = gain * rng.standard_normal((6, 20)), []
    for _ in range(5):
        order = rng.permutation(np.arange(360).reshape(6, 60)).ravel()
        noise = rng.normal(0, 0.3, locked.shape)
        pairs.append((clips[order], locked[order] + np.roll(clips[order], 4, 0) @ weights + noise))
    found = design(runs_of(pairs, 20))
    assert found.notes["lags"].endswith(": 0.2 s") if gain else "no delay" in found.notes["lags"]


@pytest.mark.parametrize("form", ["white", "smooth", "sparse"])
def test_noise_shows_no_delay(rng, form):
    def pair():
        if form == "sparse":
            return 1.0 * (rng.random((2000, 1)) < 0.005), rng.poisson(0.005, (2000, 2))
        return (smooth(rng, 300, 3, 0.9 * (form == "smooth")) for _ in range(2))

    found = [design(runs_of([pair(), pair()], 100)) for _ in range(20)]
    assert all(each.bands[0].first == 0 for each in found)
    assert sum("no delay showed" in each.notes["lags"] for each in found) >= 19


def test_a_shuffled_control_is_fitted_and_says_so(rng, caplog):
    pairs = [(rng.permutation(x), y) for x, y in simulate(rng, [600] * 4, late(3))]
    *training, test = runs_of(pairs, 50)
    model = cal.Encoder(cal.Raw()).fit(training)
    assert model.weights().lags[0] == 0 and abs(model.score(test).r.mean()) < 0.05
    assert "no delay showed" in caplog.text and "no delay showed" in model.info()["lags"]


def test_lags_are_asked_for_where_a_wrong_fit_could_pass(rng):
    from sklearn.linear_model import Ridge

    x = rng.standard_normal((1500, 2))
    squares = runs_of([(x, np.roll(x, 4, axis=0) ** 2)], 50)
    for regressor in (cal.KernelRidgeCV(), cal.BoostedVolterra(order=2)):
        with pytest.raises(cal.InputError, match=r"showed between the features.*give `lags`"):
            cal.Encoder(cal.Raw(), regressor=regressor).fit(squares)
    assert 0 in lags(squares) and 0 in lags(squares, regressor=Ridge())
    assert lags(runs_of([(x, np.exp(np.roll(x, 4, 0)))], 50), regressor=cal.KernelRidgeCV()) == [4]
    long = rng.standard_normal((20_000, 1))
    complex_cell = runs_of([(long, 0.12 * np.roll(long, 4) + np.roll(long, 7) ** 2)], 50)
    with pytest.raises(cal.InputError, match=r"only a faint delay of 0\.08 s.*give `lags`"):
        lags(complex_cell, regressor=cal.BoostedVolterra(order=2))
    leading = np.roll(x, -3, axis=0) + rng.standard_normal(x.shape)
    with pytest.raises(cal.InputError, match=r"0\.06 s before the features.*negative `lags`"):
        lags(runs_of([(x, leading)], 50))


@pytest.mark.parametrize(
    ("term", "last"),
    [
        (lambda x: np.roll(x[:, 1], 6) ** 2, 6),
        (lambda x: np.roll(x[:, 1] * x[:, 2], 30), 30),
        (lambda x: np.roll(x[:, 1], 4) * np.roll(x[:, 2], 12), 12),
        (lambda x: np.cos(2 * np.roll(x[:, 1], 9)), 9),
        (lambda x: 0, 1),
    ],
    ids=["square", "product", "product across lags", "cosine", "none"],
)
def test_a_nonlinear_regressor_gets_the_lags_of_nonlinear_terms(rng, term, last):
    x = rng.standard_normal((2000, 3))
    y = 0.5 * np.roll(x[:, 0], 1) + term(x) + rng.normal(0, 0.3, 2000)
    runs = runs_of([(x, y)], 100)
    found = lags(runs, regressor=cal.BoostedVolterra())
    assert found[0] == 1 and last <= found[-1] <= last + 2 and lags(runs) == [1]


def test_a_late_square_is_fitted_in_a_space_of_its_own_or_under_counts(rng):
    a, b = rng.standard_normal((2, 2000, 1))
    y = rng.poisson(np.exp(0.5 * np.roll(a, 1)) + np.roll(b, 8) ** 2)
    regressor = cal.BoostedVolterra()
    run = cal.Run({"a": stream(a, 20), "b": stream(b, 20)}, stream(y, 20))
    found = design([run], dict.fromkeys("ab", cal.Raw()), regressor=regressor)
    assert 1 in found.bands[0].lags and 8 in found.bands[1].lags
    counts = runs_of([(np.c_[a, b], y)], 20, kind="counts")
    assert lags(counts, regressor=regressor) == [*range(9)]


def test_lags_are_asked_for_where_products_cannot_show(rng):
    bars = rng.choice([-1.0, 1.0], (2000, 3))
    y = np.roll(bars[:, 0], 1) + np.roll(bars[:, 1], 4) * np.roll(bars[:, 2], 9)
    with pytest.raises(cal.InputError, match=r"two-valued.*give `lags`"):
        lags(runs_of([(bars, y)], 100), regressor=cal.BoostedVolterra())


@pytest.mark.parametrize(
    ("kind", "rate", "delay"),
    [("counts", 20, 8), ("counts", 200, 90), ("bold", 0.5, 0), ("bold", 1, 12)],
)
def test_the_true_kind_does_not_hide_an_unusual_delay(rng, kind, rate, delay):
    pairs = simulate(rng, [1200] * 3, late(delay), noise=0.3)
    if kind == "counts":
        pairs = [(x, rng.poisson(np.exp(0.7 * y))) for x, y in pairs]
    told, untold = runs_of(pairs, rate, kind=kind), runs_of(pairs, rate)
    model, plain = (cal.Encoder(cal.Raw()).fit(runs[:2]) for runs in (told, untold))
    assert model.score(told[2]).r.mean() > plain.score(untold[2]).r.mean() - 0.01 > 0.45
    assert model.info()["lags"].startswith("measured")
    assert cal.BackwardModel().fit(told[:2]).score(told[2]).r.mean() > 0.5


def test_the_usual_lags_stand_where_nothing_shows_beyond_them(rng, caplog):
    pairs = simulate(rng, [600] * 2, late(3))
    shuffled = [(rng.permutation(x), y) for x, y in pairs]
    for each in (pairs, shuffled, simulate(rng, [600] * 2, late(3), rho=0.95)):
        assert lags(runs_of(each, 20, kind="counts")) == [0, 1, 2, 3, 4]
        assert lags(runs_of(each, 0.5, kind="bold")) == [1, 2, 3, 4]
    leading = runs_of([(np.roll(x, 6, axis=0), y) for x, y in pairs], 20, kind="counts")
    assert cal.Encoder(cal.Raw()).fit(leading).weights().lags[[0, -1]].tolist() == [0, 0.2]
    assert "0.15 s before the features" in caplog.text


def test_what_a_response_is_said_to_be_gives_its_lags(rng):
    pairs = simulate(rng, [100] * 3, late(1))
    for kind, rate, expected in [
        ("bold", 0.5, [1, 2, 3, 4]),
        ("counts", 20, [0, 1, 2, 3, 4]),
        ("trials", 1, [0]),
    ]:
        runs = runs_of(pairs, rate, kind=kind)
        assert lags(runs) == lags([*runs_of(pairs[:1], rate), *runs[1:]]) == expected
    assert design(runs_of(pairs, 0.5, kind="bold")).cleaning == cal.Cleaning()
    assert lags(runs_of(pairs, 2, kind="counts")) == [1]
    with pytest.raises(cal.InputError, match=r'kind "bold", but .* kind "counts"'):
        lags([*runs_of(pairs, 1, kind="bold"), *runs_of(pairs, 1, kind="counts")])


def test_cleaning_follows_what_the_runs_need(rng):
    def cleaning(pairs):
        found = design(runs_of(pairs, 0.5)).cleaning
        return found.drift, found.baseline

    pairs, time = simulate(rng, [200] * 12, HRF), np.linspace(0, 1, 200)
    assert cleaning([(x, y + rng.normal(0, 5, 12)) for x, y in pairs]) == (None, "run")
    drifting = [(x, y + np.outer(time, rng.normal(0, 9, 12))) for x, y in pairs]
    assert cleaning(drifting) == (128, "run")
    levels, weights = rng.standard_normal((12, 5)), rng.standard_normal((5, 12))
    driven = [(x + at, y + at @ weights) for (x, y), at in zip(pairs, levels, strict=True)]
    assert cleaning(driven) == (None, "day")
    assert cleaning([(x, y - y.mean(axis=0)) for x, y in driven]) == (None, "run")
    slow = [np.outer(time - 0.5, rng.standard_normal(5)) for _ in range(12)]
    assert cleaning([(x, x @ weights + rng.normal(0, 0.1, (200, 12))) for x in slow])[0] is None


def test_trials_in_sorted_order_keep_their_levels(rng):
    figures, tuning = rng.standard_normal((10, 30)), rng.standard_normal((30, 40))
    x = figures.repeat(8, axis=0)
    found = design(runs_of([(x, x @ tuning + rng.normal(0, 2, (80, 40)))], 1))
    assert found.cleaning == cal.Cleaning(None, "day", False) and found.bands[0].last == 0


def a_study(seed):
    """Whole-numbered responses of any sort: late or not, with offsets and drift or without."""
    rng = np.random.default_rng(seed)
    rate, kernel = [(0.5, HRF), (1, late(0)), (60, late(3)), (200, HRF)][seed % 4]
    lengths = [*rng.permutation([rng.integers(30, 99), 400, 400, 400]), 400, 400]
    pairs = simulate(rng, lengths, kernel, rho=rng.choice([0, 0.8]), noise=rng.choice([1, 4, 30]))
    offsets, drift = rng.choice([0, 4], 2)
    return rate, [
        (x, np.round(4 * (y + rng.normal(0, 1, 12) * (offsets + drift * time[:, None]))))
        for x, y in pairs
        for time in [np.linspace(0, 1, len(x))]
    ]


def held_out_r(pairs, rate):
    runs = runs_of(pairs, rate)
    return cal.Encoder(cal.Raw()).fit(runs[:4]).score(runs[4:]).r


@pytest.mark.parametrize("seed", range(8))
def test_r_does_not_change_with_offset_scale_or_dtype(seed):
    rate, pairs = a_study(seed)
    expected, own = held_out_r(pairs, rate), np.geomspace(0.01, 100, 12)
    for change in (
        lambda y: y + 10_000,
        lambda y: y * 1e-6,
        lambda y: y * own - 7 * own[::-1],
        lambda y: y.astype(np.float32),
        lambda y: y.astype(np.int16),
        lambda y: (y + 1000).astype(np.uint16),
    ):
        found = held_out_r([(x, change(y)) for x, y in pairs], rate)
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_r_does_not_change_with_the_order_of_the_runs(seed):
    rate, pairs = a_study(seed)
    expected = held_out_r(pairs, rate)
    for order in ([3, 2, 1, 0, 5, 4], [1, 2, 3, 0, 4, 5], [2, 0, 3, 1, 4, 5]):
        found = held_out_r([pairs[at] for at in order], rate)
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_neither_chunks_nor_files_change_what_is_measured(rng, tmp_path):
    pairs = [(x, np.round(3 * y)) for x, y in simulate(rng, [500] * 3, HRF, rho=0.5)]
    filed = []
    for index, (x, y) in enumerate(pairs):
        np.savetxt(tmp_path / f"{index}.csv", y, "%d", ",")
        filed.append(cal.Run(stream(x, 60, chunk=7), cal.read_array(tmp_path / f"{index}.csv", 60)))
    assert design(filed).notes == design(runs_of(pairs, 60)).notes
    assert stream(pairs[0][1].astype(int), 60).kind == "signal"


def test_cross_validation_measures_within_each_fold(rng):
    """The one run that shows the delay cannot lend it to the fold that holds it out."""
    (x, y), *noise = simulate(rng, [600] * 3, late(30), noise=0.1)
    runs = runs_of([(x, y), *((x, rng.standard_normal(y.shape)) for x, y in noise)], 50)
    seen = []

    class Recording(cal.Encoder):
        def fit(self, runs, **options):
            model = super().fit(runs, **options)
            seen.append(30 in model.design.bands[0].lags)
            return model

    cal.cross_validate(Recording(cal.Raw()), runs, folds=3)
    assert sorted(seen) == [False, True, True]


def test_decoders_measure_the_delay_too(rng):
    *training, test = runs_of(simulate(rng, [400] * 4, late(5), noise=0.3), 64)
    for decoder in (cal.BackwardModel(), cal.LiveDecoder()):
        assert decoder.fit(training).score(test).r.min() > 0.8
    assert decoder.delay == 5 / 64
    patterns, runs = rng.standard_normal((3, 20)), []
    for shown in rng.integers(3, size=(4, 150)):
        events = cal.EventTable(2.0 * np.arange(150), 2, np.array(["a", "b", "c"])[shown])
        y = np.roll(patterns[shown], 3, axis=0) + rng.standard_normal((150, 20))
        runs.append(cal.Run(events, stream(y, 0.5)))
    classifier = cal.Classifier().fit(runs[:3])
    assert classifier.info()["delay"] == "6 s, measured on the training runs"
    assert classifier.score(runs[3]).accuracy > 0.9 < cal.Classifier().cross_validate(runs).accuracy
    categories = cal.CategoryDecoder(cal.Events()).fit(runs[:3])
    assert categories.info()["lags"].endswith(": 6 s")
    assert categories.score(runs[3], n_permutations=10).mean_auc > 0.95


@pytest.mark.parametrize(("delay", "used"), [(0, "0 s"), (3, "4 s"), (6, "12 s")])
def test_a_classifier_follows_bold_that_was_moved(rng, delay, used):
    patterns, runs = rng.standard_normal((3, 20)), []
    for shown in rng.integers(3, size=(3, 150)):
        events = cal.EventTable(2.0 * np.arange(150), 2, np.array(["a", "b", "c"])[shown])
        y = np.roll(patterns[shown], delay, axis=0) + rng.standard_normal((150, 20))
        runs.append(cal.Run(events, stream(y, 0.5, kind="bold")))
    assert cal.Classifier().fit(runs).info()["delay"].startswith(used)


def test_a_classifiers_folds_each_measure_their_delay(rng):
    """Each of two runs has a delay of its own, so neither is right for the other."""
    patterns, runs = rng.standard_normal((2, 20)), []
    for delay, shown in zip((2, 6), rng.integers(2, size=(2, 300)), strict=True):
        events = cal.EventTable(np.arange(300), 1, np.array(["a", "b"])[shown])
        y = np.roll(patterns[shown], delay, axis=0) + rng.standard_normal((300, 20))
        runs.append(cal.Run(events, stream(y, 1)))
    held = cal.Classifier().cross_validate(runs)
    assert np.bincount(held.fold).tolist() == [300 - 6, 300 - 2]
    assert held.by_fold.max() < 0.6


def by_command_line(study, text):
    study.write_text(text)
    result = CliRunner().invoke(app, ["fit", str(study)])
    assert result.exit_code == 0, result.output
    summary = json.loads((study.parent / f"{study.stem}-results/summary.json").read_bytes())
    return summary["scores"]["r"]["mean"], result.output


def test_the_command_line_shows_the_lags_that_it_found(rng, tmp_path):
    for run, (x, y) in enumerate(simulate(rng, [300] * 3, late(4), noise=0.5)):
        np.save(tmp_path / f"x{run}.npy", x)
        np.save(tmp_path / f"y{run}.npy", y)
    text = """
    held_out = [2]
    stimulus = { path = "x{run}.npy", rate = 40 }
    response = { path = "y{run}.npy", rate = 40 }
    features.raw = {}
    """
    r, output = by_command_line(tmp_path / "study.toml", text)
    assert r > 0.78 and "Lags: measured on the training runs: 0.1 s" in output


def test_real_auditory_units_need_no_lags(data, tmp_path):
    folder, held_out = data / "a1_ferret_harper2016", [2, 7, 12, 17]
    spikes, runs = np.load(folder / "spikes.npz"), []
    sounds, units = spikes["sound"], np.unique(spikes["unit"], return_inverse=True)[1]
    edges, times = [np.arange(250, 5001, 5), np.arange(74)], spikes["time_ms"]
    for sound in range(20):
        mean = np.histogram2d(times[sounds == sound], units[sounds == sound], edges)[0] / 20
        np.save(tmp_path / f"{sound:02}.npy", mean)
        played = cal.read_audio(folder / f"sound{sound:02}.wav")
        runs.append(cal.Run(played, stream(mean, 200, start=0.25), trim=True))
    encoder = cal.Encoder(cal.Spectrogram(24, 400, 22000, window=0.01, rate=200))
    model = encoder.fit([run for sound, run in enumerate(runs) if sound not in held_out])
    r = model.score([runs[sound] for sound in held_out]).r.mean()
    text = f"""
    held_out = {held_out}
    trim = true
    stimulus = '{folder}/sound{{run}}.wav'
    response = {{ path = "{{run}}.npy", rate = 200, start = 0.25 }}
    [features.spectrogram]
    bands = 24
    low = 400
    high = 22000
    window = 0.01
    rate = 200
    """
    assert r > 0.4
    assert by_command_line(tmp_path / "a1.toml", text)[0] == pytest.approx(r, abs=1e-3)


def test_real_bold_needs_no_lags(data, tmp_path):
    folder = data / "haxby2001"
    events, bold = "events/sub-1_task-objectviewing_run-{}_events.tsv", "runs/run-{}_bold.nii.gz"
    read = [
        cal.Run(
            cal.read_events(folder / events.format(f"{run:02}")),
            cal.read_fmri(folder / bold.format(f"{run:02}"), mask=folder / "mask.nii.gz"),
        )
        for run in range(1, 13)
    ]
    plain = [cal.Run(run.stimulus, stream(np.asarray(run.response), 0.4)) for run in read]
    for runs in (read, plain):
        assert cal.Encoder(cal.Events()).fit(runs[:9]).score(runs[9:]).r.mean() > 0.188
    text = f"""
    held_out = [10, 11, 12]
    stimulus = '{folder / events.format("{run}")}'
    response = {{ path = '{folder / bold.format("{run}")}', mask = '{folder}/mask.nii.gz' }}
    features.events = {{}}
    """
    assert by_command_line(tmp_path / "haxby.toml", text)[0] > 0.188


def test_an_excerpt_of_a_chunked_array_is_that_of_the_whole():
    import dask.array as da

    values, rows = np.random.default_rng(0).random((90, 200)), np.arange(3, 90, 7)
    chunked = as_matrix(cal.Stream.from_array(da.from_array(values, chunks=16), 1))
    np.testing.assert_array_equal(read_excerpt(chunked, rows, 9), read_excerpt(values, rows, 9))
