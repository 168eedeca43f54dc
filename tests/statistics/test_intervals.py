import numpy as np
import pytest
from scipy import stats

import calcarine as cal
from encoding.scores import ReadAhead
from streams.matrices import Flattened


def test_intervals_cover_the_truth_and_equal_models_tie(sim):
    a, b, noise = ([sim.series(300, 1500, 0.7) for _ in range(2)] for _ in range(3))
    runs = [sim.run(None, x + y + 2**0.5 * e) for x, y, e in zip(a, b, noise, strict=True)]
    found = cal.bootstrap(a, runs)
    assert 0.93 < np.mean((found.r_low < 0.5) & (found.r_high > 0.5)) < 0.97
    assert 0.93 < np.mean((found.r2_low < 0.25) & (found.r2_high > 0.25)) < 0.97
    tie = cal.compare(a, b, runs)
    assert 0.035 < np.mean(tie.p < 0.05) < 0.065
    np.testing.assert_array_equal(tie.p < 0.05, (tie.low > 0) | (tie.high < 0))


def test_blocks_that_share_a_baseline_do_not_narrow_the_interval(sim):
    """All variance lies in the levels of each run's two blocks, which mirror each other."""
    a, b, y = ([sim.series(2, 1000).repeat(3, axis=0) for _ in range(20)] for _ in range(3))
    found = cal.compare(a, b, [sim.run(None, each) for each in y], block=6, n_resamples=300)
    error = (found.high - found.low) / 2 / stats.t.ppf(0.975, 39)
    assert np.mean(error**2) / found.difference.var() == pytest.approx(1, abs=0.2)  # not a half


def test_the_estimates_are_the_models_scores_at_any_budget(sim):
    weights, runs = sim.series(3, 4) / 4, []
    for index in range(5):
        x = sim.series(100, 3)
        y = sim.rng.poisson((1 + index) * np.exp(x @ weights)).astype(float)
        y[:, 3] = 1
        y[:, 2] = np.nan if index == 4 else y[:, 2]
        runs.append(sim.run(x, y, "counts", labels={"day": index}, valid=x[:, 0] < 1.5))
    shared = cal.Cleaning(None, "shared", False)
    model = cal.Encoder(cal.Raw(), cleaning=shared).fit(runs[:3])
    scores, found = model.score(runs[3:]), cal.bootstrap(model, runs[3:])
    np.testing.assert_allclose([found.r, found.r2], [scores.r, scores.r2], atol=1e-9)
    assert np.isfinite(found.table).all(axis=1).tolist() == [True, True, True, False]
    assert found.mean_r.value == pytest.approx(np.nanmean(scores.r))
    assert found.table.equals(cal.bootstrap(model, runs[3:], memory="1kB").table)


def test_copies_of_a_channel_do_not_narrow_the_mean(sim):
    a, b = sim.series(300, 1), sim.series(300, 1)
    y = a + 0.8 * b + sim.series(300, 1)
    one = cal.compare(a, b, sim.run(None, y))
    many = cal.compare(np.tile(a, 600), np.tile(b, 600), sim.run(None, np.tile(y, 600)))
    np.testing.assert_allclose(
        [many.mean.low, many.mean.high, many.mean.p], [one.low[0], one.high[0], one.p[0]]
    )


def test_a_model_against_a_baseline_and_against_itself(sim):
    runs = sim.planted(5)
    model = cal.Encoder(cal.Raw()).fit(runs[:3])
    noise = [sim.series(120, 6) for _ in runs[3:]]
    better = cal.compare(model, noise, runs[3:], metric="r2")
    np.testing.assert_allclose(better.a, model.score(runs[3:]).r2, atol=1e-9)
    assert better.low.min() > 0 and better.mean.p < 1e-4
    swapped = cal.compare(noise, model, runs[3:], metric="r2")
    np.testing.assert_allclose(swapped.high, -better.low)
    same = cal.compare(model, [model.predict(run) for run in runs[3:]], runs[3:])
    assert same.p.min() > 0.99 and same.mean.value == 0


def test_unlike_responses_and_bad_settings_are_refused(sim):
    runs = sim.planted(4)
    plain = cal.Encoder(cal.Raw()).fit(runs[:2])
    cleaned = cal.Encoder(cal.Raw(), cleaning=cal.Cleaning()).fit(runs[:2])
    with pytest.raises(cal.InputError, match="same `cleaning`"):
        cal.compare(plain, cleaned, runs[2:])
    with pytest.raises(cal.InputError, match="between 0 and 1"):
        cal.bootstrap(plain, runs[2:], confidence=95)
    with pytest.raises(cal.InputError, match="hold 2 blocks"):
        cal.bootstrap(plain, runs[2:], block=1000)


def test_predictions_read_ahead_in_few_calls(sim):
    values, calls = sim.series(1000, 3), []

    def counted(block):
        calls.append(len(block))
        return block

    stream = cal.Stream.from_array(values, 1).map_blocks(counted, sample_shape=(3,), dtype=float)
    ahead = ReadAhead(Flattened(stream), budget=10**9)
    read = [ahead[first : first + 90, 1:] for first in range(0, 1000, 90)]
    np.testing.assert_array_equal(np.concatenate(read), values[:, 1:])
    assert calls == [450, 450, 100]
