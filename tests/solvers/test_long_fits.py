"""Every regressor plans, resumes, and runs on a cluster."""

import gc
import pickle
from threading import RLock

import numpy as np
import pytest

import calcarine as cal
from encoding.solvers.volterra import descent
from streams.compute import work

REGRESSORS = {
    "exact": cal.KernelRidgeCV(gamma="scale"),
    "direct": cal.KernelRidgeCV(n_centers=300, solver="direct", gamma="scale"),
    "iterative": cal.KernelRidgeCV(n_centers=300, solver="iterative", tol=1e-6, gamma="scale"),
    "learned": cal.KernelRidgeCV(n_centers=40),
    "boosting": cal.BoostedVolterra(n_units=8, max_rounds=1, n_components=4),
}
each_regressor = pytest.mark.parametrize("name", REGRESSORS)
FIRST_PASS = ("Checking inputs", "Computing features", "Reading responses", "Surveying runs")


def encoder_of(name):
    cleaning = cal.Cleaning(drift=100.0)
    return cal.Encoder(cal.Raw(), cal.Lags(0, 1), REGRESSORS[name], cleaning=cleaning)


@pytest.fixture
def runs(tmp_path):
    """Simulated, in files. One channel is absent from a run, and one is constant."""
    rng, found = np.random.default_rng(0), []
    for run in range(3):
        x = rng.standard_normal((200, 10))
        y = x[:, :6] + x[:, :1] * x[:, 1:7] + 0.3 * rng.standard_normal((200, 6)) + run
        y[:, 2], y[:, 3] = np.nan if run == 1 else y[:, 2], 0
        paths = [tmp_path / f"{name}{run}.npy" for name in "xy"]
        for path, values in zip(paths, (x, y), strict=True):
            np.save(path, values)
        found.append(cal.Run(*(cal.Stream.from_array(np.load(p, "r"), rate=1) for p in paths)))
    return found


def assert_same(name, model, expected, run):
    """Boosting would grow any difference in rounding, so it may have none."""
    found, expected = np.asarray(model.predict(run)), np.asarray(expected.predict(run))
    assert np.nanstd(expected) > 0.1
    np.testing.assert_allclose(found, expected, rtol=0, atol=0 if name == "boosting" else 1e-5)


@each_regressor
def test_the_plan_names_the_steps_that_are_run(name, runs):
    stages, encoder = {}, encoder_of(name)
    encoder.fit(runs, progress=lambda stage, *counts: stages.update({stage: counts}))
    plan, minor = encoder.plan(runs), (*FIRST_PASS, "Merging moments", "Pooling moments")
    order = sorted if name == "learned" else list  # its several fits take their steps in turn
    assert order(step.name for step in plan.steps) == order(s for s in stages if s not in minor)
    assert all(done == total for done, total in stages.values())
    assert plan.solver == name.replace("learned", "direct")
    assert 0 < plan.memory < plan.budget and plan.seconds > 0
    assert encoder.plan(runs[:2]).operations < plan.operations


@each_regressor
def test_too_small_a_budget_is_refused_before_any_work_with_one_that_does(name, runs):
    reports, encoder = [], encoder_of(name)
    with pytest.raises(cal.OutOfMemoryError, match="pass memory=") as refusal:
        encoder.fit(runs, memory="10kB", progress=lambda *report: reports.append(report))
    assert not reports
    model = encoder.fit(runs, memory=str(refusal.value).split('"')[1])
    assert_same(name, model, encoder.fit(runs), runs[0])


@each_regressor
def test_an_interrupted_fit_repeats_no_finished_step(name, runs, cache, monkeypatch):
    monkeypatch.setattr(descent, "_MOST_CHECKS", 3)
    encoder, store, finished, allowed = encoder_of(name), work._run_and_store, [], np.inf
    in_turn = RLock()

    def counted(place, *arguments):
        with in_turn:  # two threads could otherwise both pass the count
            if len(finished) == allowed:
                raise KeyboardInterrupt
            store(place, *arguments)
            finished.append(place.name)

    monkeypatch.setattr(work, "_run_and_store", counted)
    expected = encoder.fit(runs)
    encoder.fit(runs, checkpoint=True)
    whole = sorted(finished)
    assert len(whole) >= len(runs) + 3
    for allowed in (len(runs) + 1, len(whole) - 1):
        gc.collect()
        finished.clear()
        with pytest.raises(KeyboardInterrupt):
            encoder.fit(runs, checkpoint=True)
        allowed, reports = np.inf, []
        model = encoder.fit(runs, checkpoint=True, progress=lambda *r, to=reports: to.append(r))
        assert sorted(finished) == whole
        assert_same(name, model, expected, runs[0])
        del model
    if name == "boosting":  # two groups of two orders, of which the first was finished
        assert sorted({done for stage, done, _ in reports if stage == "Boosting"}) == [2, 3, 4]
    gc.collect()
    assert not list((cache / "work").iterdir())


def test_frames_that_cannot_be_cut_are_refused_before_they_are_whitened():
    noise = cal.Stream.from_array(np.random.default_rng(0).standard_normal((2000, 400)), rate=1)
    run, stages = cal.Run(noise, cal.Stream.from_array(np.asarray(noise)[:, :1], rate=1)), []
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 0), REGRESSORS["boosting"])
    assert encoder.plan(run, memory="2MB").spills
    with pytest.raises(cal.OutOfMemoryError, match="pass memory="):
        encoder.fit(run, memory="2MB", progress=lambda stage, *_: stages.append(stage))
    assert stages[-1] == "Finding components"


def test_a_boosted_fit_that_found_nothing_outlives_its_checkpoint(tmp_path):
    response = cal.Stream.from_array(np.random.default_rng(0).standard_normal((200, 1)), rate=1)
    run = cal.Run(cal.Stream.from_array(np.ones((200, 2)), rate=1), response)
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 1), REGRESSORS["boosting"])
    model = encoder.fit(run, checkpoint=tmp_path / "steps")
    (tmp_path / "steps").rename(tmp_path / "gone")
    assert np.asarray(model.predict(run)) == pytest.approx(np.mean(response))


def test_a_cluster_gives_the_same_fits_and_is_sent_no_large_array(runs, monkeypatch):
    from distributed import Client, LocalCluster

    expected, sent = {name: encoder_of(name).fit(runs) for name in REGRESSORS}, {}

    pack = work._Step.__init__

    def measured(step, name, *parts):
        pack(step, name, *parts)
        filed = sum(place.stop - place.start for each in parts[:2] for place in each.arrays)
        sent[name] = max(sent.get(name, 0), len(pickle.dumps(step)) + filed)

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    monkeypatch.setattr(work._Step, "__init__", measured)
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as cluster,
        Client(cluster),
    ):
        models = {name: encoder_of(name).fit(runs) for name in REGRESSORS}
    for name, model in models.items():
        assert_same(name, model, expected[name], runs[0])
    steps = {
        "_factor_kernel",
        "_factor_centres",
        "_learn_and_sketch",
        "_solve_block",
        "_boost_group",
    }
    assert steps <= sent.keys()
    assert max(sent.values()) < 8 * 600 * 20  # the samples, and far less than a factor or a basis
