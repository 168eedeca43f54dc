"""Whole jobs on the stand-in for CuPy: their results, and what they ask of a card."""

import gc
import operator
import pickle
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import metered_cupy
import numpy as np
import pytest
from scipy.signal import lfilter

import calcarine as cal
from encoding.design.resources import Resources
from streams.compute.devices import Cuda, is_on_card, to_host
from streams.compute.resident import resident_matrix


class Asked(NamedTuple):
    """What a job asks of a card. Bytes are in multiples of its input's."""

    operations: int
    waits: int
    uploaded: float
    downloaded: float


# About 1.3 times what each job needs. A failure prints the figures to put here.
LIMITS = {
    "wide": Asked(240, 17, 1.8, 2.2),
    "primal": Asked(580, 36, 1.7, 0.93),
    "banded": Asked(1200, 65, 3.7, 3.0),
    "long": Asked(570, 33, 1.4, 0.015),
    "lagged": Asked(1300, 73, 1.5, 1.0),
    "iterative": Asked(2800, 110, 2.7, 0.093),
    "kernel": Asked(240, 20, 1.9, 2.9),
    "nystrom": Asked(700, 42, 1.6, 0.094),
    "learned": Asked(9800, 290, 5.9, 5.4),
    "volterra": Asked(67000, 91, 2.9, 0.48),
    "motion": Asked(80, 4, 1.4, 2.4),
    "gabors": Asked(110, 4, 1.5, 1.4),
    "pixels": Asked(47, 4, 1.3, 0.77),
    "spectrogram": Asked(29, 3, 1.5, 0.66),
}
RUNS = 6


@dataclass(frozen=True)
class ArrayFit:
    """A regressor on slowly changing features, and targets from pure noise to half signal."""

    regressor: object
    samples: int
    features: int
    targets: int

    def inputs(self):
        rng = np.random.default_rng(0)
        X = lfilter([1], [1, -0.6], rng.normal(size=(self.samples, self.features)), axis=0)
        X /= np.sqrt(np.arange(1, self.features + 1))
        signal = X @ rng.normal(size=(self.features, self.targets))
        Y = signal / signal.std(axis=0) * rng.random(self.targets) + rng.normal(size=signal.shape)
        return X.astype(np.float32), Y.astype(np.float32)

    def run(self, device, X, Y):
        groups = np.arange(len(X)) * RUNS // len(X)
        return self.regressor(device=device).fit(X, Y, groups=groups)

    def values(self, device, fitted, X, Y):
        return fitted.predict(X[:240])


class SquaredFit(ArrayFit):
    """With a square that all the targets share, so that there are directions to learn."""

    def inputs(self):
        X, Y = super().inputs()
        return X, Y + (X[:, 3:4] + X[:, 4:5]) ** 2


class EncoderFit(ArrayFit):
    def runs(self, X, Y):
        stream, length = partial(cal.Stream.from_array, rate=1), len(X) // RUNS
        parts = (slice(first, first + length) for first in range(0, len(X), length))
        return [cal.Run(stream(X[part]), stream(Y[part])) for part in parts]

    def run(self, device, X, Y):
        encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 7), self.regressor())
        return encoder.fit(self.runs(X, Y), device=device)

    def values(self, device, fitted, X, Y):
        return np.asarray(fitted.predict(cal.Stream.from_array(X[:240], 1), device=device))


@dataclass(frozen=True)
class Features:
    space: object
    shape: tuple
    rate: int

    def inputs(self):
        return (np.random.default_rng(0).integers(256, size=self.shape, dtype=np.uint8),)

    def run(self, device, stimulus):
        return np.asarray(self.space(cal.Stream.from_array(stimulus, self.rate)[3:], device=device))

    def values(self, device, features, stimulus):
        return features


