"""The three tests on simulated data that are not steady, dense or independent."""

import numpy as np
import pytest
from statistics_errors import designs, three_tests

import calcarine as cal
from encoding.statistics.held_out import HeldOutPairs
from streams.compute.devices import HOST

DESIGNS = {design.name: design for design in designs()}


@pytest.mark.parametrize(
    "name",
    [
        "a clip shown 10 times",
        "a clip 8 times in a run",
        "10 clips in 6 orders",
        "100 images in 8 orders",
        "the same through lags",
        "a repeated clip beside others",
        "sparse: 0.2 meetings expected",
        "sparse, events of either sign",
        "sparse and slow",
        "5 times as loud for a tenth",
        "smooth, 3 times as loud in blocks",
        "own offsets, 2 runs",
        "own offsets, 3 runs",
        "a random walk, 1 x 1,000",
        "one walk among 4 runs",
        "a walk under noise, 1 x 1,000",
    ],
)
def test_little_is_found_in_null_data(name):
    design = DESIGNS[name]
    y, a, b = design.draw(np.random.default_rng(0), 1000)
    assert max(three_tests(a, b, design.runs(y))) < 0.075


def test_a_chance_meeting_of_a_spike_and_an_event_is_no_discovery(sim):
    events, spikes = sim.rng.random((2, 2000, 2000)) < np.reshape([0.01, 0.003], (2, 1, 1))
    p = cal.permutation_test(events * 1.0, sim.run(None, spikes * 1.0)).p
    assert np.mean(p < 0.01) < 0.015


def test_sparse_spikes_that_follow_sparse_events_are_found(sim):
    events = (sim.rng.random((2000, 200)) < 0.01) * 1.0
    run = sim.run(None, sim.rng.poisson(0.01 + 0.6 * events) * 1.0)
    assert cal.permutation_test(events, run).significant().mean() > 0.95
    assert np.mean(cal.bootstrap(events, run).r_low > 0) > 0.85


def test_offsets_of_days_under_one_baseline_are_no_evidence(sim):
    y, a = (
        [level + sim.series(40, 1000) for level in sim.series(3, 1000).repeat(4, axis=0)]
        for _ in range(2)
    )
    runs = [sim.run(sim.series(40, 1), y[i], labels={"day": i // 4}) for i in range(12)]
    like = cal.Encoder(cal.Raw(), lags=cal.Lags(0, 0), cleaning=cal.Cleaning(None, "shared", False))
    tie = cal.compare(a, like.fit(sim.run(sim.series(99, 1), sim.series(99, 1000))), runs)
    assert np.std(tie.a) > 0.15  # the offsets count in r
    assert np.mean(tie.p < 0.05) < 0.07


def test_intervals_allow_for_drift_and_confounds(sim):
    runs = [
        sim.run(None, sim.series(200, 2000, 0.6), "bold", confounds=sim.series(200, 12, 0.9))
        for _ in range(3)
    ]
    found = cal.bootstrap([sim.series(200, 2000, 0.9) for _ in runs], runs)
    assert 0.035 < np.mean((found.r_low > 0) | (found.r_high < 0)) < 0.07


def test_showings_add_power_and_what_differs_between_them_is_tested(sim):
    clip, locked = sim.series(100, 40), sim.series(100, 300)
    pupil = [sim.series(100, 300) for _ in range(10)]
    for predicted in ([locked] * 10, pupil):
        runs = [sim.run(clip, 0.13 * own + sim.series(100, 300), "counts") for own in predicted]
        once = cal.permutation_test(predicted[:1], runs[:1])
        assert np.mean(once.p < 0.05) < 0.5
        assert np.mean(cal.permutation_test(predicted, runs).p < 0.05) > 0.95
        assert np.mean(cal.bootstrap(predicted, runs).r_low > 0) > 0.85


def test_pooling_changes_no_score_with_gaps_days_and_absent_channels(sim):
    images, runs, predicted = sim.series(60, 40), [], []
    for index in range(5):
        order = sim.rng.integers(60, size=90)
        y = (1 + index) * (images[order, :3] + sim.series(90, 3)) + index
        y[:, 2] = np.nan if index in (0, 3) else y[:, 2]
        options = {"labels": {"day": index // 2}, "valid": sim.rng.random(90) > 0.1}
        runs.append(sim.run(images[order], y, "counts", **options))
        predicted.append(images[order, :3] + sim.series(90, 3))
    found = cal.bootstrap(predicted, runs)
    scores = HeldOutPairs.of(predicted, runs, HOST, None).scores()
    np.testing.assert_allclose([found.r, found.r2], [scores.r, scores.r2], atol=1e-9)
    assert found.r_low.min() > 0 and cal.permutation_test(predicted, runs).p.max() < 0.002
    assert found.table.equals(cal.bootstrap(predicted, runs, memory="1kB").table)


def test_a_near_perfect_block_design_has_a_narrow_interval(sim):
    blocks = np.tile(np.arange(400)[:, None] // 10 % 2, 200) * 1.0
    found = cal.bootstrap(blocks, sim.run(None, blocks + 0.05 * sim.series(400, 200), "counts"))
    assert found.r_low.min() > 0.99


def test_results_say_how_many_samples_were_left_out(sim):
    old, new, weights = sim.series(150, 40), sim.series(100, 40), sim.series(40, 3)

    def showing(x):
        return sim.run(x, x @ weights + sim.series(len(x), 3), "counts")

    model = cal.Encoder(cal.Raw(), lags=cal.Lags(0, 0)).fit(showing(old))
    runs = [showing(old), showing(new), showing(old), showing(new)]
    noise = [sim.series(len(run.response), 3) for run in runs]
    ceiling = cal.noise_ceiling(runs, model)
    for found in (
        cal.permutation_test(model, runs),
        cal.bootstrap(model, runs),
        cal.compare(noise, model, runs),
        ceiling,
    ):
        assert found.n_left_out == 300 and "300 samples left out" in repr(found)
    np.testing.assert_allclose(ceiling.cc_norm, cal.noise_ceiling(runs[1::2], model).cc_norm)


def test_a_cross_validation_keeps_its_own_scores(sim):
    runs, encoder = sim.planted(4), cal.Encoder(cal.Raw(), lags=cal.Lags(0, 0))
    folded = cal.cross_validate(encoder, runs)
    found, noise = cal.bootstrap(folded), [sim.series(120, 6) for _ in runs]
    np.testing.assert_allclose([found.r, found.r2], [folded.r, folded.r2], atol=1e-6)
    for metric in ("r", "r2"):
        own = cal.compare(noise, folded, metric=metric).b
        np.testing.assert_allclose(own, getattr(folded, metric), atol=1e-6)


def test_repeats_are_pooled_if_either_model_sees_them(sim):
    def showing(clip, locked):
        shown = {"clip": clip, "pupil": sim.series(150, 2)}
        return sim.run(shown, locked + sim.series(150, 600), "counts")

    training = showing(sim.series(150, 40), sim.series(150, 600))
    pupil, clip = (
        cal.Encoder({name: cal.Raw()}, lags=cal.Lags(0, 0)).fit(training)
        for name in ("pupil", "clip")
    )
    shown, locked = sim.series(150, 40), sim.series(150, 600)
    runs = [showing(shown, locked) for _ in range(10)]
    assert np.mean(cal.compare(pupil, clip, runs).p < 0.05) < 0.075
