"""BoostedVolterra's shared networks and its Poisson loss, on simulated cells."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import calcarine as cal
from encoding.solvers.volterra import descent
from streams.compute.devices import HOST
from streams.compute.memory import memory_budget

COUNT, WIDTH = 12, 12


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(descent, "_MOST_CHECKS", 1)


def small(order=2, **settings):
    return cal.BoostedVolterra(order, **{"n_units": 8, "max_rounds": 2, **settings})


def run_of(x, y, kind="signal", **labels):
    response = replace(cal.Stream.from_array(y, rate=10), kind=kind)
    return cal.Run(cal.Stream.from_array(x, rate=10), response, labels=labels)


def population(seed, length, noise):
    """Each cell mixes the same three terms."""
    rng, mixes = np.random.default_rng(seed), np.random.default_rng(0).normal(size=(3, COUNT))
    x = rng.standard_normal((length, WIDTH))
    y = np.column_stack([x[:, 0], x[:, 1] * x[:, 2], (x[:, 3] ** 2 - 1) / 2**0.5]) @ mixes
    return x, y / np.linalg.norm(mixes, axis=0) + noise * rng.standard_normal(y.shape)


def encoder(**settings):
    cleaning = cal.Cleaning(None, "day", False)
    return cal.Encoder(cal.Raw(), cal.Lags(0, 0), small(**settings), cleaning=cleaning)


@pytest.fixture(scope="module")
def shared():
    """Cell 0 is shuffled, cell 1 silent, and cell 2 is absent on the first day."""
    runs = []
    for day in range(2):
        x, y = population(day + 1, 700, 1.5)
        y[:, 0], y[:, 1] = np.random.default_rng(day).permutation(y[:, 0]), 0
        y[:, 2] = y[:, 2] if day else np.nan
        runs.append(run_of(x, y + 5 * day, day=day))
    return encoder().fit(runs), runs


def test_noisy_cells_gain_from_sharing(shared):
    (model, runs), test = shared, run_of(*population(9, 2000, 0), day=9)
    together = model.score(test).r2
    some = [run_of(np.asarray(r.stimulus), r.response.read()[:, 2:6], **r.labels) for r in runs]
    alone = encoder().fit(some).predict(test).read()
    alone = 1 - np.var(alone - test.response.read()[:, 2:6], axis=0)
    assert together[2:].min() > 0.8 and together[2:6].mean() > alone.mean() + 0.02
    assert model.predict(test).read()[:, 0].var() < 0.03
    assert "share networks" in str(encoder().plan(runs))
    assert "share networks" not in str(encoder(share=False).plan(runs))


def test_a_shared_fit_is_one_polynomial_and_is_saved(shared, tmp_path):
    x = population(9, 50, 0)[0]
    shared[0].save(tmp_path / "model.zarr")
    model, stimulus = cal.load(tmp_path / "model.zarr"), cal.Stream.from_array(x, rate=10)
    assert np.array_equal(model.predict(stimulus), shared[0].predict(stimulus), equal_nan=True)
    for each in (model, model.at_order(1)):
        predicted = each.predict(stimulus)
        assert each.solution.polynomial(5).predict(x) == pytest.approx(predicted.read()[:, 5])
        assert predicted.read(columns=slice(4, 7)) == pytest.approx(predicted.read()[:, 4:7])
    mixes = np.random.default_rng(0).normal(size=(3, COUNT))[:, 5]
    kernel = cal.volterra(model, 5).kernel(2)[0, :, 0]
    assert 2 * kernel[1, 2] == pytest.approx(mixes[1] / np.linalg.norm(mixes), abs=0.2)


def test_a_shared_fit_takes_more_runs(shared, monkeypatch):
    monkeypatch.setattr(descent, "_MOST_CHECKS", 3)
    test = run_of(*population(9, 2000, 0), day=9)
    before = shared[0].score(test).r2
    after = shared[0].update(run_of(*population(5, 700, 0.3), day=5)).score(test).r2
    assert after[1] > 0.5 and after[2:].mean() > before[2:].mean()


def test_cells_with_nothing_in_common_get_networks_of_their_own():
    """Twelve directions do not pass through the four that are shared."""
    X = np.random.default_rng(0).standard_normal((2000, COUNT))
    fit = small(1, n_units=4).fit(X[:1000], X[:1000])
    assert np.var(fit.predict(X[1000:]) - X[1000:], axis=0).max() < 0.01


def test_weak_cells_beside_strong_ones_are_not_dropped():
    """Descent goes on for the strong ones, until the weak ones' outputs have fitted much noise."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((500, 100))
    signal = X @ np.linalg.qr(rng.standard_normal((100, 16)))[0]
    weak = 0.3 * signal[:, :8] + rng.standard_normal((500, 8))
    predicted = cal.BoostedVolterra(1, max_rounds=1).fit(X, np.hstack([signal, weak])).predict(X)
    assert np.sum(np.ptp(predicted[:, 16:], axis=0) > 0) >= 7


def test_cores_and_memory_do_not_change_a_shared_fit(brief):
    from threadpoolctl import threadpool_limits

    X, Y = population(1, 500, 0.5)
    with threadpool_limits(1):
        expected = small(memory="10MB").fit(X, Y).predict(X)
    with threadpool_limits(2):
        assert np.array_equal(small().fit(X, Y).predict(X), expected)
    assert expected.std() > 0.1