JOBS = {
    "wide": ArrayFit(cal.RidgeCV, 240, 600, 1600),
    "primal": ArrayFit(cal.RidgeCV, 600, 200, 1600),
    "banded": ArrayFit(partial(cal.BandedRidgeCV, [150, 50]), 180, 200, 400),
    "long": ArrayFit(cal.RidgeCV, 12000, 60, 100),
    "lagged": EncoderFit(cal.RidgeCV, 6000, 20, 100),
    "iterative": ArrayFit(partial(cal.RidgeCV, solver="iterative"), 600, 200, 8),
    "kernel": ArrayFit(partial(cal.KernelRidgeCV, gamma=0.05), 300, 50, 800),
    "nystrom": ArrayFit(partial(cal.KernelRidgeCV, gamma=0.05, n_centers=100), 6000, 20, 50),
    "learned": SquaredFit(partial(cal.KernelRidgeCV, n_centers=100), 6000, 20, 50),
    "volterra": ArrayFit(partial(cal.BoostedVolterra, order=2, max_rounds=2), 3000, 8, 4),
    "motion": Features(cal.MotionEnergy(), (600, 32, 32, 3), 15),
    "gabors": Features(cal.Gabors(), (300, 48, 48, 3), 1),
    "pixels": Features(cal.Pixels(), (300, 48, 48, 3), 1),
    "spectrogram": Features(cal.Spectrogram(), (160_000, 2), 16_000),
}
FITS = [name for name, job in JOBS.items() if isinstance(job, ArrayFit)]


@cache
def on_the_processor(job):
    inputs = job.inputs()
    return inputs, job.values("cpu", job.run("cpu", *inputs), *inputs)


def assert_agree(found, expected):
    """In all but one column in 1,000, as a target may do about as well with another penalty."""
    errors = np.linalg.norm(np.atleast_2d(to_host(found) - expected), axis=0)
    typical = np.linalg.norm(expected) / np.sqrt(len(errors))
    assert np.quantile(errors, 0.999, method="higher") < 2e-3 * typical


def size(arrays):
    return sum(each.nbytes for each in arrays)


