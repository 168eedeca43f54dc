"""The commands for electrophysiology, on simulated units."""

import json
import os

import numpy as np
import pandas as pd
import pytest

import calcarine as cal
from calcarine.study.file import read_study
from calcarine.study.finding import find_runs
from calcarine.study.runs import open_runs
from streams.ephys.spike_files import reader as spikes


def save_spikes(path, starts, counts):
    """`counts` is (bins, units). Each bin's spikes fall within 40 ms of its start."""
    row, unit = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), counts.shape[1])
    times = starts[row] + np.random.default_rng(0).uniform(0.001, 0.04, len(row))
    pd.DataFrame({"unit": np.array(list("abc"))[unit], "time": times}).to_csv(path, index=False)


def test_sites_are_judged_by_their_training_trials(lab, command, monkeypatch):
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
    read, reader = [], spikes.read_table
    monkeypatch.setattr(spikes, "read_table", lambda *given: read.append(given) or reader(*given))
    units = lab.folder / "units"
    printed = command("quality", lab.study(text=text), "--blank", -0.1, 0, "--out", units)
    assert len(read) == 3
    assert "1 of 3 units" in printed and '["a"]' in printed
    table = pd.read_csv(units / "units.tsv", sep="\t")
    trials = cal.read_spikes(lab.folder / "spikes2.csv").trials(onsets, shown)
    expected = cal.site_quality(trials.rates(0.07, 0.17), trials.rates(-0.1, 0))
    np.testing.assert_allclose(table.query("day == 2").reliability, expected.reliability)
    assert table.day.tolist() == [1, 1, 1, 2, 2, 2]

    command("fit", lab.study(text=text, swap=("window", 'units = ["a"], window')))
    assert "Wrote" in command("report", lab.out, units)

    cut = ("held_out = 3", "parts = 2\nheld_out = { part = 1 }\ncensor = [60]")
    command("quality", lab.study(text=text, swap=cut), "--out", units, "--overwrite")
    table = pd.read_csv(units / "units.tsv", sep="\t")
    expected = cal.site_quality(trials[61:].rates(0.07, 0.17))
    np.testing.assert_allclose(table.query("day == 2").reliability, expected.reliability)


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


def test_a_fit_made_under_earlier_defaults_carries_on(lab, command, monkeypatch):
    random, times = np.random.default_rng(0), np.arange(200) / 20
    np.save(lab.folder / "frames.npy", np.where(np.arange(200) == 100, np.nan, times))

    def record(run):
        np.save(lab.folder / f"clip{run}.npy", clip := random.random((200, 2)))
        save_spikes(lab.folder / f"spikes{run}.csv", times, random.poisson(1 + 3 * clip))

    text = """
    held_out = 2
    lags = [0, 0.6]
    stimulus = { path = "clip{run}.npy", rate = 20 }
    response = { path = "spikes{run}.csv", frame_times = "frames.npy" }
    features.raw = {}
    """
    record(1), record(2)
    with monkeypatch.context() as earlier:
        earlier.setattr("calcarine.study.file.Study.usual_settle", 0.3)
        fitted = cal.fit_study(study := lab.study(text=text))
    del fitted.summary["settle"]
    (lab.out / "summary.json").write_text(json.dumps(fitted.summary))
    np.testing.assert_allclose(cal.score_study(lab.out, study).scores.r, fitted.scores.r, 1e-5)
    os.utime(lab.folder / "spikes1.csv", (0, 0))  # as when the folder is copied
    record(3)
    model = cal.update_study(study).model
    assert [run.samples for run in model.runs] == [fitted.model.runs[0].samples] * 2
    command("update", lab.study(text=text, swap=('.npy" }', '.npy", settle = 0.3 }')))
    other = lab.study(text=text, swap=('.npy" }', '.npy", settle = 0.6 }'))
    assert "`response.settle` is 0.6" in command("update", other, code=1)


def test_spelling_out_a_default_does_not_stop_an_update(lab, command):
    for run in (1, 2):
        np.save(lab.folder / f"x{run}.npy", x := np.random.default_rng(run).normal(size=(60, 2)))
        np.save(lab.folder / f"y{run}.npy", 2 * x)
    text = """
    {top}
    stimulus = { path = "x{run}.npy", rate = 1 }
    response = { path = "y{run}.npy", rate = 1 {bottom}}
    features.raw = {}
    """
    command("fit", lab.study(text=text))
    assert "every run" in command(
        "update", lab.study("lags = [0, 0]", ", time_axis = 0", text=text)
    )
    assert "features.raw.lags" in command("update", lab.study("lags = [0, 1]", text=text), code=1)


def test_detected_spikes_are_written_for_a_study(lab, command, monkeypatch):
    values = np.random.default_rng(0).normal(size=(20_000, 2))
    values[1000::2000, 0] -= 60
    voltage = cal.Stream.from_array(values, 20_000)
    monkeypatch.setattr("streams.ephys.voltage.reader.read_voltage", lambda *_, **__: voltage)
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


@pytest.mark.parametrize(
    ("held_out", "kept"),
    [("[]", '["a"]'), ("[1]", '["a", "c"]'), ('"cross-validation"', '["a", "c"]')],
)
def test_runs_that_are_to_be_scored_drop_no_unit_for_being_weak(lab, command, held_out, kept):
    """Unit a is steady, b changes, and c is noise."""
    random, times = np.random.default_rng(0), np.arange(400) / 20
    drive = 4 * (random.random((400, 4)) < 0.3) * [1, 1, 1, 0]
    np.save(lab.folder / "clip.npy", drive)
    np.save(lab.folder / "frames.npy", times)
    for day, run in np.ndindex(2, 2):
        counts = random.poisson(0.2 + drive[:, [0, 1 + day, 3]])
        save_spikes(lab.folder / f"spikes{day}-{run}.csv", times, counts)
    text = f"""
    held_out = {held_out}
    lags = [0, 0.5]
    stimulus = {{ path = "clip.npy", rate = 20 }}
    response = {{ path = "spikes{{day}}-{{run}}.csv", frame_times = "frames.npy" }}
    features.raw = {{}}
    """
    assert kept in command("quality", lab.study(text=text))
