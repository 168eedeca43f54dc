"""How often chunks are computed or decoded, through every way of reading them."""

import gzip
import io
import zipfile
from collections import Counter

import dask.array as da
import h5py
import nibabel as nib
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import calcarine as cal
from streams.compute import spool
from streams.io import binary, images
from streams.io.video.decoder import VideoCursor
from streams.io.video.frames import write_video

LENGTH, WIDTH = 6000, 24
LAGS, TIGHT = cal.Lags(0, 0.03), 22_000_000


class Counted(Counter):
    """Makes Dask arrays, and counts the computations of each of their chunks."""

    def array(self, values, chunks):
        name = f"counted-{id(values)}"

        def chunk(block_info=None):
            where = block_info[None]["array-location"]
            self[name, *map(tuple, where)] += 1
            return values[tuple(slice(*each) for each in where)].copy()

        chunks = da.core.normalize_chunks(chunks, values.shape)
        return da.map_blocks(chunk, chunks=chunks, meta=values[:0], name=name)

    def most(self):
        most = max(self.values())
        self.clear()
        return most


@pytest.fixture
def counted():
    return Counted()


@pytest.fixture(scope="module")
def arrays():
    rng, found = np.random.default_rng(0), []
    for _ in range(3):
        x = rng.standard_normal((LENGTH, WIDTH), np.float32)
        found.append((x, np.roll(x[:, :5], 2, axis=0) + rng.standard_normal((LENGTH, 5), "f4")))
    return found


def runs_of(arrays, wrap=np.asarray):
    return [cal.Run(*(cal.Stream.from_array(wrap(a), 100) for a in pair)) for pair in arrays]


def assert_same(model, expected, arrays):
    stimulus = cal.Stream.from_array(arrays[0][0][:200], 100)
    np.testing.assert_allclose(model.predict(stimulus), expected.predict(stimulus), atol=1e-4)


@pytest.mark.parametrize("chunks", [(1700, -1), (37, -1), (-1, 2), (900, 3)], ids=str)
@pytest.mark.parametrize(
    ("lags", "options"),
    [(LAGS, {}), (LAGS, {"memory": TIGHT, "checkpoint": True}), (None, {"memory": "30MB"})],
    ids=["roomy", "tight", "measured lags"],
)
def test_a_fit_computes_each_chunk_once(arrays, counted, chunks, lags, options):
    runs, encoder = (
        runs_of(arrays, lambda a: counted.array(a, chunks)),
        cal.Encoder(cal.Raw(), lags),
    )
    model = encoder.fit(runs, **options)
    assert counted.most() == 1
    assert_same(model, encoder.fit(runs_of(arrays)), arrays)


def test_updates_scores_and_predictions_compute_each_chunk_once(arrays, counted):
    runs = runs_of(arrays, lambda a: counted.array(a, (700, -1)))
    spaces = {"raw": cal.Raw(), "bent": cal.Function(np.tanh, version=1)}
    model = cal.Encoder(spaces, LAGS, cal.RidgeCV()).fit(runs[:1])
    assert counted.most() == 1
    model = model.update(runs[1], memory="45MB")
    assert counted.most() == 1
    scores = model.score(runs[2], memory="2MB")
    assert counted.most() == 1
    np.testing.assert_allclose(scores.r, model.score(runs_of(arrays)[2]).r, atol=1e-6)

    model = cal.Encoder(cal.Raw(), LAGS).fit(runs_of(arrays))
    predicted, expected = model.predict(runs[2]), np.asarray(model.predict(runs_of(arrays)[2]))
    lazy = predicted.rechunk(500).data
    assert isinstance(lazy, da.Array) and not counted
    for read in (
        lambda: np.asarray(predicted),
        lambda: np.concatenate(list(predicted.rechunk(100).blocks())),
        lazy.compute,
    ):
        np.testing.assert_allclose(read(), expected, atol=1e-5)
        assert counted.most() == 1


@pytest.mark.parametrize(
    "estimator",
    [
        cal.RidgeCV(memory="5MB"),
        cal.RidgeCV(solver="iterative"),
        cal.BandedRidgeCV(bands=[4, WIDTH - 4]),
        cal.KernelRidgeCV(n_centers=50),
    ],
    ids=["ridge", "iterative", "banded", "kernel"],
)
def test_an_estimator_computes_each_chunk_once_and_predicts_lazily(arrays, counted, estimator):
    x, y = arrays[0]
    X = counted.array(x, (1000, 9))
    estimator.fit(X, counted.array(y, 800))
    assert counted.most() == 1
    predicted = estimator.predict(X)
    assert isinstance(predicted, da.Array) and not counted
    np.testing.assert_allclose(predicted.compute(), estimator.predict(x), atol=1e-5)
    assert counted.most() == 1


