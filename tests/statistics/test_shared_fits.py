"""Folds and subsets that share their work give what separate fits give."""

import os
from dataclasses import dataclass

import numpy as np
import pytest
from distributed import Client
from strict_device import FarDevice

import calcarine as cal
from encoding.solvers.ridge import planning
from encoding.solvers.ridge.parts import together
from encoding.statistics import pooling
from encoding.statistics.refitting import Refitting
from streams.compute.devices import Device

# Samples a run, and features a space.
SHAPES = {"dual": (30, 50), "primal": (30, 50), "moments": (60, 3)}
CLEANINGS = {
    "shared": cal.Cleaning(None, "shared", False),
    "days": cal.Cleaning(None, "day", False),
    "drift": cal.Cleaning(40.0, "run", True),
}


@pytest.fixture
def shared(monkeypatch):
    """Small designs are treated as large ones. It collects the fits that shared their work."""
    monkeypatch.setattr(together, "_WORTH_SHARING", -np.inf)
    monkeypatch.setattr(together, "_USUAL_RATIO", 1.2)
    monkeypatch.setattr(planning, "_SCREEN_ABOVE", 0)
    found, fit = [], Refitting.fit_shared
    monkeypatch.setattr(Refitting, "fit_shared", lambda *a: found.append(fit(*a)) or found[-1])
    return found


