"""Nothing that was fitted is scored as if it were held out."""

import numpy as np
import pytest

import calcarine as cal
from encoding.holdout import recordings
from encoding.scorer import Scorer


def test_a_training_score_has_to_be_asked_for(sim, tmp_path):
    x, y = sim.series(120, 100), sim.series(120, 20)
    train, test = sim.run(x[:60], y[:60]), sim.run(x[60:], y[60:])
    cal.Encoder(cal.Raw(), regressor=cal.RidgeCV([1e-3])).fit(train).save(
        tmp_path / "model", updatable=False
    )
    model, again = cal.load(tmp_path / "model"), sim.run(x[:60], y[:60].copy())
    with pytest.raises(cal.InputError, match=r"fitted on samples of .* allow_fitted=True"):
        model.score([test, again])
    assert model.score(again, allow_fitted=True).r.min() > 0.99
    assert abs(model.score(test).r.mean()) < 0.1


def test_no_statistic_takes_training_runs(sim):
    runs = sim.planted(3)
    spaces = cal.Encoder({"a": cal.Raw(), "b": cal.Raw()})
    model = cal.Encoder(cal.Raw()).fit(runs[:2])
    repeat = cal.Run(runs[1].stimulus, runs[2].response)
    for call in (
        lambda: cal.permutation_test(model, runs[1:]),
        lambda: cal.bootstrap(model, runs[1:]),
        lambda: cal.compare([model.predict(run) for run in runs[1:]], model, runs[1:]),
        lambda: cal.noise_ceiling([runs[1], repeat], model),
        lambda: cal.partition_variance(spaces, runs[:2], runs[1:]),
        lambda: cal.cross_validate(
            spaces, [*runs, cal.Run(sim.planted(1)[0].stimulus, runs[0].response)]
        ),
    ):
        with pytest.raises(cal.InputError, match="not be held-out"):
            call()


def test_one_recording_may_be_split_by_its_valid_samples(sim, monkeypatch):
    x = sim.series(200, 3)
    y, chosen = x + 0.1 * sim.series(200, 3), sim.rng.random(200) < 0.7
    train, test = sim.run(x, y, valid=chosen), sim.run(x, y, valid=~chosen)
    model = cal.Encoder(cal.Raw()).fit(train)
    scores = model.score(test)
    assert scores.n_samples == np.sum(~chosen) and scores.r.min() > 0.98
    with pytest.raises(cal.InputError, match="fitted on samples"):
        model.score(sim.run(x, y, valid=~chosen | (np.cumsum(chosen) == 90)))
    monkeypatch.setattr(recordings, "_MOST_STRETCHES", 5)
    model = cal.Encoder(cal.Raw()).fit(train)
    assert len(Scorer.of(model).seen) == 5 and model.score(test).r.min() > 0.98
    with pytest.raises(cal.InputError, match="fitted on samples"):
        model.score(sim.run(x, y))


@pytest.mark.parametrize("window", [[1], np.hanning(25)], ids=["counts", "smoothed"])
def test_trials_with_the_same_few_spikes_are_not_one_recording(sim, window):
    spikes = np.zeros((8, 3000))
    spikes[2:, 15] = 1  # two silent trials, two with one spike, and four that go on to more
    spikes[4:, 100:] = sim.rng.random((4, 2900)) < 0.04
    x, y = sim.series(3000, 2), [np.convolve(each, window, "same") for each in spikes]
    runs = [sim.run(x, each) for each in y]
    model = cal.Encoder(cal.Raw(), repeats="apart").fit(runs[::2])
    assert model.score(runs[1::2]).n_samples == 12000
    recordings.refuse_overlap(runs)
    with pytest.raises(cal.InputError, match="fitted on samples"):
        model.score(sim.run(x[:2500], y[4][:2500].copy()))
