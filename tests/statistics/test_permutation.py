import numpy as np
import pytest
from scipy.stats import false_discovery_control

import calcarine as cal


@pytest.mark.parametrize(
    ("rho", "lengths", "kind", "block"),
    [
        (0.0, [60], None, None),
        (0.9, [200, 150], None, None),
        (0.9, [150, 150], "bold", None),
        (0.8, [200], None, 6),
    ],
)
def test_null_data_are_significant_as_often_as_stated(sim, rho, lengths, kind, block):
    runs = [sim.run(None, sim.series(n, 4000, rho), kind) for n in lengths]
    test = cal.permutation_test([sim.series(n, 4000, rho) for n in lengths], runs, block=block)
    assert 0.04 <= np.mean(test.p < 0.05) <= 0.06
    assert not test.significant().any()


def test_planted_channels_are_found_and_p_is_never_zero(sim):
    runs = sim.planted(5)
    model = cal.Encoder(cal.Raw()).fit(runs[:3])
    test = cal.permutation_test(model, runs[3:], n_permutations=499)
    assert test.p[:3].tolist() == [1 / 500] * 3
    assert test.significant().tolist() == [True] * 3 + [False] * 3
    np.testing.assert_allclose(test.q, false_discovery_control(test.p))
    np.testing.assert_array_equal(test.table["r"], model.score(runs[3:]).r)


def test_budget_device_and_units_change_nothing_but_the_seed_does(sim, other_device):
    y, predicted = sim.series(200, 30, 0.5), sim.series(200, 30, 0.5)
    run = sim.run(None, y)
    p = cal.permutation_test(predicted, run).p
    np.testing.assert_array_equal(cal.permutation_test(predicted, run, memory="1kB").p, p)
    for other in (
        cal.permutation_test(predicted, run, device=other_device),
        cal.permutation_test(predicted * 1e-25, sim.run(None, y * 1e-13)),
    ):
        np.testing.assert_allclose(other.p, p, atol=0.0011)
    assert np.any(cal.permutation_test(predicted, run, seed=1).p != p)


def test_a_channel_does_not_depend_on_the_others(sim):
    y, predicted = sim.series(100, 1030), sim.series(100, 1030)
    whole = cal.permutation_test(predicted, sim.run(None, y)).p
    last = cal.permutation_test(predicted[:, -3:], sim.run(None, y[:, -3:])).p
    np.testing.assert_allclose(whole[-3:], last, atol=0.0011)


def test_invalid_samples_and_absent_or_unfitted_channels(sim):
    ys, predicted = [sim.series(100, 4) for _ in range(2)], [sim.series(100, 4) for _ in range(2)]
    valid = sim.rng.random(100) > 0.2
    cut = cal.permutation_test([p[valid] for p in predicted], [sim.run(None, y[valid]) for y in ys])
    for y, p in zip(ys, predicted, strict=True):
        y[~valid], p[:, 1], p[:, 3] = 1e6, np.nan, 0
    ys[1][:, 2] = np.nan
    test = cal.permutation_test(predicted, [sim.run(None, y, valid=valid) for y in ys])
    alone = cal.permutation_test(predicted[0], sim.run(None, ys[0], valid=valid))
    np.testing.assert_allclose(test.p, [cut.p[0], np.nan, alone.p[2], 1], atol=0.0011)
    assert np.isnan(test.q).tolist() == [False, True, False, False]


def test_differences_between_runs_are_no_evidence(sim):
    counts = [sim.rng.poisson(level, (100, 200)) for level in (2, 20)]
    runs = [sim.run(None, each, "counts") for each in counts]
    test = cal.permutation_test([level + sim.series(100, 200) for level in (2, 20)], runs)
    assert test.r.min() > 0.8
    assert np.mean(test.p < 0.05) < 0.1


def test_a_long_run_is_tested_in_pieces(sim):
    predicted = sim.series(150_000, 4, 0.9)
    y = sim.series(150_000, 4, 0.9) + predicted * [0.05, 0.05, 0, -0.05]
    p = cal.permutation_test(predicted, sim.run(None, y), n_permutations=199).p
    assert p[[0, 1, 3]].tolist() == [0.005, 0.005, 1] and p[2] > 0.05


def test_real_voxels_are_found(data):
    folder = data / "haxby2001"
    bolds, events = (sorted(folder.rglob(name)) for name in ("*run*.nii.gz", "*events.tsv"))
    runs = [
        cal.Run(cal.read_events(table), cal.read_fmri(bold, mask=folder / "mask.nii.gz"))
        for table, bold in zip(events, bolds, strict=True)
    ]
    model = cal.Encoder(cal.Events(), lags=cal.Lags(0, 10)).fit(runs[:9])
    assert cal.permutation_test(model, runs[9:]).significant().sum() > 150


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_permutations": 0}, "n_permutations"),
        ({"block": 0.1}, r"one sample \(2 s\)"),
        ({"runs": None}, "held-out runs"),
        ({"model": np.zeros((3, 50))}, r"shape \(3, 50\)"),
        ({"model": [np.zeros((50, 3))] * 2}, "one prediction each"),
    ],
)
def test_bad_arguments_are_named(sim, options, message):
    given = {"model": sim.series(50, 3), "runs": sim.run(None, sim.series(50, 3))}
    with pytest.raises(cal.InputError, match=message):
        cal.permutation_test(**given | options)