JOBS = {
    "cross-validation": lambda model, runs: cal.cross_validate(cal.Encoder(cal.Raw(), LAGS), runs),
    "permutations": lambda model, runs: cal.permutation_test(model, runs[1:]),
    "comparison": lambda model, runs: cal.compare(model, model, runs[1:]),
    "decoder": lambda model, runs: cal.Decoder(model).fit(runs[:1]),
    "backward": lambda model, runs: cal.BackwardModel(cal.Raw(), LAGS).fit(runs),
    "similarity": lambda model, runs: cal.cka(runs[0].stimulus, runs[0].response),
}


@pytest.mark.parametrize("job", JOBS)
def test_statistics_and_decoders_compute_each_chunk_once(arrays, counted, job):
    model = cal.Encoder(cal.Raw(), LAGS).fit(runs_of(arrays[:1]))
    JOBS[job](model, runs_of(arrays, lambda a: counted.array(a, (700, 4))))
    assert counted.most() == 1


def test_a_movie_is_computed_once_for_its_key_its_features_and_its_repeats(counted):
    rng, space = np.random.default_rng(0), cal.MotionEnergy(spatial_frequencies=[0, 2])
    frames = rng.integers(256, size=(900, 16, 16), dtype=np.uint8)
    movie = cal.Stream.from_array(counted.array(frames, (200, 8, -1)), 15)
    model = cal.Encoder(space).fit(cal.Run(movie, cal.Stream.from_array(rng.random((60, 2)), 1)))
    assert counted.most() == 1
    lazy, expected = model.predict(movie).data, model.predict(cal.Stream.from_array(frames, 15))
    np.testing.assert_allclose(lazy.compute(), expected, atol=1e-5)
    assert counted.most() == 1


def test_a_plan_computes_few_of_many_chunks_in_few_graphs(counted, monkeypatch):
    import dask.local
    import dask.threaded

    graphs = []
    for module, name in ((dask.local, "get_sync"), (dask.threaded, "get")):
        get = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, get=get, **k: graphs.append(1) or get(*a, **k))
    values = np.random.default_rng(0).standard_normal((2, 400_000, 8), np.float32)
    run = runs_of([list(values)], lambda a: counted.array(a, (50, -1)))
    cal.Encoder(cal.Raw(), LAGS).plan(run)
    assert len(counted) < 16_000 / 10 and counted.most() == 1 and 0 < len(graphs) < 20


def test_a_plan_counts_the_scratch_files_of_chunks(arrays):
    encoder, runs = cal.Encoder(cal.Raw(), LAGS), runs_of(arrays, da.from_array)
    plain, chunked = (encoder.plan(each, memory=TIGHT) for each in (runs_of(arrays), runs))
    assert chunked.scratch - plain.scratch == sum(x.nbytes + y.nbytes for x, y in arrays)
    assert "of scratch files" in str(chunked)
    assert encoder.plan(runs, memory="1GB").scratch == 0


def test_what_all_chunks_depend_on_is_computed_once(arrays, counted):
    def scaled(values):
        array = counted.array(values, (300, -1))
        return array - array.mean(axis=0)

    cal.Encoder(cal.Raw(), LAGS).fit(runs_of(arrays, scaled), memory=TIGHT)
    assert counted.most() == 2


def test_large_chunks_that_their_neighbours_overlap_are_computed_at_most_twice(counted):
    values = np.random.default_rng(0).standard_normal((48_000, WIDTH))
    smooth = counted.array(values, (4000, -1)).map_overlap(
        lambda block: block + np.roll(block, 1, axis=0), depth={0: 1, 1: 0}, boundary="periodic"
    )
    x = values + np.roll(values, 1, axis=0)
    y = x[:, :2] + np.random.default_rng(1).standard_normal((len(x), 2))
    model = cal.Encoder(cal.Raw(), LAGS).fit(runs_of([(smooth, y)], lambda a: a), memory=TIGHT)
    assert set(counted.values()) == {1, 2}
    assert_same(model, cal.Encoder(cal.Raw(), LAGS).fit(runs_of([(x, y)])), [(x, y)])


