"""Kernels that are given. Simulated data."""

import tracemalloc
from dataclasses import replace
from functools import partial

import dask.array as da
import metered_cupy
import numpy as np
import pytest
import reference
from sklearn.base import clone
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.utils.estimator_checks import parametrize_with_checks

import calcarine as cal
from encoding.solvers.kernel import engine as kernel_engine
from encoding.solvers.kernel.function import Kernel
from encoding.solvers.kernel.nystrom.direct import factor_centres
from streams.compute.devices import HOST, Cuda, to_host

fixed_kernel = partial(cal.KernelRidgeCV, gamma="scale")
ALPHAS = np.logspace(-2, 3, 6)
KERNELS = {
    "linear": {},
    "polynomial": {"degree": 3, "gamma": 0.2, "coef0": 0.7},
    "rbf": {"gamma": 0.2},
    "tanh": {"gamma": 0.3, "coef0": 0.5},
}
SOLVERS = {
    "exact": {},
    "direct": {"n_centers": 60, "solver": "direct"},
    "iterative": {"n_centers": 60, "solver": "iterative", "tol": 1e-6},
}
each_kernel = pytest.mark.parametrize("kernel", KERNELS)
each_solver = pytest.mark.parametrize("solver", SOLVERS)


def problem(n=240, targets=6, dtype=np.float64, width=5):
    """Simulated nonlinear targets, from nearly clean to mostly noise."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n + 200, width))
    first, second = X @ rng.standard_normal((2, width, targets)) / np.sqrt(width)
    Y = np.sin(first) + first * second + 3
    Y += rng.standard_normal(Y.shape) * np.geomspace(0.1, 2, targets)
    X, Y = X.astype(dtype), Y.astype(dtype)
    return X[:n], Y[:n], np.arange(n) * 5 // n, X[n:], Y[n:]


def explicit_features(kernel, model, X, X_new):
    """Features on which plain ridge is the model, from scikit-learn's kernels."""
    centres = np.asarray(model.solution_.regressor.centres) + X.mean(axis=0)
    if kernel == "linear":
        return X, X_new

    def against(rows):
        return pairwise_kernels(rows, centres, kernel.replace("tanh", "sigmoid"), **KERNELS[kernel])

    if kernel == "tanh":
        return against(X), against(X_new)
    values, vectors = np.linalg.eigh(against(centres))
    kept = values > 1e-11 * values.max()
    whitening = vectors[:, kept] / np.sqrt(values[kept])
    return against(X) @ whitening, against(X_new) @ whitening


