"""Features, statistics, calibration and priors: on a cluster, resumed, and planned."""

import gc
import os
import shutil
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from distributed import Client
from PIL import Image
from strict_device import FarDevice

import calcarine as cal
from decoding.prior import indexing
from encoding.design.plan import Shape
from encoding.design.resources import Resources
from encoding.holdout import showings, spread
from encoding.solvers.ridge.planning import make_plan
from encoding.solvers.ridge.problem import Penalties
from streams.compute.devices import Device
from streams.matrices import NpyFile
from streams.storage.cache import CachedFeatures

ENCODER = cal.Encoder({"a": cal.Raw(), "b": cal.Raw()}, cal.Lags(0, 1), cleaning=cal.Cleaning(None))


def recorded(folder, length=80, channels=6):
    """Four simulated runs, in files."""
    rng, runs = np.random.default_rng(0), []
    weights = rng.standard_normal((6, channels), np.float32)
    for run in range(4):
        x = rng.standard_normal((length, 6), np.float32)
        y = x @ weights + 3 * rng.standard_normal((length, channels), np.float32)
        paths = [folder / f"{name}{run}.npy" for name in "aby"]
        for path, values in zip(paths, (x[:, :3], x[:, 3:], y), strict=True):
            np.save(path, values)
        a, b, y = (cal.read_array(path, rate=1) for path in paths)
        runs.append(cal.Run({"a": a, "b": b}, y))
    return runs


def job_on(runs, name, device="cpu"):
    """The call, its arguments, its stage, and the numbers that it gives."""
    model = ENCODER.fit(runs[:3], device=device)
    if name == "calibration":
        decoder = cal.Decoder(model, device=device)
        return decoder.fit, (runs[:3],), {}, "Cross-validating", lambda d: [*d.r, *d.whitener.flat]
    job, arguments, *rest = {
        "folds": (cal.cross_validate, (ENCODER, runs), "Cross-validating", lambda s: [s.r, s.r2]),
        "partition": (
            cal.partition_variance,
            (ENCODER, runs[:3], runs[3]),
            "Fitting subsets",
            lambda found: list(found.parts.values()),
        ),
        "permutations": (cal.permutation_test, (model, runs[3]), "Permuting", lambda s: [s.r, s.p]),
    }[name]
    return job, arguments, {"device": device}, *rest


JOBS = pytest.mark.parametrize("name", ["folds", "partition", "permutations", "calibration"])


class Steps(Counter):
    """A progress callback that counts the steps that are run, and can interrupt after one."""

    def __init__(self, stop_in=None):
        self.stop_in, self.started = stop_in, {}

    def __call__(self, stage, done, total):
        if self.started.setdefault(stage, done) < done:
            self[stage] += 1
            if stage == self.stop_in:
                raise KeyboardInterrupt


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr("encoding.design.plan._CARD_PRODUCT", 256)
    monkeypatch.setattr(indexing, "_FEWEST_CLIPS", 4)


@JOBS
def test_a_client_with_no_card_plans_and_runs_it_on_the_workers(name, cluster, tmp_path):
    runs = recorded(tmp_path)
    job, arguments, options, stage, numbers = job_on(runs, name)
    expected = numbers(job(*arguments, **options))
    with Client(cluster):
        job, arguments, options, *_ = job_on(runs, name, FarDevice(client=os.getpid()))
        plan, steps = cal.plan(job, *arguments, **options), Steps()
        found = numbers(job(*arguments, **options, progress=steps))
    assert np.nanmax(expected) > 0.1
    np.testing.assert_allclose(found, expected, atol=2e-3)
    assert plan.workers == 2 and plan.seconds > 0 and "2 workers" in str(plan)
    assert {each.name: each.steps for each in plan.stages}[stage] == steps[stage]


