"""Checkpoints, the feature cache, plans and clusters."""

import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import calcarine as cal
from streams.compute import work

ENCODER = cal.Encoder({"x": cal.Raw()}, cal.Lags(0, 2))


class Steps(list):
    """A progress callback that records each finished step, and can interrupt."""

    def __init__(self, stop_at=None):
        self.stop_at, self.started = stop_at, {}

    def __call__(self, stage, done, total):
        if self.started.setdefault(stage, done) < done and stage != "Checking inputs":
            self.append(stage)
        if len(self) == self.stop_at:
            raise KeyboardInterrupt


def test_an_interrupted_fit_carries_on(study, as_runs, shape, cache):
    runs = as_runs(*study(**shape[0])[:2], "bold")
    expected, whole = ENCODER.fit(runs).weights().values, Steps()
    ENCODER.fit(runs, checkpoint=True, progress=whole)
    for stop_at in (2, len(whole) - 1):
        gc.collect()
        with pytest.raises(KeyboardInterrupt):
            ENCODER.fit(runs, checkpoint=True, progress=Steps(stop_at))
        resumed = Steps()
        weights = ENCODER.fit(runs, checkpoint=True, progress=resumed).weights().values
        assert len(resumed) == len(whole) - stop_at
        np.testing.assert_allclose(weights, expected, atol=1e-10)
    gc.collect()
    assert not list((cache / "work").iterdir())


def test_a_full_disk_loses_no_finished_step(study, as_runs, tmp_path, monkeypatch):
    runs, write, stages = as_runs(*study()[:2]), work.write_npy, Steps()

    def until_full(path, matrix):
        write(path, matrix)
        if "Summing moments" in stages:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(work, "write_npy", until_full)
        ENCODER.fit(runs, checkpoint=tmp_path, progress=stages)
    resumed = Steps()
    model = ENCODER.fit(runs, checkpoint=tmp_path, progress=resumed)
    assert "Surveying runs" not in resumed
    np.testing.assert_allclose(model.weights().values, ENCODER.fit(runs).weights().values)


KILLED = """
import os, signal, sys, numpy as np, calcarine as cal
data = np.load(sys.argv[1])
runs = [cal.Run(*(cal.Stream.from_array(a, 1) for a in p)) for p in zip(data["x"], data["y"])]
def progress(stage, done, total):
    if stage == "Summing moments" and done == 2:
        os.kill(os.getpid(), signal.SIGKILL)
cal.Encoder({"x": cal.Raw()}, cal.Lags(0, 2)).fit(runs, checkpoint=True, progress=progress)
"""


def test_a_killed_process_leaves_work_that_another_takes_over(study, as_runs, tmp_path):
    stimuli, responses, _ = study()
    np.savez(tmp_path / "data.npz", x=stimuli, y=responses)
    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path / "data.npz"], check=False)
    assert killed.returncode == -signal.SIGKILL
    runs, resumed = as_runs(stimuli, responses), Steps()
    model = ENCODER.fit(runs, checkpoint=True, progress=resumed)
    assert resumed.count("Summing moments") == 2
    np.testing.assert_allclose(model.weights().values, ENCODER.fit(runs).weights().values)


def test_a_changed_input_or_setting_reuses_nothing(study, as_runs, tmp_path):
    stimuli, responses, _ = study()

    def check(encoder, **options):
        runs = as_runs(stimuli, np.load(tmp_path / "y.npy", "r"), **options)
        kept = encoder.fit(runs, checkpoint=tmp_path / "work")
        np.testing.assert_allclose(kept.weights().values, encoder.fit(runs).weights().values)

    np.save(tmp_path / "y.npy", responses)
    check(ENCODER)
    responses[1, 50, 3] += 5
    np.save(tmp_path / "y.npy", responses)
    check(ENCODER)
    stimuli[2, 7, 1] += 5
    check(ENCODER)
    check(ENCODER, valid=responses[..., 0] < 1)
    check(ENCODER, confounds=stimuli[..., :1] ** 2)
    check(cal.Encoder({"x": cal.Raw()}, cal.Lags(1, 3)))
    check(cal.Encoder({"x": cal.Raw()}, cal.Lags(0, 2), cal.RidgeCV([50.0])))
    check(cal.Encoder({"x": np.tanh}, cal.Lags(0, 2)))
    check(cal.Encoder({"x": np.sin}, cal.Lags(0, 2)))


