import os
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image

import calcarine as cal
from decoding.prior import indexing
from decoding.prior.search import Tile, best_clips
from decoding.prior.shards import Packed
from streams.compute.devices import Device

SIDE = 16


def pictures(count, seed):
    return np.random.default_rng(seed).integers(0, 256, (count, SIDE, SIDE, 3), np.uint8)


def model_of(features, frames_a_second=1, seed=0):
    frames = cal.Stream.from_array(pictures(40 * frames_a_second, seed), frames_a_second)
    response = cal.Stream.from_array(np.random.default_rng(seed).normal(size=(40, 3)), 1)
    return cal.Encoder(features).fit(cal.Run(frames, response))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "clips/more").mkdir(parents=True)
    for number, picture in enumerate(pictures(6, 1)):
        Image.fromarray(picture).save(
            tmp_path / "clips" / ("more" * (number > 3)) / f"{number}.png"
        )
    return tmp_path / "clips"


def all_features(index):
    return index.features(np.arange(len(index)))


def test_the_index_holds_the_models_features_and_leaves_the_folder_alone(folder):
    with zipfile.ZipFile(folder / "zipped.zip", "w") as archive:
        archive.write(folder / "0.png", "deep/10.png")
        archive.write(folder / "1.png", "deep/9.png")
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    index = cal.Prior(folder).index(model_of(cal.Pixels()))
    order = [0, 1, 2, 3, 1, 0, 4, 5]
    expected = np.asarray(cal.Pixels()(cal.Stream.from_array(pictures(6, 1)[order], 1)))
    np.testing.assert_allclose(all_features(index), expected, atol=2e-3)
    assert index.describe(4) == (f"{folder}/zipped.zip/deep/9.png", 0)
    assert before == {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_only_what_is_new_or_changed_is_indexed_and_any_subject_is_served(folder):
    prior, model = cal.Prior(folder), model_of(cal.Pixels())
    assert prior.index(model).added == 6
    (folder / "3.png").touch()
    assert cal.Prior(folder).index(model_of(cal.Pixels(), seed=5)).added == 0

    was = (folder / "0.png").stat()
    Image.fromarray(pictures(1, 7)[0]).save(folder / "0.png")
    os.utime(folder / "0.png", ns=(was.st_atime_ns, was.st_mtime_ns))
    (folder / "1.png").unlink()
    Image.fromarray(pictures(1, 8)[0]).save(folder / "new.png")
    index = prior.index(model)
    assert (index.added, len(index)) == (2, 6)
    afresh = cal.Prior(folder, index=folder.parent / "index").index(model)
    assert afresh.added == 6
    np.testing.assert_allclose(all_features(index), all_features(afresh), atol=4e-3)


def test_an_edited_function_is_not_served_old_features(folder):
    for scale in (1, 2):
        model = model_of(lambda frames, scale=scale: scale * frames[:, 0, 0].astype(float))
        index = cal.Prior(folder).index(model)
        np.testing.assert_allclose(
            all_features(index), scale * 1.0 * pictures(6, 1)[:, 0, 0], atol=0.01
        )


def test_nor_is_one_whose_setting_shows_only_on_the_priors_images(folder):
    special = pictures(6, 1)[0, 0, 0]
    for value in (1000, 2000):

        def function(frames, value=value):
            corner = frames[:, 0, 0].astype(float)
            return np.where((corner == special).all(axis=1, keepdims=True), value, corner)

        index = cal.Prior(folder).index(model_of(function))
        assert all_features(index).max() == pytest.approx(value, rel=1e-3)


def test_unreadable_files_are_reported_and_skipped(folder, caplog):
    for name in ("bad.png", "bad.mp4", "bad.zip", "notes.txt", ".hidden.png"):
        (folder / name).write_bytes(b"not what it claims")
    (folder / "gone.png").symlink_to(folder / "nowhere")
    index = cal.Prior(folder).index(model_of(cal.Pixels()))
    assert len(index) == 6
    assert set(index.skipped) == {
        str(folder / n) for n in ("bad.png", "bad.mp4", "bad.zip", "gone.png")
    }
    assert f"Skipped {folder}/bad.mp4" in caplog.text
    with pytest.raises(cal.InputError, match=r"no usable video or image.*bad\.mp4"):
        cal.Prior(folder / "bad.mp4").index(model_of(cal.Pixels()))
    with pytest.raises(FileNotFoundError, match="no such prior"):
        cal.Prior(folder / "absent")


@pytest.mark.parametrize("damage", ["cut", "pickle"])
def test_a_damaged_index_is_made_again_and_never_unpickled(folder, cache, damage):
    prior, model = cal.Prior(folder), model_of(cal.Pixels())
    expected = all_features(prior.index(model))
    (codes,) = cache.rglob("codes.npy")
    if damage == "cut":
        codes.write_bytes(codes.read_bytes()[:500])
    else:
        np.save(codes, np.full(expected.shape, None), allow_pickle=True)
    index = prior.index(model)
    assert index.added == 6
    np.testing.assert_array_equal(all_features(index), expected)


def test_a_video_is_brought_to_the_models_rate_and_an_interrupted_index_carries_on(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(indexing, "_SHARD_CLIPS", 16)
    motion = cal.MotionEnergy((0, 2, 4), padding="edge")
    model = model_of(motion, frames_a_second=10)
    cal.write_video(tmp_path / "a.mp4", pictures(20 * 40, 2), 20)
    measure = indexing.Indexer._measure

    def interrupted(self, movie, clips):
        if clips.start:
            raise KeyboardInterrupt
        return measure(self, movie, clips)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(indexing.Indexer, "_measure", interrupted)
        cal.Prior(tmp_path).index(model)
    index = cal.Prior(tmp_path).index(model)
    assert (index.added, len(index)) == (24, 40)
    halved = cal.Stream.from_array(np.asarray(cal.read_video(tmp_path / "a.mp4"))[1::2], 10)
    expected = np.asarray(cal.resample(motion(halved), 1))
    np.testing.assert_allclose(all_features(index)[3:-3], expected[3:-3], atol=1e-3)

    shutil.copy(tmp_path / "a.mp4", tmp_path / "b.mp4")
    Image.fromarray(pictures(1, 3)[0]).save(tmp_path / "c.png")
    index = cal.Prior(tmp_path).index(model)
    assert index.added == 41
    still = cal.Stream.from_array(pictures(1, 3).repeat(20, axis=0), 10)
    np.testing.assert_allclose(all_features(index)[-1], np.asarray(motion(still))[10], atol=0.01)


def test_packing_keeps_a_small_signal_on_a_large_offset():
    values = 1e9 + np.random.default_rng(0).normal(size=(50, 3)) * [1, 1e-3, 0]
    np.testing.assert_allclose(Packed.of(values).values(about=1e9), values - 1e9, atol=1e-4)


@pytest.mark.parametrize("count", [1, 20, 400])
def test_the_search_is_exact_on_every_device(other_device, count):
    rng = np.random.default_rng(0)
    queries, penalties = rng.normal(size=(7, 9)).astype("f"), rng.normal(size=300).astype("f")
    gains = rng.uniform(0.5, 2, 300).astype("f")
    penalties[::10] = np.inf
    packs = [Packed.of(rng.normal(offset, size=(50, 9))) for offset in np.linspace(-1, 1, 6)]
    tiles = [
        Tile(c, p, gains[c], penalties[c])
        for c, p in zip(np.arange(300).reshape(6, 50), packs, strict=True)
    ]
    scores = queries.astype(float) @ np.vstack([p.values() for p in packs]).T * gains - penalties
    kept = min(count, 270)
    for device in (Device(), other_device):
        clips, found = best_clips(queries, tiles, count, device)
        np.testing.assert_array_equal(clips[:, :kept], np.argsort(-scores)[:, :kept])
        np.testing.assert_allclose(found[:, :kept], -np.sort(-scores)[:, :kept], atol=1e-4)
        assert (clips[:, kept:] == -1).all()
