"""`memory` holds, and changes no result. benchmarks/budget.py has the full sweep."""

import logging

import numpy as np
import pytest
from budget import measure, traced_peak
from budget_calls import CALLS, CLEANING, LAGS, Data, Size, taking_memory
from numpy.testing import assert_allclose, assert_array_equal

import calcarine as cal
from encoding.design.baselines import group_means

SHAPES = {
    "samples": Size(samples=30_000, features=4, channels=32),
    "runs": Size(runs=600, samples=20, features=4, channels=4),
    "channels": Size(samples=100, channels=10_000),
    "features": Size(samples=100, features=6000),
    "spaces": Size(runs=2, spaces=20, features=2, channels=4),
    "absent": Size(runs=8, samples=40, features=150, channels=60, absent=40),
}


def test_the_sweep_covers_every_call_that_takes_memory():
    assert taking_memory() == CALLS.keys()


@pytest.mark.parametrize(
    ("shape", "call"),
    [
        *(("runs", call) for call in ("Encoder.fit", "Model.update")),
        *((shape, "Encoder.fit") for shape in ("features", "spaces", "absent")),
        *(("samples", call) for call in ("Model.score", "Decoder.fit", "BackwardModel.fit")),
        *(("channels", call) for call in ("bootstrap", "LiveDecoder.fit", "CategoryDecoder.fit")),
        ("features", "BackwardModel.fit"),
    ],
)
def test_a_call_keeps_to_its_budget(shape, call, tmp_path, caplog):
    caplog.set_level(logging.ERROR, "calcarine")
    CALLS[call](Data(Size(), tmp_path))(memory=None)  # imports
    found = measure(CALLS[call](Data(SHAPES[shape], tmp_path)), "24MB", traced_peak)
    assert found.budget == 24_000_000
    assert 0 < found.peak < 1.1 * found.budget


def test_a_decoder_refuses_a_covariance_beyond_the_budget_and_names_one_that_holds(tmp_path):
    data = Data(Size(samples=500, channels=900), tmp_path)
    decoder = cal.Decoder(data.model)
    with pytest.raises(cal.OutOfMemoryError, match="covariance of 900 channels"):
        decoder.fit(data.train, memory="20MB")
    found = measure(lambda memory: decoder.fit(data.train, memory=memory), "20MB", traced_peak)
    assert found.budget / 2 < found.peak < found.budget


def test_a_search_for_repeats_beyond_the_budget_is_refused(tmp_path):
    data = Data(Size(samples=50_000, features=4, channels=1), tmp_path)
    runs = [cal.Run(data.train[0].stimulus, run.response) for run in data.train]
    with pytest.raises(cal.OutOfMemoryError, match="repeats among 200,000 frames"):
        data.encoder().fit(runs, memory="20MB")
    found = measure(lambda memory: data.encoder().fit(runs, memory=memory), "20MB", traced_peak)
    assert found.peak < 1.1 * found.budget


@pytest.mark.parametrize("call", ["Model.score", "bootstrap", "cross_validate"])
def test_too_many_samples_are_refused_with_a_budget_that_holds(call, tmp_path):
    CALLS[call](Data(Size(), tmp_path))(memory=None)  # imports
    job = CALLS[call](Data(Size(samples=350_000, features=4, channels=1), tmp_path))
    found = measure(job, "20MB", traced_peak)
    assert found.budget > 20_000_000
    assert found.budget / 3 < found.peak < 1.1 * found.budget


@pytest.mark.parametrize("groups", [1, 5, 100])
def test_group_means_are_those_of_each_group_alone(groups):
    rng = np.random.default_rng(0)
    group = rng.permutation(np.arange(150) % groups)
    values, counts = rng.normal(size=(150, 3)), rng.integers(1, 9, (150, 3))
    expected = [np.average(values[group == g], 0, counts[group == g]) for g in group]
    assert_allclose(group_means(values, counts, group), expected)


def test_ragged_runs_that_spill_give_the_same_fit(tmp_path):
    data = Data(Size(runs=60, samples=60, features=40, channels=8, absent=4), tmp_path)
    memory = data.encoder().plan(data.train).memory + 100_000
    assert not data.encoder().plan(data.train, memory=memory).spills
    bounded = data.encoder().fit(data.train, memory=memory)
    assert not isinstance(bounded.solution.blocks[0], np.ndarray)
    assert_allclose(bounded.weights().values, data.model.weights().values, atol=1e-5)


@pytest.fixture
def censored(tmp_path):
    """Runs that are several blocks long under 4MB, with invalid samples that hold NaN."""
    runs = []
    for x, y in Data(Size(samples=3000, channels=100), tmp_path).arrays["train"]:
        valid = np.arange(len(y)) % 97 > 2
        y[~valid] = np.nan
        runs.append(cal.Run(*(cal.Stream.from_array(each, 1) for each in (x, y)), valid=valid))
    return runs


def test_a_decoder_calibrated_through_files_is_the_same(censored):
    model = cal.Encoder(cal.Raw(), LAGS, cleaning=CLEANING).fit(censored)
    small, large = (cal.Decoder(model, 80).fit(censored, memory=m) for m in ("4MB", None))
    assert_array_equal(small.channels, large.channels)
    assert_allclose(small.whitener, large.whitener, atol=1e-4)
    assert_allclose(small.autocorrelation, large.autocorrelation, atol=1e-5)


@pytest.mark.parametrize("kind", [cal.BackwardModel, cal.LiveDecoder])
def test_a_backward_model_fitted_through_files_is_the_same(censored, kind):
    small, large = (
        kind(cal.Raw(), LAGS, cleaning=cal.Cleaning(500)).fit(censored, memory=memory).weights()
        for memory in ("24MB", None)
    )
    assert_allclose(small, large, atol=1e-5)