def apart(job, *arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(together, "_WORTH_SHARING", np.inf)
        return job(*arguments, **options)


def study(sim, solver, spaces="a", count=6, channels=12):
    """Runs of unequal lengths over days of two. The last channel is constant."""
    length, width = SHAPES[solver]
    width = width if solver == "moments" else 2 * width // len(spaces)
    weights, runs = (
        sim.series(width * len(spaces), channels) * np.linspace(0, 3, channels) / np.sqrt(width),
        [],
    )
    for at in range(max(count, 5 * (solver == "primal"))):
        x = sim.series(length + at % 2, width * len(spaces), 0.3) + 0.1 * at
        y = x @ weights + sim.series(len(x), channels) + at // 2
        y[:, -1] = 1
        named = dict(zip(spaces, np.split(x, len(spaces), axis=1), strict=True))
        valid = np.arange(len(x)) != 7 if at == 1 else None
        runs.append(sim.run(named, y, labels={"day": at // 2}, valid=valid))
    return runs


def encoder_of(solver, spaces="a", cleaning="shared", **options):
    lags = cal.Lags(0, 0 if solver == "primal" else 2)
    features = dict.fromkeys(spaces, cal.Raw())
    return cal.Encoder(features, lags, cleaning=CLEANINGS[cleaning], **options)


@pytest.mark.parametrize(("cleaning", "by"), [("shared", "day"), ("days", None), ("drift", None)])
@pytest.mark.parametrize("solver", SHAPES)
def test_folds_equal_separate_fits(sim, shared, solver, cleaning, by):
    runs, regressor = study(sim, solver), cal.RidgeCV(np.geomspace(1e-2, 1e3, 6))
    encoder = encoder_of(
        solver, "a", cleaning, regressor=regressor, standardize=solver == "moments"
    )
    found = cal.cross_validate(encoder, runs, by=by)
    (fits,) = shared
    assert fits[0].solver == solver and found.r[-2] > 0.3
    held = 1 if by is None else 2
    first = encoder.fit(runs[held:])
    same = fits[0].alpha == first.alpha
    assert same[:-1].mean() > 0.9
    expected = apart(cal.cross_validate, encoder, runs, by=by)
    np.testing.assert_allclose(found.r2, expected.r2, atol=0.02)
    assert np.nanmedian(np.abs([found.r2 - expected.r2, found.r - expected.r])) < 1e-6


@pytest.mark.parametrize("spaces", ["a", "ab"])
@pytest.mark.parametrize("solver", SHAPES)
def test_default_folds_in_single_precision(sim, shared, monkeypatch, solver, spaces):
    monkeypatch.setattr(planning, "_DOUBLE_BELOW", 0)
    runs, encoder = study(sim, solver, spaces, 4, 400), encoder_of(solver, spaces)
    found, expected = cal.cross_validate(encoder, runs), apart(cal.cross_validate, encoder, runs)
    assert shared[0][0].dtype == np.float32
    assert np.nanmean(np.abs(found.r2 - expected.r2)) < (1e-4 if solver == "moments" else 0.04)
    assert np.nanmean(found.r2) == pytest.approx(np.nanmean(expected.r2), abs=0.01)
    assert list(found.r2_by_space) == list(expected.r2_by_space)


@pytest.mark.parametrize(
    ("solver", "cleaning", "spaces"),
    [("dual", "shared", "ab"), ("dual", "drift", "a"), ("primal", "days", "a")],
)
def test_a_fold_s_fit_knows_nothing_of_its_held_out_responses(
    sim, shared, solver, cleaning, spaces
):
    runs, encoder = study(sim, solver, spaces), encoder_of(solver, spaces, cleaning)
    cal.cross_validate(encoder, runs)
    runs[0].response.source.array[:, :-1] = 20 + 5 * sim.series(len(runs[0].response), 11)
    cal.cross_validate(encoder, runs)
    before, after = shared
    np.testing.assert_array_equal(before[0].alpha, after[0].alpha)
    np.testing.assert_allclose(before[0].blocks[0], after[0].blocks[0], atol=1e-7)
    assert not np.allclose(before[1].blocks[0], after[1].blocks[0], atol=1e-4)


@pytest.mark.parametrize(("solver", "width"), [("primal", 160), ("dual", 400)])
def test_a_signal_in_weak_directions_is_found(sim, shared, solver, width):
    """The loss rises while the 90 strong directions are fitted, and falls only after them."""
    sizes = np.repeat([1, 0.03, 0.001], [90, 40, width - 130])
    turn, weights = np.linalg.qr(sim.series(width, width))[0], sim.series(40, 4) / np.sqrt(40)
    runs = [
        sim.run({"a": (x * sizes) @ turn}, x[:, 90:130] @ weights + 0.3 * sim.series(50, 4))
        for x in np.split(sim.series(300, width), 6)
    ]
    encoder = encoder_of("primal")
    found, expected = cal.cross_validate(encoder, runs), apart(cal.cross_validate, encoder, runs)
    assert shared[0][0].solver == solver and found.r2.min() > 0.6
    np.testing.assert_allclose(found.r2, expected.r2, atol=0.02)


def test_folds_shortlist_the_weightings_as_a_fit_does(sim, shared):
    """Three inner folds would choose badly among all 16."""
    runs, encoder = study(sim, "dual", "abcd", 4, 40), encoder_of("dual", "abcd", "days")
    found, expected = cal.cross_validate(encoder, runs), apart(cal.cross_validate, encoder, runs)
    assert np.mean(shared[0][0].prior == encoder.fit(runs[1:]).solution.prior) > 0.6
    assert np.nanmean(found.r2) == pytest.approx(np.nanmean(expected.r2), abs=0.01)


def test_more_runs_than_inner_folds_share_their_moments(sim, shared):
    runs, encoder = (
        study(sim, "moments", count=23),
        encoder_of("moments", regressor=cal.RidgeCV([9.0])),
    )
    found = cal.cross_validate(encoder, runs, folds=3)
    assert len(shared[0]) == 3
    np.testing.assert_allclose(found.r2, apart(cal.cross_validate, encoder, runs, folds=3).r2)


@pytest.mark.parametrize("why", ["scale", "absent", "constant", "exact"])
def test_folds_that_differ_from_the_whole_are_fitted_apart(sim, shared, why):
    runs = study(sim, "dual", count=4)
    encoder = encoder_of(
        "dual", regressor=cal.RidgeCV(solver="exact" if why == "exact" else "auto")
    )
    if why == "scale":
        runs[0].stimulus["a"].source.array[:, 0] *= 30
    elif why != "exact":
        runs[0].response.source.array[:, 0 if why == "absent" else -1] *= (
            np.nan if why == "absent" else sim.series(30, 1)[:, 0]
        )
    found = cal.cross_validate(encoder, runs)
    assert not any(shared)
    np.testing.assert_array_equal(found.r, apart(cal.cross_validate, encoder, runs).r)


def test_a_fold_that_learns_other_features_is_fitted_apart(sim, shared):
    @dataclass(frozen=True)
    class Clipped(cal.FeatureSpace):
        limit: float = np.inf

        def learn(self, stimuli):
            return Clipped(0.5 * max(float(np.abs(each).max()) for each in stimuli))

        def __call__(self, stimulus, *, device="auto"):
            return stimulus.map_blocks(lambda x: x.clip(None, self.limit), sample_shape=(3,))

    encoder = cal.Encoder({"a": Clipped()}, cal.Lags(0, 0), cleaning=CLEANINGS["days"])
    assert cal.cross_validate(encoder, study(sim, "moments")).r[-2] > 0.3 and not shared


@pytest.mark.parametrize("solver", ["dual", "moments"])
def test_subsets_equal_separate_fits(sim, shared, solver):
    *train, test = study(sim, solver, "abc", 5)
    job = cal.partition_variance, encoder_of(solver, "abc", "drift"), train, test
    found, expected = job[0](*job[1:]), apart(*job)
    assert shared[0][0].solver == solver and len(shared[0]) == 7
    assert "share their work" in str(cal.plan(*job))
    for subset, r2 in expected.r2.items():
        np.testing.assert_allclose(found.r2[subset], r2, atol=1e-6)


@pytest.mark.parametrize("solver", SHAPES)
def test_folds_on_another_device(sim, shared, solver, other_device):
    runs, regressor = study(sim, solver, count=4), cal.RidgeCV([0.01, 10, 1000])
    encoder = encoder_of(solver, "a", "days", regressor=regressor)
    found = [cal.cross_validate(encoder, runs, device=each).r2 for each in ("cpu", other_device)]
    assert all(shared) and len(shared) == 2
    np.testing.assert_allclose(*found, atol=1e-6)


@pytest.mark.parametrize("solver", ["dual", "moments"])
def test_folds_on_a_cluster_and_from_a_checkpoint(sim, shared, solver, cluster, tmp_path):
    runs, regressor = study(sim, solver, count=4), cal.RidgeCV([0.01, 10, 1000])
    encoder, reports = encoder_of(solver, regressor=regressor), []
    expected = cal.cross_validate(encoder, runs).r2
    with Client(cluster):
        options = {"device": FarDevice(client=os.getpid()), "checkpoint": tmp_path}
        found = cal.cross_validate(encoder, runs, **options).r2
        again = cal.cross_validate(encoder, runs, **options, progress=lambda *r: reports.append(r))
    assert all(shared) and len(shared) == 3
    assert [done == total for stage, done, total in reports if stage == "Fitting"] == [True]
    np.testing.assert_allclose([found, again.r2], [expected] * 2, atol=1e-6)


@pytest.mark.parametrize("cleaning", ["shared", "drift"])
def test_a_mixture_of_anchors_predicts_as_its_penalty_would(sim, shared, cleaning):
    runs = study(sim, "dual", channels=60)
    cal.cross_validate(encoder_of("dual", "a", cleaning, standardize=False), runs)
    fit, chosen = shared[0][0], shared[0][0].alpha[:-1]
    found = fit.predict([np.asarray(runs[0].stimulus["a"])], 0, 30, Device())
    assert len(np.unique(chosen)) > 3
    for alpha in np.unique(chosen):
        exact = encoder_of("dual", "a", cleaning, standardize=False, regressor=cal.RidgeCV([alpha]))
        own = np.flatnonzero(chosen == alpha)
        expected = np.asarray(exact.fit(runs[1:]).predict(runs[0]))[:, own]
        error = (found[:, own] - expected).std(axis=0) / expected.std(axis=0)
        assert np.median(error) < 0.1


def test_probes_that_are_joined_are_predicted_as_they_are_apart(sim):
    runs = study(sim, "dual", "ab", 3)
    lags = {"a": cal.Lags(-4, 2), "b": cal.Lags(2, 6)}
    model = cal.Encoder(dict.fromkeys("ab", cal.Raw()), lags).fit(runs)
    first, *_, last = pooling._probed(model, runs, Device())
    np.testing.assert_allclose(first, model.predict(runs[0]), atol=1e-9)
    np.testing.assert_allclose(last, model.predict(runs[2])[-len(last) :], atol=1e-9)
