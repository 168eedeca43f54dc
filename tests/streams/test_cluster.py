"""Dask inputs on a cluster: where their graphs run, and what passes through the client."""

import os
import pickle
import uuid
from collections import Counter

import dask.array as da
import numpy as np
import pytest
from distributed import Client, wait

import calcarine as cal
from streams.compute import work

ENCODER = cal.Encoder(cal.Raw(), cal.Lags(0, 0.02))
LENGTH, WIDTH, CHUNK = 40_000, 32, 10_000


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log").mkdir()
    return tmp_path / "log"


def logged(log):
    """How often each chunk was computed since the last look, and by which processes."""
    notes = [file.name.split("_") for file in log.iterdir()]
    for file in log.iterdir():
        file.unlink()
    return Counter(note[0] for note in notes), {int(note[1]) for note in notes}


def stimulus(log, day):
    def chunk(block_id=None):
        (log / f"{day}-{block_id[0]}_{os.getpid()}_{uuid.uuid4().hex}").touch()
        return np.random.default_rng([day, block_id[0]]).standard_normal((CHUNK, WIDTH), "f4")

    chunks, meta = ((CHUNK,) * (LENGTH // CHUNK), (WIDTH,)), np.empty((0, 0), "f4")
    return da.map_blocks(chunk, chunks=chunks, meta=meta, name=f"x-{uuid.uuid4().hex}")


def run_of(x, day):
    noise = np.random.default_rng(day).standard_normal((LENGTH, 2), np.float32)
    y = da.from_array(noise + np.asarray(x[:, :2]), CHUNK)
    return cal.Run(cal.Stream.from_array(x, 100), cal.Stream.from_array(y, 100))


@pytest.mark.parametrize("persist", [False, True])
def test_a_graph_runs_once_on_the_workers_and_nothing_large_is_sent(
    cluster, log, monkeypatch, persist
):
    runs = [run_of(stimulus(log, day), day) for day in range(3)]
    expected, sizes = ENCODER.fit(runs).weights().values, []
    logged(log)
    with Client(cluster) as client:
        if persist:
            arrays = client.persist([run.stimulus.data for run in runs])
            wait(arrays)
            streams = [cal.Stream.from_array(each, 100) for each in arrays]
            runs = [cal.Run(x, run.response) for x, run in zip(streams, runs, strict=True)]
        submit, gather = client.submit, client.gather

        def submitting(call, *arguments, **options):
            if isinstance(call, work._Step):
                sizes.append(len(pickle.dumps(call)))
                assert all(s.array is None for s in (*call.shared.sources, *call.own.sources))
            return submit(call, *arguments, **options)

        def gathering(*arguments, **options):
            results = gather(*arguments, **options)
            listed = results if isinstance(results, list) else [results]
            sizes.extend(getattr(each, "nbytes", 0) for each in listed)
            return results

        monkeypatch.setattr(client, "submit", submitting)
        monkeypatch.setattr(client, "gather", gathering)
        weights = ENCODER.fit(runs).weights().values
        counts, processes = logged(log)
        assert processes == set(client.run(os.getpid).values())
    assert len(counts) == 12 and set(counts.values()) == {1}
    assert 0 < max(sizes) < 4 * CHUNK * WIDTH / 4
    np.testing.assert_allclose(weights, expected, atol=1e-6)


def test_a_slice_computes_only_its_own_chunks(cluster, log):
    whole = run_of(stimulus(log, 0), 0)
    logged(log)
    with Client(cluster):
        ENCODER.fit(cal.Run(whole.stimulus[CHUNK : 2 * CHUNK], whole.response[CHUNK : 2 * CHUNK]))
    assert logged(log)[0] == {"0-1": 1}


def test_chunks_go_through_a_named_checkpoint_folder_and_leave_it_as_it_was(
    cluster, log, tmp_path, cache
):
    run, folder, files = run_of(stimulus(log, 0), 0), tmp_path / "steps", set()
    (own := folder / "work" / "old").mkdir(parents=True)
    os.utime(own, (0, 0))

    def look(*_):  # not among the steps, whose drafts come and go meanwhile
        files.update(folder.glob(".calcarine-chunks/**/0-*-1"))

    with Client(cluster):
        ENCODER.fit(run, checkpoint=folder, progress=look)
    assert files and own.exists() and not list(folder.glob(".*")) and not list(cache.iterdir())


def test_persisted_chunks_are_fitted_without_room_on_disk(cluster, log, monkeypatch):
    run = run_of(stimulus(log, 0), 0)
    expected = ENCODER.fit(run).weights().values
    logged(log)
    monkeypatch.setenv("CALCARINE_CACHE_LIMIT", "1kB")
    with Client(cluster):
        held = cal.Stream.from_array(run.stimulus.data.persist(), 100)
        weights = ENCODER.fit(cal.Run(held, run.response)).weights().values
    assert set(logged(log)[0].values()) == {1}
    np.testing.assert_allclose(weights, expected, atol=1e-6)


@pytest.mark.parametrize("persist", [False, True])
def test_features_and_predictions_are_computed_side_by_side(cluster, log, persist):
    run, bent = run_of(stimulus(log, 0), 0), cal.Function(np.tanh, version=1)
    model = cal.Encoder(bent, cal.Lags(0, 0.02)).fit(run)
    x, y = np.asarray(run.stimulus), np.asarray(run.response)
    estimator = cal.RidgeCV().fit(x, y[:, 0])
    expected = [np.tanh(x), np.asarray(model.predict(run)), estimator.predict(x)]
    with Client(cluster) as client:
        array = run.stimulus.data.persist() if persist else run.stimulus.data
        array.sum().compute()
        stream = cal.Stream.from_array(array, 100)
        results = [bent(stream).data, model.predict(stream).data, estimator.predict(array)]
        logged(log)
        for lazy, values in zip(results, expected, strict=True):
            assert lazy.numblocks[0] == LENGTH // CHUNK
            np.testing.assert_allclose(lazy.compute(), values, atol=1e-5)
            counts, processes = logged(log)
            assert set(counts.values()) == (set() if persist else {1})
            assert processes <= set(client.run(os.getpid).values())
