"""Nyström and Volterra models take more runs."""

from dataclasses import replace

import numpy as np
import pytest

import calcarine as cal
from encoding.solvers.kernel import engine
from encoding.solvers.kernel.nystrom.direct import Sums

ALPHAS = 10.0 ** np.arange(-3, 3)
PLAIN = cal.Cleaning(None, "run", False)


def day(seed, length=400, dtype=np.float64, noise=0.3, shift=0.2):
    """Each day's stimulus has another mean and contrast, and its response another baseline."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((length, 4)) * (1 + shift * seed / 2) + shift * seed
    y = x[:, :3] + x[:, :1] * np.roll(x[:, 1:], 1, axis=0) + seed
    y += noise * rng.standard_normal(y.shape)
    return cal.Run(*(cal.Stream.from_array(each.astype(dtype), 1) for each in (x, y)))


def with_response(run, change):
    values = np.array(run.response)
    change(values)
    return cal.Run(run.stimulus, cal.Stream.from_array(values, 1))


def nystrom(solver="direct", kernel="rbf", cleaning=PLAIN, **more):
    regressor = cal.KernelRidgeCV(
        kernel, **{"n_centers": 60, "solver": solver, "alphas": ALPHAS, "tol": 1e-6, **more}
    )
    return cal.Encoder(cal.Raw(), cal.Lags(0, 1), regressor, cleaning=cleaning)


@pytest.fixture(params=["sums", "samples", "iterative"])
def solver(request, monkeypatch):
    """By what a fit keeps."""
    monkeypatch.setattr(engine, "_QUICKLY_SUMMED", 0 if request.param == "sums" else 10**6)
    return "iterative" if request.param == "iterative" else "direct"


def predicted(model, run, **options):
    return np.asarray(model.predict(run, **options))


def reference(first, runs, alphas, test):
    """In plain NumPy, with the `first` model's centres, kernel and scaling: predictions for `test`,
    and the leave-one-run-out error of each of ALPHAS. Each run has its own baseline."""
    fit, centre = first.regressor, first.solution.centres[0]

    def kernel(a, b):
        return np.exp(-fit.kernel.gamma * ((a[:, None] - b) ** 2).sum(axis=2))

    def columns(run, before):
        x = np.asarray(run.stimulus, float)
        rows = np.hstack([x - centre, np.vstack([before, x[:-1]]) - centre])
        return kernel(rows * first.solution.factors, fit.centres)

    whole = [(columns(r, np.mean(r.stimulus, axis=0)), np.asarray(r.response, float)) for r in runs]
    parts = [(K - K.mean(axis=0), y - y.mean(axis=0)) for K, y in whole]

    def solved(parts, alpha):
        gram = sum(K.T @ K for K, _ in parts) + alpha * kernel(fit.centres, fit.centres)
        return np.linalg.solve(gram, sum(K.T @ y for K, y in parts))

    errors = [
        sum(
            ((y - K @ solved(parts[:i] + parts[i + 1 :], alpha)) ** 2).sum(axis=0)
            for i, (K, y) in enumerate(parts)
        )
        for alpha in ALPHAS
    ]
    duals = np.transpose([solved(parts, alpha)[:, i] for i, alpha in enumerate(alphas)])
    K, y = (np.vstack(each).mean(axis=0) for each in zip(*whole, strict=True))
    return (columns(test, centre) - K) @ duals + y, np.array(errors)


def test_a_nystrom_update_is_the_fit_to_all_the_runs_with_those_centres(solver, tmp_path):
    runs, test = [day(seed) for seed in range(5)], day(2, 50)
    first = nystrom(solver).fit(runs[:2])
    assert isinstance(first.solution.past.state, Sums) == (not engine._QUICKLY_SUMMED)
    first.update(runs[2]).save(tmp_path / "three")
    model = cal.load(tmp_path / "three").update(runs[3:])
    expected, errors = reference(first, runs, model.alpha, test)
    np.testing.assert_allclose(predicted(model, test), expected, atol=1e-4)
    assert np.abs(predicted(first, test) - expected).max() > 0.5
    assert {*map(tuple, model.regressor.centres)} == {*map(tuple, first.regressor.centres)}
    if solver == "direct":
        np.testing.assert_array_equal(model.alpha, ALPHAS[errors.argmin(axis=0)])
    assert "centres" in model.info()["updated"] and "updated" not in first.info()
    with pytest.raises(cal.InputError, match="count twice"):
        model.update(runs[2])


@pytest.mark.parametrize("kernel", ["rbf", "linear", "polynomial", "tanh"])
def test_sums_and_samples_give_one_update_whatever_the_runs_hold(kernel, monkeypatch):
    """A channel that a run lacks, one that begins to vary, drift, censoring and a repeat."""
    runs = [with_response(day(seed), lambda y: y[:, 2].fill(0)) for seed in range(2)]
    runs.append(with_response(day(2), lambda y: y[:, 1].fill(np.nan)))
    runs.append(cal.Run(day(3).stimulus, day(3).response, valid=np.arange(400) % 7 > 0))
    runs.append(cal.Run(runs[0].stimulus, day(0, noise=0.5).response))
    models = []
    for most in (0, 15, 10**6):  # with 15, the first update goes from samples to sums
        monkeypatch.setattr(engine, "_QUICKLY_SUMMED", most)
        first = nystrom(kernel=kernel, cleaning=cal.Cleaning(100.0, "run", False)).fit(runs[:2])
        assert list(first.unfitted) == [2]
        models.append(first.update(runs[2]).update(runs[3:]))
    for model in models[:2]:
        assert not model.unfitted and isinstance(model.solution.past.state, Sums)
        np.testing.assert_allclose(*(predicted(m, runs[1]) for m in (model, models[2])), atol=1e-6)
        np.testing.assert_allclose(model.cv_r2, models[2].cv_r2, atol=1e-6)


def test_a_model_of_one_run_takes_more_in_single_precision(solver, as_if_large):
    runs, test = [day(seed, dtype=np.float32) for seed in range(3)], day(1, 50, np.float32)
    first = nystrom(solver, tol=1e-5).fit(runs[0])
    model = first.update(runs[1]).update(runs[2], checkpoint=True)
    assert model.regressor.blocks[0].dtype == np.float32
    expected, _ = reference(first, runs, model.alpha, test)
    np.testing.assert_allclose(predicted(model, test), expected, atol=0.02)


def test_a_nystrom_update_reads_no_old_file(solver, tmp_path):
    runs = []
    for seed in range(2):
        np.save(tmp_path / f"x{seed}.npy", day(seed).stimulus)
        np.save(tmp_path / f"y{seed}.npy", day(seed).response)
        runs.append(cal.Run(*(cal.read_array(tmp_path / f"{n}{seed}.npy", rate=1) for n in "xy")))
    model = nystrom(solver).fit(runs)
    expected = predicted(model.update(day(2)), day(3))
    for file in tmp_path.glob("*.npy"):
        np.load(file, mmap_mode="r+")[:] = 0
    np.testing.assert_array_equal(predicted(model.update(day(2)), day(3)), expected)


def test_a_nystrom_model_is_updated_on_any_device(solver, other_device):
    runs, encoder = [day(seed) for seed in range(3)], nystrom(solver)
    there = encoder.fit(runs[:2], device=other_device).update(runs[2], device=other_device)
    here = encoder.fit(runs[:2], device="cpu").update(runs[2], device="cpu")
    np.testing.assert_allclose(predicted(there, runs[0]), predicted(here, runs[0]), atol=1e-4)


def test_a_model_that_keeps_nothing_says_so(tmp_path):
    model = nystrom().fit([day(0), day(1)])
    model.save(tmp_path / "bare", updatable=False)
    released = replace(model, solution=replace(model.solution, past=None))
    for each in (cal.load(tmp_path / "bare"), released, nystrom(n_centers=None).fit(day(0))):
        with pytest.raises(cal.InputError, match=r"keeps nothing of its runs.*Fit again"):
            each.update(day(2))
