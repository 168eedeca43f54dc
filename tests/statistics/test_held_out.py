"""Nothing that was fitted is scored as if it were held out."""

import numpy as np
import pytest

import calcarine as cal
from streams import seen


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
    monkeypatch.setattr(seen, "_MOST_STRETCHES", 2)
    gappy = sim.run(x, y, valid=~np.isin(np.arange(200), [0, 20, 50, 51, 199]))
    assert [each[1:] for each in seen.stretches_of(gappy)] == [(1, 50), (52, 199)]
