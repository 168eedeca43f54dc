"""Trials with several factors, encoding over time, and rasters. The units are simulated."""

import numpy as np
import pandas as pd
import pytest

import calcarine as cal

WINDOW, WIDTH = (-0.1, 0.3), 0.1


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    factors = {"object": rng.choice(["car", "$face$"], 400), "side": rng.choice([1, 2], 400)}
    return pd.DataFrame({"onset": 1 + np.arange(400.0), **factors})


@pytest.fixture(scope="module")
def spikes(table):
    """Both fire at 10 Hz. Unit a adds 60 Hz for cars at 0 to 0.1 s, and b for side 2 after 0.2."""
    rng = np.random.default_rng(1)

    def train(chosen, start):
        onsets = table.onset[chosen].to_numpy()
        evoked = onsets.repeat(rng.poisson(6, len(onsets))) + start
        return np.r_[rng.uniform(0, 402, 4020), evoked + rng.uniform(0, 0.1, len(evoked))]

    trains = {"a": train(table.object == "car", 0), "b": train(table.side == 2, 0.2)}
    return cal.Spikes.from_times(trains)


@pytest.fixture(scope="module")
def fitted(spikes, table):
    trials = spikes.trials(table, ["object", "side"])
    spaces = {"object": "object", "side": "side"}
    train, test = (t.run(spaces, *WINDOW, width=WIDTH) for t in (trials[:300], trials[300:]))
    model = cal.Encoder(dict.fromkeys(spaces, cal.Events())).fit(train)
    return model, test, trials[300:]


def test_a_table_gives_factors_however_it_comes(spikes, table, tmp_path):
    table.assign(side=table.side + 0.0).to_csv(tmp_path / "trials.csv", index=False)
    for given in (table, table.to_dict("list"), tmp_path / "trials.csv"):
        trials = spikes.trials(given)
        assert trials.by("side").stimuli.tolist() == [1, 2]
        assert trials.by("object", "side").stimuli[-1] == "car, 2"
    events = cal.read_factors(tmp_path / "trials.csv", ["side", "object:side"])
    assert len(events.types) == 6


def test_bad_tables_are_refused(spikes, table):
    with pytest.raises(cal.InputError, match="needs a column `onset`"):
        spikes.trials(table.drop(columns="onset"))
    with pytest.raises(cal.InputError, match="no factor 'colour'"):
        spikes.trials(table, "colour")
    with pytest.raises(cal.InputError, match="trial 5 has no 'side'"):
        spikes.trials(table.assign(side=table.side.where(table.index != 5)), "side")
    with pytest.raises(cal.InputError, match="cannot be averaged"):
        spikes.trials(table, "object").run("side", 0, 0.1, average=True)


def test_each_factor_is_found_at_its_own_time(fitted):
    model, test, _ = fitted
    course = cal.scores_over_time(model.score(test))
    np.testing.assert_allclose(course.times, [-0.05, 0.05, 0.15, 0.25])
    assert np.argwhere(course.r2_by_space["object"] > 0.1).tolist() == [[1, 0]]
    assert np.argwhere(course.r2_by_space["side"] > 0.1).tolist() == [[3, 1]]
    assert course.maps["peak_time"].tolist() == [0.05, 0.25]
    course.plot().canvas.draw()


def test_rasters_have_the_prediction_beside_them(fitted):
    model, test, trials = fitted
    drawn = cal.rasters(trials, *WINDOW, WIDTH, model=model, shown=test)
    expected = np.full((4, 4, 2), 10.0)
    expected[2:, 1, 0] = expected[1::2, 3, 1] = 70
    np.testing.assert_allclose(drawn.predicted, expected, atol=6)
    figure = drawn.plot("a")
    figure.canvas.draw()
    marks = sum(len(line.get_xdata()) for line in figure.axes[0].lines)
    assert marks == np.asarray(trials.counts(*WINDOW))[:, 0].sum()
    with pytest.raises(cal.InputError, match=r"in bins of 0\.1 s"):
        cal.rasters(trials, *WINDOW, 0.05, model=model, shown=test)


def test_a_continuous_model_predicts_the_psths_too(spikes, table):
    events = cal.EventTable(table.onset, 0.1, table.object)
    run = cal.Run(events, spikes.bin(10, 0, 402))
    model = cal.Encoder(cal.Events(), cal.Lags(0, 0.2)).fit(run)
    trials = spikes.trials(table, "object")
    drawn = cal.rasters(trials, *WINDOW, WIDTH, model=model, shown=run)
    np.testing.assert_allclose(drawn.predicted, drawn.psth.rates, atol=2.5)
    assert drawn.predicted[1, 1, 0] == pytest.approx(70, abs=5)


def test_a_study_of_factors_draws_its_course_and_rasters(spikes, table, tmp_path):
    spikes.save(tmp_path / "spikes.h5")
    for run, rows in enumerate([table[:300], table[300:]]):
        rows.to_csv(tmp_path / f"trials{run}.csv", index=False)
    (tmp_path / "study.toml").write_text("""
    held_out = 1
    [response]
    path = "spikes.h5"
    trial_table = "trials{run}.csv"
    window = [-0.1, 0.3]
    width = 0.1
    [features.events]
    stimulus = { path = "trials{run}.csv", factors = ["object", "side"] }
    """)
    cal.fit_study(tmp_path / "study.toml")
    out = tmp_path / "study-results"
    scores = pd.read_csv(out / "scores.tsv", sep="\t")
    assert scores.name[scores.r2 > 0.3].tolist() == ["a at 0.05 s", "b at 0.25 s"]
    assert {"rasters.png", "time_course.png"} <= {path.name for path in out.iterdir()}


def test_a_study_cuts_one_table_of_factors_into_parts(spikes, table, fitted, tmp_path):
    spikes.save(tmp_path / "spikes.h5")
    table.to_csv(tmp_path / "trials.csv", index=False)
    (tmp_path / "study.toml").write_text("""
    parts = 4
    held_out = { part = 4 }
    response = { path = "spikes.h5", trial_table = "trials.csv", window = [-0.1, 0.3], width = 0.1 }
    features.events.stimulus = { path = "trials.csv", factors = ["object", "side"] }
    """)
    cal.fit_study(tmp_path / "study.toml")
    scores = pd.read_csv(tmp_path / "study-results/scores.tsv", sep="\t")
    assert scores.name[scores.r2 > 0.3].tolist() == ["a at 0.05 s", "b at 0.25 s"]
    np.testing.assert_allclose(scores.r2, fitted[0].score(fitted[1]).r2, atol=0.04)
    assert (tmp_path / "study-results/rasters.png").exists()


def test_no_default_lag_reaches_back_to_other_trials(spikes, table):
    """At 20 images a second, the usual lags of counts would span five trials."""
    images = cal.Stream.from_array(np.eye(2), 20)
    run = spikes.trials(table.onset, (table.object == "car") + 0).run(images, 0, 0.1)
    assert list(cal.Encoder(cal.Raw()).fit(run).design.bands[0].lags) == [0]


def test_a_missing_factor_names_its_file(spikes, table, tmp_path):
    table.to_csv(tmp_path / "trials.csv", index=False)
    with pytest.raises(cal.InputError, match=r"trials.csv: the trials have no factor 'size'"):
        spikes.trials(tmp_path / "trials.csv", "size")
