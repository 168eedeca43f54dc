"""Large fits score few penalties exactly, and must choose as if they had scored them all."""

import numpy as np
import pytest
import reference
from scipy.signal import lfilter

from encoding.solvers.kernel.estimator import KernelRidgeCV
from encoding.solvers.ridge import from_samples, leave_out
from encoding.solvers.ridge.estimators import RidgeCV
from encoding.solvers.ridge.sample_scoring import SampleCandidate
from streams.compute.devices import HOST

SHAPES = {"moments": (480, 60), "primal": (480, 300), "dual": (360, 500)}


def recording(solver, noise):
    n, p = SHAPES[solver]
    rng = np.random.default_rng(0)
    X = lfilter([1], [1, -0.6], rng.standard_normal((n + 50, p)), axis=0) / np.arange(1, p + 1)
    strength = 2 * rng.random(300) ** 2
    errors, groups = rng.standard_normal((n, 300)), np.arange(n) * 8 // n
    if noise == "smooth":
        errors = lfilter([0.6], [1, -0.8], errors, axis=0)
    if noise == "one bad run":
        errors[groups == 3] *= 4
    Y = X[:n] @ (rng.standard_normal((p, 300)) * strength) + errors
    return X[:n], Y, groups, X[n:], strength > 0.5


@pytest.mark.parametrize("solver", SHAPES)
@pytest.mark.parametrize("noise", ["white", "smooth", "one bad run"])
@pytest.mark.parametrize("by_run", [True, False])
def test_screening_finds_the_exhaustive_penalty(solver, noise, by_run, as_if_large):
    X, Y, groups, X_test, has_signal = recording(solver, noise)
    screened, exhaustive = (
        RidgeCV(solver=how).fit(X, Y, groups=groups if by_run else None)
        for how in ("auto", "exact")
    )
    assert screened.solution_.solver == solver or not by_run
    same = screened.alpha_ == exhaustive.alpha_
    assert same[has_signal].mean() >= (0.98 if noise == "smooth" else 0.99)
    assert (exhaustive.cv_r2_ - screened.cv_r2_).max() < 0.02
    np.testing.assert_allclose(screened.cv_r2_[same], exhaustive.cv_r2_[same], atol=1e-4)
    ours, theirs = (each.predict(X_test)[:, same] for each in (screened, exhaustive))
    np.testing.assert_allclose(ours, theirs, atol=1e-2)


def test_a_target_needs_fewer_than_two_exact_scores(as_if_large, monkeypatch):
    X, Y, groups, _, _ = recording("primal", "white")
    counts, score = [], SampleCandidate.loss_and_bound

    def counted(self, penalty, targets):
        counts.append(len(targets))
        return score(self, penalty, targets)

    monkeypatch.setattr(SampleCandidate, "loss_and_bound", counted)
    RidgeCV(np.logspace(-1, 6, 8)).fit(X, Y, groups=groups)
    assert Y.shape[1] <= sum(counts) < 2 * Y.shape[1]


@pytest.mark.parametrize("solver", SHAPES)
def test_sharing_targets_among_cores_changes_nothing(solver, monkeypatch):
    X, Y = reference.simulate(*SHAPES[solver], 11)
    Y[:, [0, 5]] = 1
    groups = np.arange(len(X)) * 8 // len(X)
    whole = RidgeCV().fit(X, Y, groups=groups)
    monkeypatch.setattr(from_samples, "core_count", lambda _: 3)
    monkeypatch.setattr(from_samples, "_FEWEST_A_CORE", 1)
    shared = RidgeCV().fit(X, Y, groups=groups)
    np.testing.assert_array_equal(shared.alpha_, whole.alpha_)
    np.testing.assert_allclose(shared.predict(X), whole.predict(X), atol=1e-9)


def test_a_singular_fold_spoils_no_other_penalty():
    rows = np.random.default_rng(0).standard_normal((3, 60, 90))
    matrices = rows @ rows.mT
    matrices[1] = 1
    inverses = leave_out.definite_inverses(matrices, HOST)
    np.testing.assert_allclose(inverses[::2], np.linalg.inv(matrices[::2]), atol=1e-12)
    assert np.isnan(inverses[1]).all()


@pytest.mark.parametrize("kernel", ["rbf", "polynomial", "sigmoid"])
@pytest.mark.parametrize("noise", ["white", "smooth"])
def test_kernel_ridge_screens_its_penalties_too(kernel, noise, as_if_large, monkeypatch):
    X, Y, groups, _, has_signal = recording("moments", noise)
    exhaustive = KernelRidgeCV(kernel, gamma="scale", solver="direct").fit(X, Y, groups=groups)
    monkeypatch.delattr(SampleCandidate, "loss")  # which only an exhaustive search calls
    screened = KernelRidgeCV(kernel, gamma="scale").fit(X, Y, groups=groups)
    assert (screened.alpha_ == exhaustive.alpha_)[has_signal].mean() >= 0.98
    assert (exhaustive.cv_r2_ - screened.cv_r2_).max() < 0.02
