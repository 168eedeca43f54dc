"""Each statistic is the same on any device, and is computed there."""

from dataclasses import fields
from functools import partial

import numpy as np
import pytest
from metered import metered
from scipy.stats import zscore

import calcarine as cal
from encoding.statistics.permutation import _cosine_power
from streams import cleaning
from streams.compute.devices import HOST, to_host


def plain(sim):
    """Two days of fMRI, with censored samples, and absent, constant and unfitted channels."""
    runs, first, second = [], [], []
    for index, length in enumerate([97, 120, 64]):
        signal = sim.series(length, 40, 0.5)
        y = 100 + index + signal + sim.series(length, 40, 0.5)
        y[:, 0], y[:, 1] = np.nan if index == 1 else y[:, 0], 7
        options = {"valid": sim.rng.random(length) > 0.1, "labels": {"day": index // 2}}
        runs.append(sim.run(sim.series(length, 2), y.astype(np.float32), "bold", **options))
        first.append(signal * (np.arange(40) % 2) + sim.series(length, 40))
        second.append(signal + sim.series(length, 40))
        first[-1][:, 2], first[-1][:, 3] = np.nan, 0
    return runs, first, second


def shuffled(sim):
    """Images that come again in other orders, some far more often, with a lag that mixes them."""
    images, signal = sim.series(60, 3), sim.series(60, 40)
    runs, first, second = [], [], []
    for index in range(3):
        order = sim.rng.permutation(np.append(np.arange(60 - 5 * index), [0] * 6))
        mixed = signal[order] + 0.5 * np.roll(signal[order], 1, axis=0)
        y = mixed + sim.series(len(order), 40)
        y[:, 0] = np.nan if index == 1 else y[:, 0]
        runs.append(sim.run(images[order], y, "trials"))
        first.append(mixed * (np.arange(40) % 2) + sim.series(len(order), 40))
        second.append(mixed)
    return runs, first, second


def repeats(sim):
    signal = sim.series(90, 40)
    y = 50 + np.array([signal + sim.series(90, 40) for _ in range(4)])
    y[sim.rng.random(y.shape) < 0.2] = y[3, :70] = np.nan
    y[:, :, 1] = 0.1
    return y, signal + sim.series(90, 40)


CALLS = {
    "permutation": lambda runs, a, b, **options: cal.permutation_test(a, runs, **options),
    "bootstrap": lambda runs, a, b, **options: cal.bootstrap(a, runs, **options),
    "compare r": lambda runs, a, b, **options: cal.compare(a, b, runs, **options),
    "compare r2": lambda runs, a, b, **options: cal.compare(a, b, runs, metric="r2", **options),
}


def assert_same(found, expected):
    for name in (field.name for field in fields(expected)):
        ours, theirs = getattr(found, name), getattr(expected, name)
        if isinstance(expected, cal.Significance) and name in "pq":  # one tie may round either way
            np.testing.assert_allclose(ours, theirs, atol=0.0011 if name == "p" else 0.05)
        elif isinstance(theirs, np.ndarray):
            assert type(ours) is np.ndarray
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6, err_msg=name)
        elif name.startswith("mean"):
            assert vars(ours) == pytest.approx(vars(theirs), rel=1e-4, abs=1e-8)


@pytest.mark.parametrize("memory", [None, "1MB"])
@pytest.mark.parametrize("data", [plain, shuffled])
@pytest.mark.parametrize("name", CALLS)
def test_tests_and_intervals(sim, other_device, name, data, memory):
    given = data(sim)
    found = CALLS[name](*given, device=other_device, memory=memory)
    assert_same(found, CALLS[name](*given, device="cpu"))


@pytest.mark.parametrize("memory", [None, "1MB"])
def test_ceilings(sim, other_device, memory):
    runs, predicted, _ = shuffled(sim)
    y, prediction = repeats(sim)
    for given in ([y], [y, prediction], [runs], [runs, predicted]):
        found = cal.noise_ceiling(*given, device=other_device, memory=memory)
        assert_same(found, cal.noise_ceiling(*given, device="cpu"))


@pytest.mark.parametrize("count", [1, 2, 3, 8, 97])
def test_the_cosine_transform_by_fourier_s(sim, other_device, count):
    values = sim.series(3, count).astype(np.float32)
    found = to_host(_cosine_power(other_device.put(values), other_device))
    np.testing.assert_allclose(found, _cosine_power(values, HOST), atol=1e-5)


def large(sim, width=500):
    signal, stimulus = sim.series(400, width), sim.series(400, 2)
    runs = [sim.run(stimulus, signal + sim.series(400, width)) for _ in range(2)]
    return runs, [signal, signal.copy()], [signal + sim.series(400, width) for _ in runs]


CEILINGS = {
    "ceiling of runs": lambda runs, a, b, **options: cal.noise_ceiling(runs, b, **options),
    "ceiling of an array": lambda runs, a, b, **options: cal.noise_ceiling(
        np.array([run.response for run in runs]), **options
    ),
}
# The series that go up, and the least products for each response: of draws, or of pairs of repeats.
WORK = {
    "permutation": (2, 300),
    "bootstrap": (2, 100),
    "compare r": (3, 100),
    "compare r2": (3, 50),
    "ceiling of runs": (2, 6),
    "ceiling of an array": (1, 6),
}


@pytest.mark.parametrize("name", WORK)
def test_the_work_is_the_card_s_and_data_go_up_once(sim, monkeypatch, name):
    (card, counts), size = metered(monkeypatch), 800 * 500
    (CALLS | CEILINGS)[name](*large(sim), device=card)
    series, products = WORK[name]
    assert counts["products"] >= products * size
    assert series <= counts["uploaded"] / size < series + 0.9


@pytest.mark.parametrize("limit", ["card", "memory"])
@pytest.mark.parametrize("name", WORK)
def test_data_larger_than_the_room_stream_through_it(sim, monkeypatch, name, limit):
    monkeypatch.setattr(cleaning, "_CACHED_BYTES", 2**16)  # the least that is summarised at once
    given, call = large(sim, 400), (CALLS | CEILINGS)[name]
    card, counts = metered(monkeypatch, 3_000_000 if limit == "card" else 2**33)
    found = call(*given, device=card, memory="2.4MB" if limit == "memory" else None)
    # One run takes 1.28 MB, and the weights of the draws 0.5 MB whatever the channels.
    assert counts["products"] and counts["largest"] < 600_000
    assert_same(found, call(*given, device="cpu"))


def test_scores_of_a_model_and_of_its_folds(sim, other_device):
    runs = [
        cal.Run(
            {"a": run.stimulus, "b": sim.run(sim.series(120, 2), run.response.read()).stimulus},
            run.response,
            labels=run.labels,
        )
        for run in sim.planted(5)
    ]
    encoder = cal.Encoder({"a": cal.Raw(), "b": cal.Raw()}, cal.Lags(0, 0), cal.RidgeCV([1.0]))
    model = encoder.fit(runs[:2], device="cpu")
    calls = [
        partial(model.score, runs[2:]),
        partial(cal.cross_validate, encoder, runs),
        partial(cal.partition_variance, encoder, runs[:2], runs[2:]),
    ]
    for call in calls:
        found, expected = call(device=other_device).table, call(device="cpu").table
        np.testing.assert_allclose(found, expected, atol=1e-6)
    folds = cal.cross_validate(encoder, runs, device="cpu")
    for test in (cal.permutation_test, cal.bootstrap):
        assert_same(test(folds, device=other_device), test(folds, device="cpu"))


def test_scoring_sums_on_the_card(sim, monkeypatch):
    runs, (card, counts) = sim.planted(4), metered(monkeypatch)
    cal.Encoder(cal.Raw()).fit(runs[:2], device="cpu").score(runs[2:], device=card)
    assert counts["summed"] >= 7 * 240 * 6  # two sums of each series, and three of their products


def test_folds_scored_on_two_devices_can_be_compared(sim, other_device):
    runs = [
        sim.run(run.stimulus.read(), zscore(run.response.read()).astype(np.float32))
        for run in sim.planted(3)
    ]
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 0), cleaning=cal.Cleaning(None, "run", False))
    here, there = (cal.cross_validate(encoder, runs, device=d) for d in ("cpu", other_device))
    assert np.abs(cal.compare(here, there).difference).max() < 1e-4
