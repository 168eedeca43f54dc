"""A card takes folds and penalties in padded batches, and must find what the processor does."""

import numpy as np
import pytest
import reference
from sklearn.base import clone
from sklearn.model_selection import ShuffleSplit

import calcarine as cal
from streams.compute.algebra import column_sums, crossed
from streams.compute.devices import resolve_device, to_host

SHAPES = {"dual": (120, 150), "primal": (240, 120), "moments": (600, 20)}
FOLDS = {
    "uneven": lambda n: {"groups": np.searchsorted([5, 9, n // 4, n // 2, 3 * n // 4], range(n))},
    "interleaved": lambda n: {"groups": np.arange(n) % 7},
    "blocks with gaps": lambda n: {},
    "overlapping": lambda n: {
        "cv": ShuffleSplit(12, test_size=0.1, train_size=0.8, random_state=0)
    },
}


@pytest.mark.parametrize("solver", SHAPES)
@pytest.mark.parametrize("folds", FOLDS)
def test_folds_of_any_shape(solver, folds, other_device):
    X, Y = reference.simulate(*SHAPES[solver], 9)
    given = FOLDS[folds](len(X))
    model = cal.BandedRidgeCV([5, X.shape[1] - 5], n_candidates=3, cv=given.pop("cv", None))
    here, there = (
        clone(model).set_params(device=device).fit(X + 20, Y, **given)
        for device in ("cpu", other_device)
    )
    np.testing.assert_allclose(there.band_alphas_, here.band_alphas_, rtol=1e-6)
    np.testing.assert_allclose(there.cv_r2_, here.cv_r2_, atol=1e-7)
    np.testing.assert_allclose(there.predict(X + 20), here.predict(X + 20), atol=1e-6)


@pytest.mark.parametrize("width", [4, 45, 90])
@pytest.mark.parametrize("cleaning", [cal.Cleaning(40), cal.Cleaning(None, "day", False)])
def test_uneven_runs_with_repeats_gaps_and_absent_channels(width, cleaning, other_device):
    rng = np.random.default_rng(0)
    weights, shared, runs = rng.normal(size=(width, 5)), rng.normal(size=(20, width)), []
    for index, length in enumerate((50, 64, 41, 70, 58)):
        X = rng.normal(size=(length, width))
        if index in (1, 3):
            X[10:30] = shared
        Y = np.roll(X, 1, axis=0) @ weights + 4 * rng.normal(size=(length, 5)) + 10 * index
        valid = rng.random(length) > 0.1
        Y[~valid], Y[:, 4] = np.nan, np.nan if index == 2 else Y[:, 4]
        streams = (cal.Stream.from_array(each, 1) for each in (X, Y))
        runs.append(cal.Run(*streams, valid=valid, labels={"day": index // 2}))
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 2), cleaning=cleaning)
    here, there = (encoder.fit(runs[:4], device=device) for device in ("cpu", other_device))
    here, there = here.update(runs[4:], device="cpu"), there.update(runs[4:], device=other_device)
    np.testing.assert_allclose(there.cv_r2, here.cv_r2, atol=1e-7)
    predicted = there.predict(runs[0].stimulus, device=other_device)
    np.testing.assert_allclose(predicted, here.predict(runs[0].stimulus, device="cpu"), atol=1e-6)


@pytest.mark.parametrize("solver", SHAPES)
def test_screening_chooses_alike(solver, other_device, as_if_large):
    X, Y = reference.simulate(*SHAPES[solver], 60, noise=3)
    groups = np.arange(len(X)) * 8 // len(X)
    here, there = (cal.RidgeCV(device=d).fit(X, Y, groups=groups) for d in ("cpu", other_device))
    np.testing.assert_allclose(there.cv_r2_, here.cv_r2_, atol=1e-3)


def test_a_faint_direction_is_noticed_there_too(other_device, as_if_large):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 40))
    faint = rng.normal(size=300)
    X[:, 1] = X[:, 0] + 1e-4 * faint
    model = cal.RidgeCV([1e-9], device=other_device).fit(X, faint)
    assert model.score(X, faint) > 0.99


def test_tall_sums_are_folded(other_device):
    device = resolve_device(other_device)
    block = np.random.default_rng(0).random((9001, 3))
    there = device.put(block, np.float32)
    np.testing.assert_allclose(to_host(column_sums(there, device)), block.sum(axis=0), rtol=1e-6)
    products = to_host(crossed(there, there[:, :2], 1000, device))
    np.testing.assert_allclose(products, block.T @ block[:, :2], rtol=1e-5)