@JOBS
def test_it_carries_on_from_a_checkpoint_but_not_from_other_data(name, tmp_path):
    wide = {"channels": 1100} if name == "permutations" else {}
    job, arguments, options, stage, numbers = job_on(recorded(tmp_path, **wide), name)
    whole, resumed, changed, folder = Steps(), Steps(), Steps(), tmp_path / "steps"
    expected = numbers(job(*arguments, **options, progress=whole))
    with pytest.raises(KeyboardInterrupt):
        job(*arguments, **options, checkpoint=folder, progress=Steps(stop_in=stage))
    found = numbers(job(*arguments, **options, checkpoint=folder, progress=resumed))
    assert resumed[stage] == whole[stage] - 1 > 0
    np.testing.assert_allclose(found, expected, atol=1e-6)
    (tmp_path / "other").mkdir()
    runs = recorded(tmp_path / "other", **wide)
    for run in runs:
        run.response = cal.Stream.from_array(np.asarray(run.response)[:, ::-1], 1)
    job, arguments, options, *_ = job_on(runs, name)
    job(*arguments, **options, checkpoint=folder, progress=changed)
    assert changed[stage] == whole[stage]


def test_a_checkpoint_is_not_reused_at_another_rate(tmp_path):
    """The rate decides how many bins a history has."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((600, 2))
    counts = rng.poisson(np.exp(x[:, :1] + np.sin(np.arange(600) / 15)[:, None]))
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 0), cal.PoissonGLM(history=0.1))
    for rate in (100, 200):
        run = cal.Run(cal.Stream.from_array(x, rate), cal.Stream.from_array(counts, rate))
        found = encoder.fit(run, checkpoint=tmp_path).predict(run, history=True)
    np.testing.assert_allclose(found, encoder.fit(run).predict(run, history=True), rtol=1e-5)


@pytest.mark.parametrize("name", ["folds", "partition", "permutations"])
def test_the_client_holds_no_response_or_prediction(name, cluster, tmp_path):
    length, channels = 5000, 100
    (tmp_path / "small").mkdir()
    with Client(cluster):
        for runs in (recorded(tmp_path / "small"), recorded(tmp_path, length, channels)):
            job, arguments, options, *_ = job_on(runs, name)
            gc.collect()
            tracemalloc.start()  # the first time is for imports
            try:
                job(*arguments, **options)
                peak = tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()
    assert peak < 4 * len(runs) * length * channels / 2


def test_what_has_no_plan_is_refused():
    with pytest.raises(cal.InputError, match="no plan for bootstrap"):
        cal.plan(cal.bootstrap)


def frames(count, seed):
    return np.random.default_rng(seed).integers(0, 256, (count, 16, 16, 3), np.uint8)


def watched(folder, counts):
    runs = []
    for seed, count in enumerate(counts):
        np.save(path := folder / f"movie{seed}.npy", frames(count, seed))
        response = np.random.default_rng(seed).normal(size=(count, 2))
        runs.append(cal.Run(cal.read_array(path, rate=1), cal.Stream.from_array(response, 1)))
    return runs


def test_workers_extract_a_network_s_features_in_pieces_and_once(cluster, tmp_path):
    torch, client = pytest.importorskip("torch"), os.getpid()
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 3, stride=4), torch.nn.ReLU()).eval()
    runs = watched(tmp_path, [2050, 20])
    expected = [np.asarray(cal.Network(network, "1")(run.stimulus)) for run in runs]

    def only_an_example_here(_, images):
        assert os.getpid() != client or len(images[0]) <= 2, "the client ran the network"

    network.register_forward_pre_hook(only_an_example_here)
    encoder = cal.Encoder({"net": cal.Network(network, "1")}, cal.Lags(0, 0))
    with Client(cluster):
        (before,), steps = cal.plan(encoder.extract, runs).stages, Steps()
        found = encoder.extract(runs, progress=steps)
        after, fit = cal.plan(encoder.fit, runs).stages
        for own, values in zip(found, expected, strict=True):
            np.testing.assert_allclose(own["net"], values, atol=1e-5)
    assert before.steps == steps["Extracting features"] == 3 and before.seconds > 0
    assert before.disk == sum(each.nbytes for each in expected)
    assert (after.steps, after.note, fit.name) == (0, "cached", "Fitting")


def test_interrupted_features_keep_their_finished_pieces(tmp_path, monkeypatch):
    runs, compute = watched(tmp_path, [3100]), CachedFeatures.compute
    encoder = cal.Encoder(cal.MotionEnergy(spatial_frequencies=[2]), cal.Lags(0, 0))
    runs[0] = cal.Run(
        cal.Stream.from_array(np.asarray(runs[0].stimulus), 15),
        cal.Stream.from_array(np.asarray(runs[0].response), 15),
    )

    def until_the_last(self, start, stop):
        if stop == len(self):
            raise KeyboardInterrupt
        compute(self, start, stop)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CachedFeatures, "compute", until_the_last)
        encoder.extract(runs)
    assert cal.plan(encoder.extract, runs).stages[0].steps == 1
    expected = encoder.features["features"](runs[0].stimulus)
    np.testing.assert_allclose(encoder.extract(runs)[0]["features"], expected, atol=1e-4)


def test_workers_index_a_prior_and_fill_the_gaps_that_a_kill_left(cluster, tmp_path):
    (clips := tmp_path / "clips").mkdir()
    for number, picture in enumerate(frames(9, 5)):
        Image.fromarray(picture).save(clips / f"{number}.png")
    cal.write_video(clips / "long.mp4", frames(4200, 6), 1)
    (clips / "bad.mp4").write_text("broken")
    model = cal.Encoder(cal.Pixels(4), cal.Lags(0, 0)).fit(watched(tmp_path, [40]))
    expected, everything = cal.Prior(clips).index(model), np.arange(4209)
    prior, device = cal.Prior(clips, index=tmp_path / "index"), FarDevice(client=os.getpid())
    with Client(cluster):
        (stage,), steps = cal.plan(prior.index, model, device=device).stages, Steps()
        assert not (tmp_path / "index").exists()
        first = prior.index(model, device=device, progress=steps)
        shutil.rmtree(first.shards[first.shard[9 + 2048]].folder)
        assert cal.plan(prior.index, model, device=device).stages[0].note == "2,048 new clips"
        again = prior.index(model, device=device)
    assert stage.steps == steps["Indexing"] > 2 and stage.note == "4,209 new clips"
    assert stage.seconds > 0 and (first.added, again.added) == (4209, 2048)
    assert first.skipped == expected.skipped and len(first.skipped) == 1
    np.testing.assert_allclose(again.features(everything), expected.features(everything), atol=5e-3)
    np.testing.assert_array_equal(again.signatures, expected.signatures)


@pytest.mark.parametrize("repeated", [False, True])
def test_workers_look_for_repeats_and_keep_the_marks(repeated, cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(spread, "_FEWEST_SAMPLES", 0)
    rng, runs = np.random.default_rng(0), []
    stimuli = rng.standard_normal((3, 20_000, 8), np.float32)
    if repeated:
        stimuli[2, 5000:] = stimuli[0, :15_000]
    for x in stimuli:
        y = x[:, :2] + rng.standard_normal((len(x), 2), np.float32)
        runs.append(cal.Run(cal.Stream.from_array(x, 100), cal.Stream.from_array(y, 100)))
    encoder, matched = cal.Encoder(cal.Raw(), cal.Lags(0, 0), cleaning=cal.Cleaning(None)), []
    expected, match = encoder.fit(runs), showings.match
    monkeypatch.setattr(showings, "match", lambda *a, **k: matched.append(1) or match(*a, **k))
    with Client(cluster):
        model = encoder.fit(runs)
    assert bool(matched) == repeated
    assert isinstance(model.runs[0].shown.of("features").sketches, NpyFile)
    np.testing.assert_allclose(model.cv_r2, expected.cv_r2, atol=1e-9)
    model.save(tmp_path / "model")
    x = np.vstack([stimuli[1, :500], rng.standard_normal((700, 8), np.float32)])
    test = cal.Run(cal.Stream.from_array(x, 100), cal.Stream.from_array(x[:, :2] + 1, 100))
    for each in (model, cal.load(tmp_path / "model")):
        assert each.score(test).n_left_out == 500


def test_a_worker_needs_no_memory_for_each_of_1000_hours():
    samples, folds = 360_000_000, np.full(20, 18_000_000)
    shape = Shape(samples, samples, runs=1000, features=64, columns=1024, targets=100, folds=folds)
    alone, worker = (
        make_plan(shape, Penalties(), 1, Resources(Device(), 10**9, client=client)).memory
        for client in (None, object())
    )
    assert alone > 10**10 and worker <= 10**9