@pytest.fixture(autouse=True)
def no_collector():
    """A card's memory must come back at once, and not when a circle of references is found."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("name", JOBS)
def test_a_job_agrees_with_the_processor_within_its_limits(name, meter):
    job = JOBS[name]
    inputs, expected = on_the_processor(job)
    result, counts = job.run("cuda:1", *inputs), meter.counts
    shares = (round(counts[key] / size(inputs), 3) for key in ("uploaded", "downloaded"))
    asked = Asked(counts["operations"], counts["waits"], *shares)
    assert meter.peak[0] == 0 < meter.peak[1], "the card that was named is the one used"
    assert meter.live == [0, 0], "the card is empty afterwards"
    assert_agree(job.values("cuda:1", result, *inputs), expected)
    assert all(map(operator.le, asked, LIMITS[name])), asked


@pytest.mark.parametrize("name", JOBS)
def test_input_on_a_card_stays_there(name, meter):
    job = JOBS[name]
    inputs, expected = on_the_processor(job)
    job.run("cuda:1", *inputs)
    from_host = meter.counts
    there = [Cuda("cuda:1").put(each) for each in inputs]
    meter.reset()
    result = job.run("auto", *there)
    assert meter.peak[0] == 0
    assert meter.counts["uploaded"] < from_host["uploaded"] - 0.9 * size(inputs)
    # A fit with fewer samples than features keeps X, on the host like the rest of it. An Encoder
    # checks X and excerpts of Y there, and at this size the excerpts are most of Y.
    kept = {"wide": inputs[0].nbytes, "banded": inputs[0].nbytes, "lagged": 2 * size(inputs)}
    kept["learned"] = 3 * inputs[-1].nbytes  # a kernel is learnt from Y on the host
    assert meter.counts["downloaded"] < from_host["downloaded"] + kept.get(name, 0) + 0.1 * size(
        inputs
    )
    assert_agree(job.values("auto", result, *there), expected)
    for before, after in zip(inputs, there, strict=True):
        np.testing.assert_array_equal(after.get(), before)


@pytest.mark.parametrize(
    "job",
    [
        replace(JOBS["wide"], targets=60_000),
        replace(JOBS["long"], samples=96_000),
        replace(JOBS["lagged"], samples=120_000),
        replace(JOBS["kernel"], targets=48_000),
        replace(JOBS["nystrom"], samples=8000, targets=1600),
        replace(JOBS["motion"], shape=(2100, 96, 96, 3)),
    ],
    ids=["wide", "long", "lagged", "kernel", "nystrom", "motion"],
)
def test_data_larger_than_the_card_stream_through_it(job, install):
    meter = install(memory=50e6)
    inputs, expected = on_the_processor.__wrapped__(job)
    assert size(inputs) > meter.memory
    assert_agree(job.values("cuda", job.run("cuda", *inputs), *inputs), expected)
    assert 0 < meter.peak[0] <= Cuda().within().room


def test_raw_frames_are_flattened_on_their_card(meter):
    frames = np.arange(60, dtype=np.float32).reshape(5, 4, 3)
    features = cal.Raw()(cal.Stream.from_array(Cuda("cuda:1").put(frames), 1)[1:])
    assert resident_matrix(features).array.device.id == 1 and features.start == 1
    np.testing.assert_array_equal(features, frames[1:].reshape(4, 12))


def test_frames_go_up_to_the_current_card_from_any_thread(meter):
    (movie,), expected = on_the_processor(JOBS["motion"])
    with metered_cupy.Device(1):
        assert_agree(JOBS["motion"].run("cuda", movie), expected)
    assert meter.peak[0] == 0


def test_the_host_and_the_card_have_their_own_budgets(install):
    install(memory=50e6)
    by_default, asked = (Resources.of("cuda", memory) for memory in (None, "1GB"))
    assert by_default.device.room == asked.device.room == 40e6
    assert by_default.budget > 50e6 and asked.budget == 1e9
    assert Resources.of("cuda", "10MB").device.room == 10e6


@pytest.mark.parametrize("name", [name for name in FITS if name != "lagged"])
def test_an_estimator_answers_cupy_with_cupy_and_pickles_without_it(name):
    job = JOBS[name]
    (X, Y), expected = on_the_processor(job)
    with metered_cupy.installed():
        there = [Cuda("cuda:1").put(each) for each in (X, Y)]
        fitted = job.run("auto", *there)
        predicted = fitted.predict(there[0])
        assert is_on_card(predicted) and predicted.device.id == 1
        score, pickled = fitted.score(*there), pickle.dumps(fitted)
    assert b"cupy" not in pickled
    copy = pickle.loads(pickled)
    assert_agree(copy.predict(X[:240]), expected)
    assert score == pytest.approx(copy.score(X, Y), abs=1e-4)


@pytest.mark.parametrize(
    "name", ["wide", "long", "iterative", "kernel", "nystrom", "learned", "volterra"]
)
def test_a_model_that_was_fitted_on_a_card_is_saved_loaded_and_updated(name, meter, tmp_path):
    job = EncoderFit(JOBS[name].regressor, *((240, 40, 9) if name == "wide" else (1200, 2, 9)))
    X, Y = job.inputs()
    runs, encoder = job.runs(X, Y), cal.Encoder(cal.Raw(), cal.Lags(0, 7), job.regressor())
    here, there = (encoder.fit(runs[:4], device=device) for device in ("cpu", "cuda"))
    there.save(tmp_path / "model.zarr")
    for model in (there, cal.load(tmp_path / "model.zarr"), pickle.loads(pickle.dumps(there))):
        assert_agree(job.values("cuda", model, X, Y), job.values("cpu", here, X, Y))
    assert_agree(there.score(runs[4:], device="cuda").r, here.score(runs[4:], device="cpu").r)
    if here.solution.takes_runs:
        expected = job.values("cpu", here.update(runs[4:], device="cpu"), X, Y)
        for model in (there, cal.load(tmp_path / "model.zarr")):
            assert_agree(job.values("cuda", model.update(runs[4:], device="cuda"), X, Y), expected)
    assert meter.live == [0, 0]