@parametrize_with_checks([fixed_kernel(), fixed_kernel("linear", n_centers=15)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@each_kernel
@each_solver
def test_matches_refitting_plain_ridge_on_explicit_features(kernel, solver):
    X, Y, groups, X_new, _ = problem()
    X, X_new = X + 0.5, X_new + 0.5
    model = fixed_kernel(kernel, alphas=ALPHAS, **KERNELS[kernel], **SOLVERS[solver])
    assert model.fit(X, Y, groups=groups).solver_ == solver
    features, new = explicit_features(kernel, model, X, X_new)
    expected = reference.predict(features, Y, model.alpha_, new)
    np.testing.assert_allclose(
        model.predict(X_new), expected, atol=1e-4 if solver == "iterative" else 1e-6
    )
    splits = reference.group_splits(groups)
    if solver == "iterative":
        centred = features - features.mean(axis=0), Y - Y.mean(axis=0)
        losses = reference.held_out_losses(*centred, ALPHAS, splits[2:3], intercept=False)
        chosen = losses[np.searchsorted(ALPHAS, model.alpha_), np.arange(6)]
        np.testing.assert_allclose(
            model.cv_r2_, 1 - chosen / (centred[1][groups == 2] ** 2).sum(0), atol=1e-4
        )
        np.testing.assert_allclose(chosen, losses.min(axis=0), rtol=0.01)
        return
    losses = reference.held_out_losses(features, Y, ALPHAS, splits)
    np.testing.assert_array_equal(model.alpha_, ALPHAS[losses.argmin(axis=0)])
    np.testing.assert_allclose(
        model.cv_r2_, 1 - losses.min(axis=0) / Y.var(axis=0) / 240, atol=1e-6
    )


@pytest.mark.parametrize("kernel", ["linear", "polynomial", "rbf"])
def test_matches_scikit_learn_without_an_intercept(kernel):
    X, Y, _, X_new, _ = problem()
    settings = {"kernel": kernel, **KERNELS[kernel]}
    ours = fixed_kernel(alphas=[0.3], fit_intercept=False, **settings).fit(X + 1, Y)
    theirs = KernelRidge(alpha=0.3, **settings).fit(X + 1, Y)
    np.testing.assert_allclose(ours.predict(X_new + 1), theirs.predict(X_new + 1), atol=1e-7)


@pytest.mark.parametrize("solver", ["direct", "iterative"])
def test_centres_that_span_the_kernel_lose_nothing(solver):
    X, Y, _, X_new, _ = problem()
    for intercept in (True, False):
        exact = fixed_kernel("polynomial", degree=2, alphas=[0.5], fit_intercept=intercept)
        approximate = clone(exact).set_params(**SOLVERS[solver]).fit(X, Y)
        assert len(approximate.solution_.regressor.centres) == 21
        np.testing.assert_allclose(
            approximate.predict(X_new), exact.fit(X, Y).predict(X_new), atol=1e-4
        )


@each_kernel
@each_solver
def test_defaults_follow_units_and_float32_offsets(kernel, solver, as_if_large):
    X, Y, groups, X_new, Y_new = problem()
    model = fixed_kernel(kernel, **SOLVERS[solver])
    plain = clone(model).fit(X, Y, groups=groups).predict(X_new)
    X, X_new = (((each + 100) * 1e-4).astype(np.float32) for each in (X, X_new))
    moved = model.fit(X, (Y + 1000).astype(np.float32), groups=groups).predict(X_new)
    assert moved.dtype == np.float32
    errors = [((each - Y_new) ** 2).mean(axis=0) for each in (moved - 1000, plain)]
    np.testing.assert_allclose(*errors, rtol=0.02)


@pytest.mark.parametrize("kernel", ["polynomial", "rbf", "tanh"])
@each_solver
def test_finds_what_is_planted_and_nothing_in_shuffled_data(kernel, solver):
    X, Y, groups, X_new, Y_new = problem(400)
    model = fixed_kernel(kernel, **SOLVERS[solver])
    assert reference.correlation(model.fit(X, Y, groups=groups).predict(X_new), Y_new)[0] > 0.8
    shuffled = np.random.default_rng(1).permutation(Y)
    assert abs(model.fit(X, shuffled, groups=groups).score(X_new, Y_new)) < 0.08


@pytest.mark.parametrize("degree", [2, 3])
def test_a_given_gamma_survives_features_far_from_zero(degree, other_device):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((900, 4))
    y = X[:, 0] * X[:, 1] + X[:, 2] + 0.3 * rng.standard_normal(900)
    for device in ("cpu", other_device):
        model = fixed_kernel("polynomial", degree=degree, gamma=1, device=device)
        assert model.fit(X[:600] + 100, y[:600]).score(X[600:] + 100, y[600:]) > 0.9


@each_solver
def test_default_grid_recovers_a_noiseless_polynomial(solver):
    X = problem(width=2)[0]
    model = fixed_kernel("polynomial", degree=2, **SOLVERS[solver]).fit(X, 4 * X[:, 0] * X[:, 1])
    np.testing.assert_allclose(model.volterra_kernel(2), [[0, 2], [2, 0]], atol=1e-3)


def test_tanh_uses_its_negative_directions():
    X, _, groups, X_new, _ = problem()
    # The kernel's quadratic term is negative, so this target lies wholly along them.
    y, y_new = (each[:, 0] * each[:, 1] for each in (X, X_new))
    model = fixed_kernel("tanh", gamma=0.05).fit(X, y, groups=groups)
    assert np.linalg.eigvalsh(np.tanh(0.05 * X @ X.T + 1)).min() < -0.1
    assert model.score(X_new, y_new) > 0.99


@pytest.mark.parametrize("order", [1, 2, 3, 4])
@pytest.mark.parametrize("settings", [{}, {"gamma": 0.1}, SOLVERS["direct"], SOLVERS["iterative"]])
def test_volterra_kernels_reproduce_the_predictions(order, settings):
    X, Y, _, X_new, _ = problem(120)
    X, X_new = X * [1, 2, 3, 1, 1] + 2, X_new * [1, 2, 3, 1, 1] + 2
    model = fixed_kernel("polynomial", degree=order, **settings).fit(X, Y[:, 0])
    for about in (None, X[0]):
        shifted, total = X_new - (0 if about is None else about), 0
        for k in range(order + 1):
            term = np.broadcast_to(model.volterra_kernel(k, about), (200,) + (5,) * k)
            for _ in range(k):
                term = np.einsum("n...i,ni->n...", term, shifted)
            total += term
        np.testing.assert_allclose(total, model.predict(X_new), rtol=0, atol=1e-6)


@each_solver
def test_a_bad_target_is_listed_and_changes_no_other(solver):
    X, Y, groups, X_new, _ = problem()
    model = fixed_kernel("polynomial", degree=2, **SOLVERS[solver])
    clean = clone(model).fit(X, Y, groups=groups)
    Y[5, 1], Y[:, 2] = np.nan, 0.1
    predicted = model.fit(X, Y, groups=groups).predict(X_new)
    assert model.unfitted_ == {1: "not finite", 2: "constant"}
    assert np.isnan(predicted[:, 1:3]).all() and np.isnan(model.alpha_[1:3]).all()
    np.testing.assert_allclose(predicted[:, 3:], clean.predict(X_new)[:, 3:], atol=1e-7)
    np.testing.assert_allclose(*(m.volterra_kernel(2, target=4) for m in (model, clean)), atol=1e-7)
    assert np.isnan(model.fit(X, Y[:, 2]).predict(X_new)).all()


@each_kernel
@each_solver
def test_constant_features_predict_the_mean(kernel, solver):
    X, Y, *_ = problem(100)
    model = fixed_kernel(kernel, **SOLVERS[solver]).fit(0 * X + 3, Y)
    np.testing.assert_allclose(model.predict(0 * X[:1] + 3)[0], Y.mean(axis=0), atol=1e-6)


def test_size_alone_chooses_the_approximation(monkeypatch):
    monkeypatch.setattr(kernel_engine, "EXACT_SAMPLES", 200)
    monkeypatch.setattr(kernel_engine, "DEFAULT_CENTRES", 30)
    X, Y, *_ = problem()
    assert fixed_kernel().fit(X[:200], Y[:200]).solver_ == "exact"
    assert fixed_kernel(n_centers=240).fit(X, Y).solver_ == "exact"
    first, again, other = (fixed_kernel(random_state=s).fit(X, Y) for s in (0, 0, 1))
    assert first.solver_ == "direct" and len(first.solution_.regressor.centres) == 30
    np.testing.assert_array_equal(first.predict(X), again.predict(X))
    assert np.abs(first.predict(X) - other.predict(X)).max() > 0.01


def test_repeated_rows_stay_together():
    rng = np.random.default_rng(0)
    images, responses = rng.standard_normal((30, 80)), rng.standard_normal((30, 10))
    order = rng.permutation(np.tile(np.arange(30), 6))
    Y = responses[order] + 0.1 * rng.standard_normal((180, 10))
    assert fixed_kernel().fit(images[order], Y).cv_r2_.mean() < 0.1


@each_solver
def test_the_least_memory_and_any_storage_change_nothing(solver, tmp_path):
    X, Y, groups, X_new, _ = problem(targets=4 if solver == "iterative" else 40)
    model = fixed_kernel(**SOLVERS[solver])
    expected = clone(model).fit(X, Y, groups=groups).predict(X_new)
    with pytest.raises(cal.OutOfMemoryError, match=r'memory=".+" or more.+n_centers') as refusal:
        model.set_params(memory="10kB").fit(X, Y, groups=groups)
    np.save(tmp_path / "Y.npy", Y)
    model.set_params(memory=str(refusal.value).split('"')[1])
    model.fit(da.from_array(X, (137, 3)), np.load(tmp_path / "Y.npy", mmap_mode="r"), groups=groups)
    assert len(model.solution_.regressor.blocks) > 1 or solver == "exact"
    np.testing.assert_allclose(model.predict(da.from_array(X_new, 130)), expected, atol=1e-6)


@pytest.mark.parametrize("solver", ["direct", "iterative"])
def test_many_samples_stream_in_bounded_memory(solver, monkeypatch):
    for module in ("kernel.engine", "kernel.function"):
        monkeypatch.setattr(f"encoding.solvers.{module}.TILE", 2**17)
    X, Y, _, X_new, Y_new = problem(60_000, targets=2, dtype=np.float32, width=12)
    model = fixed_kernel(
        n_centers=200, solver=solver, memory="60MB" if solver == "direct" else "20MB"
    )
    tracemalloc.start()
    model.fit(X, Y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (40e6 if solver == "direct" else 20e6)  # K_nm alone is 48 MB
    assert model.solution_.regressor.blocks[0].dtype == np.float32
    assert reference.correlation(model.predict(X_new), Y_new)[0] > 0.8


def simulated_runs(count=5, length=100):
    """Responses to a product of two lags, with a baseline and a drift of their own in each run."""
    rng, runs = np.random.default_rng(0), []
    for run in range(count):
        x = rng.standard_normal((length, 2))
        y = np.outer(np.roll(x[:, 0], 1) * x[:, 1], [1, -2, 1]) + 0.1 * rng.standard_normal(
            (length, 3)
        )
        y += 10 * run + np.linspace(0, run, length)[:, None]
        y[:, 2] = np.nan if run == 1 else y[:, 2]
        valid = (np.arange(length) % 17) > 0
        y[~valid] = np.nan
        streams = (cal.Stream.from_array(each, rate=1) for each in (x + 50, y))
        runs.append(cal.Run(*streams, valid=valid))
    return runs


@each_solver
@pytest.mark.parametrize("drift", [None, 200.0])
def test_a_linear_kernel_in_an_encoder_is_ridge(solver, drift):
    runs, cleaning = simulated_runs(), cal.Cleaning(drift, standardize=False)
    ours, ridge = (
        cal.Encoder(cal.Raw(), cal.Lags(0, 2), regressor, cleaning=cleaning).fit(runs[:-1])
        for regressor in (
            fixed_kernel("linear", alphas=[3.0], **SOLVERS[solver]),
            cal.RidgeCV([3.0]),
        )
    )
    np.testing.assert_allclose(ours.predict(runs[-1]), ridge.predict(runs[-1]), atol=1e-4)


@each_solver
def test_in_an_encoder_saved_and_loaded(solver, tmp_path):
    runs, regressor = simulated_runs(), fixed_kernel("polynomial", degree=2, **SOLVERS[solver])
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 1), regressor, cleaning=cal.Cleaning(200.0))
    model = encoder.fit(runs[:-1], checkpoint=tmp_path / "steps")
    assert model.score(runs[-1:]).r.min() > 0.95
    model.save(tmp_path / "model.zarr")
    loaded = cal.load(tmp_path / "model.zarr")
    np.testing.assert_array_equal(loaded.predict(runs[-1]), model.predict(runs[-1]))
    second = loaded.solution.polynomial(0).volterra_kernel(2)
    assert np.unravel_index(second.argmax(), (4, 4)) in ((1, 2), (2, 1))


@each_kernel
@each_solver
def test_on_another_device(kernel, solver, other_device, as_if_large):
    X, Y, groups, X_new, _ = problem(120, targets=2, dtype=np.float32)
    model = fixed_kernel(kernel, alphas=ALPHAS[1:4], **SOLVERS[solver]).set_params(tol=1e-4)
    here = clone(model).set_params(device="cpu").fit(X, Y, groups=groups)
    there = model.set_params(device=other_device).fit(X, Y, groups=groups)
    np.testing.assert_allclose(there.predict(X_new), here.predict(X_new), atol=1e-2)


@each_solver
@pytest.mark.parametrize("drift", [None, 200.0])
def test_lagged_runs_with_gaps_on_another_device(solver, drift, other_device):
    runs, regressor = simulated_runs(), fixed_kernel(alphas=[0.1, 3.0], **SOLVERS[solver])
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 1), regressor, cleaning=cal.Cleaning(drift))
    here, there = (
        encoder.fit(runs[:-1], device=device).predict(runs[-1], device=device)
        for device in ("cpu", other_device)
    )
    np.testing.assert_allclose(there, here, atol=1e-4)