def test_a_checkpoint_and_a_cluster_change_nothing(cluster, tmp_path):
    """With few samples, so that a prior is chosen, and with too few shared directions."""
    from distributed import Client

    x = np.random.default_rng(0).standard_normal((600, COUNT))
    x[:, 6:] = x[:, :1] + 0.01 * x[:, 6:]  # half the cells have something in common
    y = x + 1 + 0.05 * np.random.default_rng(1).standard_normal(x.shape)
    run, stages, chosen = run_of(x, y), {}, encoder(order=1, n_units=2, max_rounds=1)
    model = chosen.fit(run, progress=lambda stage, *counts: stages.update({stage: counts}))
    expected, names = model.predict(run).read(), [step.name for step in chosen.plan(run).steps]
    assert names == list(stages)[-6:] and model.regressor.shared
    assert np.var(expected - x, axis=0).max() < 0.03
    for _ in ("fresh", "resumed"):
        found = chosen.fit(run, checkpoint=tmp_path / "steps")
        assert np.array_equal(found.predict(run), expected)
    with Client(cluster):
        chosen.fit(run).save(tmp_path / "model.zarr")
    assert np.array_equal(cal.load(tmp_path / "model.zarr").predict(run), expected)


def test_a_shared_fit_keeps_to_the_least_budget_that_is_accepted(brief):
    X, Y = population(1, 6000, 0.5)
    for loss, values in {"squared": Y, "poisson": (Y > 1).astype(int)}.items():
        with pytest.raises(cal.OutOfMemoryError, match="share=False") as refusal:
            small(loss=loss, memory="100kB").fit(X, values)
        budget = str(refusal.value).split('"')[1]
        tracemalloc.start()
        try:
            small(loss=loss, memory=budget).fit(X, values)
            assert tracemalloc.get_traced_memory()[1] < memory_budget(budget, HOST)
        finally:
            tracemalloc.stop()


def counts(seed, length, gain=1.0, cells=2):
    x = (rng := np.random.default_rng(seed)).standard_normal((length, 4))
    drive = 2 * x[:, 0] + x[:, 1] ** 2 - 3
    rate = gain * np.log1p(np.exp(drive))[:, None] * np.geomspace(0.5, 5, cells)
    return x, rng.poisson(rate), rate


def test_the_poisson_loss_fits_a_rectified_cell(tmp_path):
    runs = [run_of(*counts(day, 2000, 1 + day)[:2], "counts", day=day) for day in range(2)]
    x, y, rate = counts(9, 3000, 1.5)
    test = run_of(x, y, "counts", day=9)
    encoder(loss="poisson").fit(runs).save(tmp_path / "model.zarr")
    model = cal.load(tmp_path / "model.zarr")
    found, squared = (each.predict(test).read() for each in (model, encoder().fit(runs)))
    errors = [np.mean((each - rate) ** 2, axis=0) / rate.var(axis=0) for each in (found, squared)]
    assert errors[0].max() < 0.04 and (errors[0] < errors[1] / 2).all()
    assert found.min() > 0 and found.mean(axis=0) == pytest.approx(rate.mean(axis=0), rel=0.07)
    assert model.score(test).bits_per_spike.min() > 1
    assert model.simulate(test, seed=0).read().mean() == pytest.approx(found.mean(), rel=0.07)
    assert abs(cal.volterra(model, 1).components(2, 1).vectors[0, 0, 1]) > 0.9
    updated = model.update(run_of(*counts(3, 2000, 1.5)[:2], "counts", day=3)).predict(test).read()
    assert np.max(np.mean((updated - rate) ** 2, axis=0) / rate.var(axis=0)) < 0.04


def test_a_population_of_counts_with_a_shuffled_cell():
    X, Y, _ = counts(0, 2000, cells=8)
    Y[:, 0] = np.random.default_rng(0).permutation(Y[:, 0])
    test, _, rate = counts(1, 2000, cells=8)
    found = small(loss="poisson").fit(X, Y).predict(test)
    assert np.max(np.var(found - rate, axis=0)[1:] / rate.var(axis=0)[1:]) < 0.06
    assert found[:, 0].var() < 0.02 * Y[:, 0].var()
    assert found[:, 0].mean() == pytest.approx(Y[:, 0].mean(), rel=0.02)


@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_another_device_agrees_on_a_population(loss, other_device, brief):
    X, Y, _ = counts(0, 300, 3, cells=8)
    here, there = (
        small(1, loss=loss, max_rounds=1, device=each).fit(X, Y).predict(X)
        for each in ("cpu", other_device)
    )
    assert np.corrcoef(here[:, -1], Y[:, -1])[0, 1] > 0.5
    assert there == pytest.approx(here, abs=0.02 * here.std())


def test_what_is_no_count_is_refused():
    X, Y, _ = counts(0, 100)
    with pytest.raises(cal.InputError, match="counts are whole numbers"):
        small(loss="poisson").fit(X, Y + 0.5)
    with pytest.raises(cal.InputError, match='loss must be "squared" or "poisson"'):
        small(loss="huber").fit(X, Y)
    with pytest.raises(cal.InputError, match="as they were recorded"):
        cleaning = cal.Cleaning(None, "run", True)
        cal.Encoder(cal.Raw(), cal.Lags(0, 0), small(loss="poisson"), cleaning=cleaning).fit(
            run_of(X, Y)
        )
