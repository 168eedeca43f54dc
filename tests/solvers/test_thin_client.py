"""A client with no card drives workers that have one, and holds nothing large."""

import os
import tracemalloc

import dask.array as da
import numpy as np
import pytest
from distributed import Client
from sklearn.base import clone
from sklearn.linear_model import Ridge
from strict_device import FarDevice

import calcarine as cal
from encoding.solvers.kernel import engine
from encoding.solvers.kernel.nystrom import tiles
from streams.compute.crew import crew
from streams.compute.work import Workspace
from streams.matrices import NpyFile

REGRESSORS = {
    "ridge": cal.RidgeCV(),
    "exact": cal.KernelRidgeCV("polynomial", degree=2, gamma="scale"),
    "direct": cal.KernelRidgeCV(n_centers=15, solver="direct", gamma="scale"),
    "direct from samples": cal.KernelRidgeCV("linear", n_centers=100, solver="direct"),
    "iterative": cal.KernelRidgeCV(n_centers=100, solver="iterative", tol=1e-5, gamma="scale"),
    "learned": cal.KernelRidgeCV(n_centers=30),
    "boosting": cal.BoostedVolterra(order=1, n_units=4, max_rounds=1),
}


def recorded(folder, length, width):
    """Simulated, in files. The last feature repeats the first, so float32 has to be checked."""
    rng, runs = np.random.default_rng(0), []
    for run in range(4):
        x = rng.standard_normal((length, width), np.float32)
        x[:, -1] = x[:, 0]
        y = x[:, :2] + x[:, :1] * x[:, 1:3] + rng.standard_normal((length, 2), np.float32) / 4
        for name, values in {"x": x, "y": y}.items():
            np.save(folder / f"{name}{run}.npy", values)
        runs.append(cal.Run(*(cal.read_array(folder / f"{n}{run}.npy", rate=1) for n in "xy")))
    return runs


def encoder_of(regressor):
    return cal.Encoder(cal.Raw(), cal.Lags(0, 1), regressor, cleaning=cal.Cleaning(None))


@pytest.mark.parametrize("name", REGRESSORS)
def test_only_the_workers_use_the_card(name, cluster, tmp_path, as_if_large):
    runs, encoder = recorded(tmp_path, 200, 4), encoder_of(REGRESSORS[name])

    def fitted(device):
        models = [encoder.fit(runs[:3], device=device)]
        if name != "exact":
            models[0].save(tmp_path / "model", overwrite=True)
            models.append(cal.load(tmp_path / "model").update(runs[3], device=device))
        return [np.asarray(model.predict(runs[0], device="cpu")) for model in models]

    expected = fitted("cpu")
    with Client(cluster):
        found = fitted(FarDevice(client=os.getpid()))
    assert np.std(expected) > 0.2
    np.testing.assert_allclose(found, expected, atol=0.05 if name == "boosting" else 5e-3)


@pytest.mark.parametrize("regressor", [None, Ridge(), *REGRESSORS.values()], ids=repr)
def test_a_plan_is_timed_on_a_worker_and_outlasts_it(regressor, cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("encoding.design.plan._CARD_PRODUCT", 256)
    encoder = cal.Encoder(cal.Raw(), regressor=regressor)  # which measures lags and cleaning
    with Client(cluster):
        plan = encoder.plan(recorded(tmp_path, 200, 4), device=FarDevice(client=os.getpid()))
    assert "strict" in str(plan) and not plan.seconds <= 0


@pytest.mark.parametrize("solver", ["exact", "direct", "iterative"])
def test_the_client_holds_no_matrix_of_a_kernel_fit(solver, cluster, tmp_path):
    size = 1200
    runs, more = recorded(tmp_path, 400, 40), {"n_centers": size, "solver": solver}
    encoder = encoder_of(
        cal.KernelRidgeCV(alphas=[1.0], gamma="scale", **{} if solver == "exact" else more)
    )
    runs = runs[:3] if solver == "exact" else runs
    with Client(cluster):
        encoder.fit(runs[0])  # imports
        tracemalloc.start()
        try:
            model = encoder.fit(runs)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert model.regressor.solver == solver and peak < 4 * size**2 / 2


def test_a_boosted_fit_is_the_same_to_the_bit_and_leaves_its_filters_in_files(cluster, tmp_path):
    runs = recorded(tmp_path, 300, 6)
    encoder = cal.Encoder(cal.Raw(), regressor=cal.BoostedVolterra(n_units=4, max_rounds=1))
    expected = encoder.fit(runs[0]).update(runs[1:3])
    with Client(cluster):
        first = encoder.fit(runs[0])
        model = first.update(runs[1:3])
    for each in (first, model):
        assert isinstance(each.regressor.ensembles[0].filters[0], NpyFile)
    model.save(tmp_path / "model")
    assert not np.array_equal(first.predict(runs[3]), model.predict(runs[3]))
    for each in (model, cal.load(tmp_path / "model")):
        np.testing.assert_array_equal(each.predict(runs[3]), expected.predict(runs[3]))
    kernels = (cal.volterra(each, 0).kernel(2) for each in (model, expected))
    np.testing.assert_array_equal(*kernels)


def sweeps_of(client):
    """How many that another worker's step has asked of each worker."""

    def count(dask_worker):
        return sum(
            str(key).startswith("answer") for key in {each[0] for each in dask_worker.state.log}
        )

    return sorted(client.run(count).values())


@pytest.mark.parametrize("source", ["files", "dask", "card"])
def test_all_workers_share_the_sweeps_of_a_few_targets(source, cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "_A_WORKER", 1)
    monkeypatch.setattr(engine, "tile_height", lambda *_: 64)
    runs, regressor = recorded(tmp_path, 200, 4), clone(REGRESSORS["iterative"])
    x, y = (np.vstack([getattr(run, side) for run in runs]) for side in ("stimulus", "response"))

    def fitted(device):
        if source == "dask":  # an estimator keeps no copy, so each worker reads the chunks
            fit = regressor.set_params(device=device).fit(da.from_array(x, (100, 4)), y)
            return fit.alpha_, fit.cv_r2_, fit.predict(x)
        model = cal.Encoder(cal.Raw(), cal.Lags(0, 1), regressor, cleaning=cal.Cleaning(100.0)).fit(
            runs, device=device
        )
        return model.alpha, model.cv_r2, np.asarray(model.predict(runs[0], device="cpu"))

    expected = fitted("cpu")
    with Client(cluster) as client:
        before = sum(sweeps_of(client))
        found = fitted(FarDevice(client=os.getpid()) if source == "card" else "cpu")
        assert sum(sweeps_of(client)) > before + 10
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=2e-3)


def test_a_lost_member_of_a_crew_is_built_again(cluster, tmp_path):
    driver = tmp_path / "driver"

    def total(numbers, gain):
        if (
            gain == 2
            and os.getpid() != int(driver.read_text())
            and not (tmp_path / "lost").exists()
        ):
            (tmp_path / "lost").touch()
            os._exit(1)
        return np.array(gain * sum(numbers))

    def step():
        driver.write_text(str(os.getpid()))
        with crew(lambda part: range(10)[part], 8) as members:
            return [list(map(int, members.ask(total, np.array(gain)))) for gain in (1, 2, 3)]

    with Client(cluster) as client:
        assert Workspace(client=client).call(step) == [[20, 25], [40, 50], [60, 75]]
        assert (tmp_path / "lost").exists()
        client.wait_for_workers(2)
