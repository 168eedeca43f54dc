"""Precision follows the design's conditioning, whatever the number of targets."""

import gc

import numpy as np
import pytest

import calcarine as cal
from encoding.solvers.ridge import planning

SHAPES = {"moments": (1000, 40), "primal": (240, 130), "dual": (150, 200)}
REGRESSORS = {
    **{name: (shape, lambda _: cal.RidgeCV()) for name, shape in SHAPES.items()},
    **{
        f"banded {name}": (shape, lambda p: cal.BandedRidgeCV([10, p - 10], n_candidates=3))
        for name, shape in SHAPES.items()
    },
    "iterative": ((400, 30), lambda _: cal.RidgeCV(solver="iterative")),
    "kernel": ((200, 30), lambda _: cal.KernelRidgeCV("linear")),
    "nystrom": ((400, 30), lambda _: cal.KernelRidgeCV("linear", n_centers=50)),
}


def faint_signal(n, p, sizes, targets=6, dtype=np.float32):
    """Simulated features whose directions have these `sizes`, and all matter alike."""
    rng = np.random.default_rng(0)
    causes = rng.standard_normal((n + 100, p))
    X = (causes * sizes) @ np.linalg.qr(rng.standard_normal((p, p)))[0]
    used = min(p, n // 2)
    Y = causes[:, :used] @ rng.standard_normal((used, targets)) / np.sqrt(used)
    return X.astype(dtype), (Y + rng.normal(0, 0.1, Y.shape)).astype(dtype)


def precision(fit):
    solution = fit.solution_
    return getattr(solution, "regressor", solution).blocks[0].dtype


def runs_of(X, Y, count, **options):
    pairs = zip(np.array_split(X, count), np.array_split(Y, count), strict=True)
    return [cal.Run(*(cal.Stream.from_array(a, 1) for a in pair), **options) for pair in pairs]


@pytest.mark.parametrize("name", REGRESSORS)
def test_a_large_fit_keeps_the_faint_directions_that_a_small_one_does(name, monkeypatch):
    (n, p), make = REGRESSORS[name]
    X, Y = faint_signal(n, p, np.logspace(0, -10 if "dual" in name else -4, p))
    groups = np.arange(n) * 10 // n
    alone = make(p).fit(X[:n], Y[:n, :1], groups=groups)
    monkeypatch.setattr(planning, "_DOUBLE_BELOW", 0)
    among = make(p).fit(X[:n], Y[:n], groups=groups)
    assert alone.score(X[n:], Y[n:, :1]) > 0.9
    np.testing.assert_allclose(among.predict(X[n:])[:, :1], alone.predict(X[n:]), atol=1e-3)


def test_ten_targets_fit_as_well_beside_two_thousand():
    X, Y = faint_signal(1200, 600, np.logspace(0, -4, 600), 2000, np.float64)
    fits = [cal.RidgeCV().fit(X[:1200], Y[:1200, :count]) for count in (10, 2000)]
    few, many = (np.mean((fit.predict(X[1200:])[:, :10] - Y[1200:, :10]) ** 2) for fit in fits)
    assert few < 0.03 and many == pytest.approx(few, rel=1e-3)


@pytest.mark.parametrize("shape", [(1000, 40), (240, 130), (240, 215)])
def test_a_signal_in_the_difference_of_two_columns_is_found(shape, as_if_large):
    (n, p), rng = shape, np.random.default_rng(0)
    X, y = rng.standard_normal((n + 100, p)), rng.standard_normal(n + 100)
    X[:, 1] = X[:, 0] + 1e-4 * y
    fit = cal.RidgeCV().fit(X[:n], y[:n], groups=np.arange(n) * 10 // n)
    assert fit.score(X[n:], y[n:]) > 0.99


@pytest.mark.parametrize("solver", SHAPES)
@pytest.mark.parametrize("dependent", [False, True])
def test_directions_that_the_design_lacks_do_not_cost_single_precision(
    solver, dependent, as_if_large
):
    (n, p), rng = SHAPES[solver], np.random.default_rng(0)
    X, Y = rng.integers(9, size=(n, p // 2)).astype(float), rng.standard_normal((n, 3))
    if dependent:
        X[:, 0], X[:, 1], X[:, 2] = 5, X[:, 3], X[:, 4] + X[:, 5]
        X[-n // 5 :] = X[: n // 5]
    runs = runs_of(X, Y, 10, valid=np.arange(n // 10) != 3)
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 1), cleaning=cal.Cleaning(1000), repeats="apart")
    solution = encoder.fit(runs).solution
    assert (solution.solver, solution.dtype) == (solver, np.float32)


def test_a_kernel_of_low_rank_stays_in_single_precision(as_if_large):
    X, Y = faint_signal(200, 5, 1)
    assert precision(cal.KernelRidgeCV("linear").fit(X, Y)) == np.float32


def test_penalties_that_dwarf_the_faint_directions_keep_single_precision(as_if_large):
    X, Y = faint_signal(240, 130, np.logspace(0, -4, 130))
    assert precision(cal.RidgeCV([10.0, 100.0]).fit(X, Y)) == np.float32
    assert precision(cal.RidgeCV([1e-6, 100.0]).fit(X, Y)) == np.float64


@pytest.mark.parametrize("solver", ["moments", "primal"])
def test_an_update_is_as_precise_and_leaves_no_checkpoint(solver, as_if_large, cache):
    n, p = SHAPES[solver]
    runs = runs_of(*faint_signal(n, p, np.logspace(0, -4, p)), 14)
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 0), cleaning=cal.Cleaning(None, "shared", False))
    model = encoder.fit(runs[:10], checkpoint=True).update(runs[10:12])
    assert model.solution.solver == solver
    assert model.score(runs[12:]).r2.mean() > 0.9
    del model
    gc.collect()
    assert not list(cache.glob("work/*/*"))