def test_two_fits_may_share_a_cache_and_a_checkpoint(study, as_runs, tmp_path):
    runs = as_runs(*study()[:2])
    encoder = cal.Encoder(cal.Function(np.tanh, version=1), cal.Lags(0, 2))
    for checkpoint in (True, tmp_path):
        with ThreadPoolExecutor(3) as pool:
            models = list(
                pool.map(lambda place: encoder.fit(runs, checkpoint=place), [checkpoint] * 3)
            )
        for model in models:
            np.testing.assert_allclose(model.weights().values, encoder.fit(runs).weights().values)


SEEN = []


def counted(block):
    SEEN.append(len(block))
    return np.tanh(block)


def test_costly_features_are_computed_once(study, as_runs, cache, monkeypatch):
    stimuli, responses, _ = study()

    def computed(version):
        SEEN.clear()
        cal.Encoder(cal.Function(counted, version=version)).fit(as_runs(stimuli.copy(), responses))
        return SEEN.count(120)

    assert [computed(1), computed(1), computed(2)] == [4, 0, 4]
    stimuli[0, 0, 0] += 1
    assert computed(2) == 1
    for path in (cache / "features").iterdir():
        path.write_bytes(path.read_bytes()[:200])
    assert computed(2) == 4
    monkeypatch.setenv("CALCARINE_CACHE_LIMIT", "6kB")
    computed(3)
    assert len(list((cache / "features").iterdir())) == 2


def test_the_plan_goes_by_size_and_not_by_memory():
    import dask.array as da

    def plan(n, d, v, memory):
        x, y = (cal.Stream.from_array(da.zeros((n // 12, k), "f4", chunks=-1), 1) for k in (d, v))
        return cal.Encoder(cal.Raw(), cal.Lags(1, 4)).plan([cal.Run(x, y)] * 12, memory=memory)

    sizes = {
        "dual": (3600, 6555, 90_000),
        "moments": (240_000, 256, 100),
        "iterative": (24_000, 6555, 100),
    }
    for solver, size in sizes.items():
        tight, roomy = plan(*size, "2GB"), plan(*size, "500GB")
        assert tight.solver == roomy.solver == solver and tight.dtype == roomy.dtype
        assert tight.memory <= 2e9 and not roomy.spills
    assert "of 2 GB" in str(tight) and tight.seconds > 0
    with pytest.raises(cal.OutOfMemoryError, match=r"needs .* pass memory="):
        plan(12_000, 6555, 100, "1GB")


@pytest.fixture
def client(cache):
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as cluster,
        Client(cluster) as connected,
    ):
        yield connected


def test_a_cluster_gives_the_same_model_though_a_worker_dies(study, as_runs, tmp_path, request):
    cases = []
    for index, sizes in enumerate([(8, 3000, 6), (4, 40, 70)]):
        for name, values in zip("xy", study(*sizes, targets=300), strict=False):
            np.save(tmp_path / f"{name}{index}.npy", values)
        runs = as_runs(*(np.load(tmp_path / f"{name}{index}.npy", "r") for name in "xy"))
        cases.append((runs, ENCODER.fit(runs).weights().values))
    client = request.getfixturevalue("client")
    victims = list(client.run(os.getpid).values())[:1]

    def progress(stage, done, total):
        if stage == "Summing moments" and done == 1 and victims:
            threading.Thread(target=os.kill, args=(victims.pop(), signal.SIGKILL)).start()

    for runs, expected in cases:
        model = ENCODER.fit(runs, progress=progress)
        np.testing.assert_allclose(model.weights().values, expected, atol=1e-10)
    assert not victims
    sizes = client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.task_prefixes))
    assert sizes, "the work ran on the cluster"