def test_chunks_are_held_within_the_budget_and_go_with_the_job(arrays, counted, cache, monkeypatch):
    held, keep = [], spool.Spool.keep
    monkeypatch.setattr(spool.Spool, "keep", lambda s, *a: keep(s, *a) or held.append(s._size))
    runs, files = runs_of(arrays, lambda a: counted.array(a, (500, -1))), []
    encoder = cal.Encoder(cal.Raw(), LAGS)
    encoder.fit(runs, memory=TIGHT, progress=lambda *_: files.extend(cache.glob("work/*/*/0-*")))
    assert 0 < max(held) <= TIGHT / 16 and files and not any(file.exists() for file in files)


def test_without_room_on_disk_a_chunk_is_computed_once_a_pass(arrays, counted, monkeypatch):
    monkeypatch.setenv("CALCARINE_CACHE_LIMIT", "1kB")
    encoder = cal.Encoder(cal.Raw(), LAGS, cleaning=cal.Cleaning(None, "run", False))
    model = encoder.fit(runs_of(arrays, lambda a: counted.array(a, (500, -1))), memory=TIGHT)
    assert 1 < counted.most() <= 6
    assert_same(model, encoder.fit(runs_of(arrays)), arrays)


@pytest.mark.parametrize("opened", ["array", "path"])
@pytest.mark.parametrize("kind", ["zarr", "hdf5"])
def test_a_fit_decodes_each_stored_chunk_once(arrays, tmp_path, monkeypatch, kind, opened):
    cls, decoded = {"zarr": zarr.Array, "hdf5": h5py.Dataset}[kind], Counter()
    get = cls.__getitem__

    def counting(array, index, **options):
        chunks = np.indices(array.shape)[:, *index] // np.array(array.chunks)[:, None, None]
        where = str(array.store_path) if kind == "zarr" else array.file.filename
        decoded.update((where, *each) for each in np.unique(chunks.reshape(2, -1).T, axis=0))
        return get(array, index, **options)

    def stream(values):
        path, chunks = tmp_path / f"{id(values)}", (1300, 4)
        if kind == "zarr":
            array = zarr.create_array(path, data=values, chunks=chunks)
        else:
            with h5py.File(path, "w") as file:
                file.create_dataset("x", data=values, chunks=chunks, compression="gzip")
            array = h5py.File(path)["x"]
        return cal.read_array(path, 100) if opened == "path" else cal.Stream.from_array(array, 100)

    runs = [cal.Run(*map(stream, pair)) for pair in arrays]
    monkeypatch.setattr(cls, "__getitem__", counting)
    model = cal.Encoder(cal.Raw()).fit(runs, memory="30MB", checkpoint=True)
    assert set(decoded.values()) == {1}
    assert_same(model, cal.Encoder(cal.Raw()).fit(runs_of(arrays)), arrays)


def test_a_change_to_a_stored_array_is_seen_by_the_next_fit(arrays):
    x, y = arrays[0]
    stored = zarr.create_array({}, data=y, chunks=(1000, 5))
    run = cal.Run(cal.Stream.from_array(x, 100), cal.Stream.from_array(stored, 100))
    before = cal.Encoder(cal.Raw(), LAGS).fit(run).weights().values
    stored[:] = -y
    np.testing.assert_allclose(cal.Encoder(cal.Raw(), LAGS).fit(run).weights().values, -before)


def test_a_fit_that_measures_its_lags_inflates_a_scan_once(tmp_path, monkeypatch):
    rng, runs, inflated = np.random.default_rng(0), [], []
    weights = rng.standard_normal((3, 512))
    for run in range(3):
        x, path = rng.standard_normal((200, 3)), tmp_path / f"{run}.nii.gz"
        y = np.roll(x, 2, axis=0) @ weights + rng.standard_normal((200, 512))
        nib.save(nib.Nifti1Image(y.T.reshape(8, 8, 8, -1), np.eye(4)), path)
        scan = cal.read_fmri(path, mask=np.ones((8, 8, 8), bool), tr=2)
        runs.append(cal.Run(cal.Stream.from_array(x, 0.5), scan))
    inflate = binary._Place.inflate
    monkeypatch.setattr(
        binary._Place, "inflate", lambda *a: inflated.append(inflate(*a)) or inflated[-1]
    )
    assert cal.Encoder(cal.Raw()).fit(runs).cv_r2.mean() > 0.5
    assert sum(map(len, inflated)) < 1.05 * 3 * len(gzip.decompress(path.read_bytes()))


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
def test_trials_in_random_order_read_only_their_own_images(tmp_path, monkeypatch, method):
    rng = np.random.default_rng(0)
    pixels, path = rng.integers(256, size=(300, 8, 8, 3), dtype=np.uint8), tmp_path / "a.zip"
    with zipfile.ZipFile(path, "w", method) as archive:
        for number, each in enumerate(pixels):
            Image.fromarray(each).save(picture := io.BytesIO(), "bmp")
            archive.writestr(f"{number}.bmp", picture.getvalue())
    shown, spikes = rng.integers(300, size=60), cal.Spikes.from_times({0: np.arange(0, 40, 0.01)})
    run = spikes.trials(1 + 0.5 * np.arange(60), shown).run(cal.read_images(path), 0.07, 0.17)
    opened, open_image = [], images._open_image
    monkeypatch.setattr(zipfile, "ZipFile", None)
    monkeypatch.setattr(images, "_open_image", lambda *a: opened.append(1) or open_image(*a))
    np.testing.assert_array_equal(run.stimulus, pixels[shown])
    assert len(opened) == len(set(shown))


