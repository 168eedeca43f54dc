"""The commands for electrophysiology, on simulated units."""

import numpy as np
import pandas as pd

import calcarine as cal
from calcarine.study.file import read_study
from calcarine.study.finding import find_runs
from calcarine.study.runs import open_runs


def save_spikes(path, starts, counts):
    """`counts` is (bins, units). Each bin's spikes fall within 40 ms of its start."""
    row, unit = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), counts.shape[1])
    times = starts[row] + np.random.default_rng(0).uniform(0.001, 0.04, len(row))
    pd.DataFrame({"unit": np.array(list("abc"))[unit], "time": times}).to_csv(path, index=False)


def test_sites_are_judged_by_their_training_trials(lab, command):
    random, shown, onsets = np.random.default_rng(0), np.arange(120) % 12, 1 + np.arange(120) / 2
    np.save(lab.folder / "images.npy", np.arange(12.0)[:, None])
    pd.DataFrame({"onset": onsets, "image": shown}).to_csv(lab.folder / "trials.csv", index=False)
    for day in (1, 2, 3):  # a loses its tuning on the held-out day, and b on day 2
        means = 1 + np.outer(shown, [day != 3, day != 2, 0])
        save_spikes(lab.folder / f"spikes{day}.csv", onsets + 0.1, random.poisson(means))
    text = """
    held_out = 3
    stimulus = { path = "images.npy", rate = 1 }
    response = { path = "spikes{day}.csv", trial_table = "trials.csv", window = [0.07, 0.17] }
    features.raw = {}
    """
    printed = command("quality", lab.study(text=text), "--blank", -0.1, 0, "--out", lab.out)
    assert "1 of 3 units" in printed and '["a"]' in printed
    table = pd.read_csv(lab.out / "units.tsv", sep="\t")
    trials = cal.read_spikes(lab.folder / "spikes2.csv").trials(onsets, shown)
    expected = cal.site_quality(trials.rates(0.07, 0.17), trials.rates(-0.1, 0))
    np.testing.assert_allclose(table.query("day == 2").reliability, expected.reliability)
    assert table.day.tolist() == [1, 1, 1, 2, 2, 2]


def test_a_unit_that_changes_between_days_is_found(lab, command):
    random, times = np.random.default_rng(0), np.arange(400) / 20
    drive = 4 * (random.random((400, 3)) < 0.3)
    np.save(lab.folder / "clip.npy", drive)
    np.save(lab.folder / "frames.npy", times)
    for day, run in np.ndindex(2, 2):
        counts = random.poisson(0.2 + drive[:, [0, 1 + day]])
        save_spikes(lab.folder / f"spikes{day}-{run}.csv", times, counts)
    text = """
    lags = [0, 0.5]
    stimulus = { path = "clip.npy", rate = 20 }
    response = { path = "spikes{day}-{run}.csv", frame_times = "frames.npy" }
    features.raw = {}
    """
    printed = command("quality", lab.study(text=text))
    assert "changed 1" in printed and '["a"]' in printed
    assert "two runs on each" in command("quality", lab.study(text=text + "exclude = 1"), code=1)

    times[100] = np.nan  # a dropped frame spoils as many samples as the lags reach
    np.save(lab.folder / "frames.npy", times)
    study = read_study(lab.study(text=text))
    valid = open_runs(study, find_runs(study))[0].valid
    assert not valid[100:111].any() and valid[112:].all()


def test_detected_spikes_are_written_for_a_study(lab, command, monkeypatch):
    values = np.random.default_rng(0).normal(size=(20_000, 2))
    values[1000::2000, 0] -= 60
    voltage = cal.Stream.from_array(values, 20_000)
    monkeypatch.setattr("streams.io.voltage.read_voltage", lambda *_, **__: voltage)
    arguments = ["detect", "x.rhd", "--out", lab.folder / "s.h5", "--threshold", -15]
    assert "events    10" in command(*arguments, "--noise", "mad")
    assert "--overwrite" in command(*arguments, code=1)
    np.save(lab.folder / "clip.npy", np.arange(10.0))
    text = """
    stimulus = { path = "clip.npy", rate = 10 }
    response = { path = "s.h5", frame_times = 0 }
    features.raw = {}
    """
    study = read_study(lab.study(text=text))
    np.testing.assert_array_equal(open_runs(study, find_runs(study))[0].response, [[1, 0]] * 10)


def test_the_best_channels_of_a_model_are_probed(lab, command):
    random = np.random.default_rng(0)
    frames = random.normal(size=(400, 8, 8))
    cells = np.c_[random.normal(size=400), frames[:, 1:4, 4:7].sum(axis=(1, 2))]
    runs = [cal.Run(*(cal.Stream.from_array(each, 10) for each in (frames, cells)))]
    cal.Encoder(cal.Raw(), cal.Lags(0, 0)).fit(runs).save(lab.folder / "model.zarr")
    arguments = ["probe", lab.folder / "model.zarr", "--experiment", "gratings"]
    command(*arguments, "--best", 1, "--out", lab.out)
    (row,) = pd.read_csv(lab.out / "tuning.tsv", sep="\t").itertuples()
    assert row.channel == 1 and abs(row.row - 2) < 1 and abs(row.column - 5) < 1
    assert (lab.out / row.picture).exists()
    assert "has no channel 'x'" in command(*arguments, "--channel", "x", code=1)