@pytest.mark.parametrize("copies", [0, 1, 7])
@pytest.mark.parametrize("jitter", [0, 1e-7])
def test_another_device_drops_redundant_centres_too(copies, jitter, other_device):
    kernel, centres = Kernel("rbf", 1, 0.3, 0.0, np.zeros(5)), problem(30)[0]
    centres = np.concatenate([centres[:copies] + jitter, centres])
    kept, whitening, delicate = factor_centres(kernel, other_device.put(centres), other_device)
    assert len(kept) == 30 and not delicate
    whitened = whitening.T @ pairwise_kernels(kept, metric="rbf", gamma=0.3) @ whitening
    np.testing.assert_allclose(whitened, np.eye(30), atol=1e-10)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("linear", {}),
        ("polynomial", {"degree": 3, "gamma": 3e-3, "coef0": 0.7}),
        ("rbf", {"gamma": 3e-3}),
        ("rbf", {"gamma": 1e-9}),
        ("rbf", {"gamma": 5.0}),
    ],
)
def test_wide_rows_in_float32_keep_what_varies_in_the_kernel(name, settings, other_device):
    rows = np.random.default_rng(0).standard_normal((40, 300)).astype(np.float32)
    rows[1] = rows[0] + 0.01
    kernel = replace(Kernel(name, 1, 1.0, 0.0, np.zeros(300)), **settings)
    expected = pairwise_kernels(rows.astype(np.float64), metric=name, **settings)
    for device in (HOST, other_device):
        found = to_host(kernel.among(device.put(rows), device, single=True))
        np.testing.assert_allclose(found, expected, rtol=0, atol=5e-6 * np.ptp(expected))


