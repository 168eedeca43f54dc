"""Each statistic is the same on any device, and is computed there."""

from dataclasses import fields

import numpy as np
import pytest

import calcarine as cal
from encoding.statistics.permutation import _cosine_power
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
