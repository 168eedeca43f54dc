"""The three tests on simulated data that are not steady, dense or independent."""

import numpy as np
import pytest
from statistics_errors import designs, three_tests

import calcarine as cal

DESIGNS = {design.name: design for design in designs()}


@pytest.mark.parametrize(
    "name",
    [
        "sparse: 0.2 meetings expected",
        "sparse, events of either sign",
        "sparse and slow",
        "5 times as loud for a tenth",
        "smooth, 3 times as loud in blocks",
        "own offsets, 2 runs",
        "own offsets, 3 runs",
        "a random walk, 1 x 1,000",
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