def test_a_nearly_constant_kernel_keeps_its_intercept_in_float32(as_if_large):
    X, Y, groups, X_new, _ = problem(dtype=np.float32, width=300)
    Y += X[:, :1]
    model = fixed_kernel(gamma=1e-8, alphas=[1e-6])
    expected = clone(model).fit(X.astype(np.float64), Y, groups=groups).predict(X_new)
    assert model.fit(X, Y, groups=groups).solution_.regressor.blocks[0].dtype == np.float32
    np.testing.assert_allclose(model.predict(X_new), expected, atol=1e-3)


@pytest.mark.parametrize("memory", [80e9, 60e6])
def test_sweeps_upload_the_samples_once_whether_or_not_a_card_holds_the_tiles(memory):
    X, Y, groups, X_new, _ = problem(50_000, targets=3, dtype=np.float32, width=12)
    model = fixed_kernel(n_centers=300, solver="iterative")  # K_nm is 60 MB
    expected = clone(model).set_params(device="cpu").fit(X, Y, groups=groups).predict(X_new)
    with metered_cupy.installed(memory=memory) as meter:
        model.set_params(device="cuda").fit(X, Y, groups=groups)
        assert meter.counts["uploaded"] < 1.5 * (X.nbytes + Y.nbytes)
        assert meter.counts["waits"] < 60 and meter.live[0] == 0
        assert meter.peak[0] <= Cuda().within().room
        np.testing.assert_allclose(model.predict(X_new), expected, atol=0.01)