def test_a_fit_decodes_a_video_and_shuffled_images_about_once(tmp_path, monkeypatch):
    rng, decoded = np.random.default_rng(0), Counter()
    frames = rng.integers(256, size=(1500, 16, 16, 3), dtype=np.uint8)
    write_video(tmp_path / "a.mp4", frames, 15)
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(tmp_path / f"{number}.png")
    spikes = cal.Spikes.from_times({0: np.sort(rng.uniform(0, 400, 20_000))})
    trials = spikes.trials(1 + np.arange(1500) / 4, rng.permutation(1500))
    response = cal.Stream.from_array(rng.random((100, 2)), 1)
    runs = {
        (VideoCursor, "_to_rgb"): cal.Run(cal.read_video(tmp_path / "a.mp4"), response),
        (images.Images, "_pixels"): trials.run(cal.read_images(tmp_path), 0.07, 0.17),
    }
    for (cls, name), run in runs.items():
        call = getattr(cls, name)
        monkeypatch.setattr(cls, name, lambda *a, c=call, n=name: decoded.update([n]) or c(*a))
        cal.Encoder(cal.Pixels(8)).fit(run, checkpoint=True)
        assert 1500 <= decoded[name] <= 1500 + 3 * 64  # a few frames describe the stimulus


def test_a_dask_array_is_fitted_on_another_device(arrays, counted, other_device):
    encoder, runs = cal.Encoder(cal.Raw(), LAGS), runs_of(arrays, lambda a: counted.array(a, 700))
    assert_same(encoder.fit(runs, device=other_device), encoder.fit(runs_of(arrays)), arrays)
    assert counted.most() == 1


@given(st.data(), st.sampled_from([(40,), (40, 7), (40, 5, 3)]), st.sampled_from([None, 2**20, 64]))
def test_any_read_of_any_chunks_gives_the_values(data, shape, memory):
    values = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    chunks = tuple(data.draw(st.integers(1, length)) for length in shape)
    stored = zarr.create_array({}, data=values, chunks=chunks)
    array = data.draw(st.sampled_from([stored, da.from_array(values, chunks)]))
    source, flat = cal.Stream.from_array(array, 1).source, values.reshape(40, -1)

    def some(count):
        return np.array(sorted(data.draw(st.sets(st.integers(0, count - 1), min_size=1))))

    with spool.Spool(memory or 64, on_disk=memory is not None).opened():
        for _ in range(4):
            start = data.draw(st.integers(0, 39))
            stop, columns = data.draw(st.integers(start + 1, 40)), data.draw(st.slices(len(flat.T)))
            found = source.read_columns(start, stop, columns)
            np.testing.assert_array_equal(found, flat[start:stop, columns])
            rows, columns = some(40), some(flat.shape[1])
            np.testing.assert_array_equal(source.pick(rows, columns), flat[np.ix_(rows, columns)])
        np.testing.assert_array_equal(source.read(0, 40), values)


def test_faulty_dask_arrays_are_explained():
    array = da.arange(20, chunks=5)
    with pytest.raises(cal.InputError, match="compute_chunk_sizes"):
        cal.Stream.from_array(array[array > 6], 1)
    some = cal.Stream.from_array(array[array > 6].compute_chunk_sizes(), 1)
    np.testing.assert_array_equal(some, np.arange(7, 20))
    with pytest.raises(cal.InputError, match="give map_blocks the right `chunks`"):
        np.asarray(cal.Stream.from_array(array.map_blocks(lambda block: block[1:]), 1))