def test_a_card_gets_the_coefficients_once_for_many_blocks_of_predictions():
    X, Y, *_ = problem(300, targets=600)
    model, X_new = fixed_kernel(alphas=[1.0], device="cpu").fit(X, Y), np.tile(X, (20, 1))
    expected = model.predict(X_new)
    with metered_cupy.installed(memory=60e6) as meter:
        np.testing.assert_allclose(model.set_params(device="cuda").predict(X_new), expected)
        assert meter.counts["waits"] > 5 and meter.counts["uploaded"] < 1.5 * (
            X_new.nbytes + Y.nbytes
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kernel": "laplacian"}, "kernel must be one of"),
        ({"degree": 2.5}, "degree must be"),
        ({"gamma": 0}, "gamma must be above 0"),
        ({"coef0": np.nan}, "coef0 must be"),
        ({"n_centers": 0}, "n_centers must be"),
        ({"solver": "svd"}, "solver must be"),
        ({"alphas": [-1]}, "above 0"),
        ({"kernel": "poly", "gamma": 1e200}, "overflows"),
    ],
)
def test_bad_settings_are_named(settings, message):
    X, Y, *_ = problem(40)
    with pytest.raises(cal.InputError, match=message):
        fixed_kernel(**settings).fit(X, Y)


def test_only_a_polynomial_has_volterra_kernels():
    X, Y, *_ = problem(40)
    with pytest.raises(cal.InputError, match="rbf kernel is no polynomial"):
        fixed_kernel().fit(X, Y[:, 0]).volterra_kernel(2)
