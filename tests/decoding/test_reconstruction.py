import os
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

import calcarine as cal
from decoding.reconstruction.choice import mixture
from decoding.reconstruction.posterior import Dynamics

SIDE, RATE = 16, 5
PROFILE = [0, 0.5, 1, 0.8, 0.3]


def blobs(count, seed):
    smooth = gaussian_filter(
        np.random.default_rng(seed).normal(size=(count, SIDE, SIDE)), (0, 2, 2)
    )
    return (128 + 35 * smooth / smooth.std()).clip(0, 255).astype(np.uint8)


def film(seconds, seed):
    """A new picture every second."""
    return cal.Stream.from_array(blobs(seconds, seed).repeat(RATE, axis=0), RATE)


def watch(stimulus, seed, profile=(1,)):
    """Simulated channels that sum grey levels, saturate, and answer with a delay."""
    seen = np.asarray(stimulus)[:: int(stimulus.rate)].reshape(-1, SIDE**2) - 128.0
    fields = np.random.default_rng(99).normal(size=(SIDE**2, 60))
    drive = np.tanh(seen @ fields / 1500)
    signal = np.apply_along_axis(np.convolve, 0, drive, profile)[: len(drive)]
    noise = np.random.default_rng(seed).normal(0, 0.4 * signal.std(), signal.shape)
    return cal.Run(stimulus, cal.Stream.from_array(5 + signal + noise, 1))


def fitted(runs, **options):
    return cal.Decoder(cal.Encoder(cal.Pixels(8), **options).fit(runs)).fit(runs)


@pytest.fixture(scope="module", autouse=True)
def module_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CALCARINE_CACHE", os.fspath(tmp_path_factory.mktemp("cache")))
        yield


def trials(count, seed):
    return watch(cal.Stream.from_array(blobs(count, seed), 1), seed)


@pytest.fixture(scope="module")
def of_images():
    return fitted([trials(150, seed) for seed in range(3)])


@pytest.fixture(scope="module")
def of_movies():
    return fitted([watch(film(200, seed), seed, PROFILE) for seed in range(3)], lags=cal.Lags(1, 4))


def test_the_joint_posterior_is_the_exact_gaussian_one():
    dynamics = Dynamics(np.array([0.3, 0.8, -0.5]), 1, np.array([0.01, 1, 30]), 0.6, 0.3)
    n, rng = 90, np.random.default_rng(0)
    times = np.arange(-3, n)
    mixing = sum(
        h * (np.arange(n)[:, None] - times == lag) for lag, h in enumerate(dynamics.profile, 1)
    )
    noise = 0.3 ** np.abs(np.arange(n)[:, None] - np.arange(n))
    valid, y = rng.random(n) > 0.1, rng.normal(size=(n, 3))
    drift = np.linalg.qr(np.vander(np.arange(n), 2) * valid[:, None])[0]
    kept = np.linalg.svd(drift[valid])[0][:, 2:].T @ np.eye(n)[valid]
    mean = dynamics.mean(y, valid, drift)
    for k, s in enumerate(dynamics.variances):
        prior = s * 0.6 ** np.abs(times[:, None] - times)
        a = kept @ mixing
        exact = (
            prior @ a.T @ np.linalg.solve(a @ prior @ a.T + kept @ noise @ kept.T, kept @ y[:, k])
        )
        np.testing.assert_allclose(mean[:, k], exact[3:], atol=1e-3)


def test_weights_rebuild_the_target_from_the_clips_that_point_its_way():
    np.testing.assert_allclose(mixture(np.eye(3), np.array([2, 1, -1])), [1, 0.5, 0], atol=1e-12)
    np.testing.assert_array_equal(mixture(np.zeros((2, 3)), np.zeros(3)), [1, 1])


def test_a_long_run_is_decoded_in_windows_with_no_seam(monkeypatch):
    dynamics = Dynamics(np.array([0.3, 0.8, 0.5]), -1, np.array([0.1, 5]), 0.6, 0.3)
    y, valid = np.random.default_rng(0).normal(size=(300, 2)), np.ones(300, bool)
    whole = dynamics.mean(y, valid, None)
    monkeypatch.setattr("decoding.reconstruction.posterior._WINDOW", 70)
    np.testing.assert_allclose(dynamics.mean(y, valid, None), whole, atol=1e-5)


def test_without_lags_the_likeliest_image_is_the_nearest_prediction(of_images):
    library, run = cal.Stream.from_array(blobs(300, 20), 1), trials(30, 10)
    found = of_images.reconstruct(run.response, cal.Prior(library), method="map")
    predicted = of_images.predict(library)
    predicted -= predicted.mean(axis=0)
    distances = np.square(of_images.whitened(run)[:, None] - predicted).sum(axis=2)
    np.testing.assert_array_equal(found.clips[:, 0], distances.argmin(axis=1))
    np.testing.assert_array_equal(np.asarray(found), blobs(300, 20)[found.clips[:, 0]])


def test_the_average_is_of_clips_at_unit_contrast_without_duplicates(of_images):
    library = np.concatenate([blobs(100, 20)] * 2)
    prior = cal.Prior(cal.Stream.from_array(library, 1))
    found = of_images.reconstruct(trials(5, 10).response, prior, method="average", top=7)
    assert all(len(set(row % 100)) == 7 for row in found.clips)
    clips = library[found.clips[2]].astype(float)
    means, spreads = clips.mean(axis=(1, 2), keepdims=True), clips.std(axis=(1, 2), keepdims=True)
    average = ((clips - means) / spreads).mean(axis=0)
    expected = means.mean() + spreads.mean() * average / average.std()
    np.testing.assert_allclose(np.asarray(found)[2], expected, atol=0.51)


@pytest.mark.parametrize("regressor", [None, cal.KernelRidgeCV(kernel="poly", degree=2)])
def test_a_movie_is_recovered_at_the_right_time_and_shuffled_responses_are_not(
    of_movies, regressor
):
    decoder = of_movies
    if regressor is not None:
        runs = [watch(film(150, seed), seed, PROFILE) for seed in range(3)]
        decoder = fitted(runs, lags=cal.Lags(1, 4), regressor=regressor)
    run, prior = watch(film(80, 10), 10, PROFILE), cal.Prior(film(600, 20))
    found = decoder.reconstruct(run.response, prior)
    assert found.frames.shape == run.stimulus.shape
    assert found.informed.tolist() == [True] * 78 + [False] * 2
    scores = found.score(run.stimulus)
    alone = decoder.reconstruct(run.response, prior, method="average").score(run.stimulus)
    assert scores.pixels.r > max(0.55, alone.pixels.r + 0.05)
    assert scores.features.r > 0.55
    assert abs(scores.pixels.chance) < 0.05
    assert scores.pixels.p < 0.02
    shuffled = np.random.default_rng(0).permutation(np.asarray(run.response))
    null = decoder.reconstruct(cal.Stream.from_array(shuffled, 1), prior).score(run.stimulus)
    assert max(abs(null.pixels.r), abs(null.features.r)) < 0.1


def test_a_run_is_decoded_as_its_response_is_and_alike_on_every_device(
    of_movies, other_device, tmp_path
):
    run, library = watch(film(30, 10), 10, PROFILE), film(100, 20)
    found = of_movies.reconstruct(run.response, cal.Prior(library))
    np.testing.assert_array_equal(
        of_movies.reconstruct(run, cal.Prior(library)).weights, found.weights
    )
    elsewhere = cal.Decoder(of_movies.model, device=other_device)
    elsewhere._calibration = of_movies.calibration
    again = elsewhere.reconstruct(run.response, cal.Prior(library, index=tmp_path))
    np.testing.assert_allclose(np.asarray(again, float), np.asarray(found), atol=1)


def test_clips_of_the_shown_movie_are_kept_out_though_scaled_shifted_and_compressed(
    of_movies, tmp_path
):
    run = watch(film(20, 10), 10, PROFILE)
    copy = np.asarray(run.stimulus)[2:].repeat(2, axis=0).repeat(3, axis=1).repeat(3, axis=2)
    cal.write_video(tmp_path / "a copy.mp4", copy, 2 * RATE)
    cal.write_video(tmp_path / "others.mp4", film(100, 20), RATE)
    prior = cal.Prior(tmp_path)
    found = of_movies.reconstruct(run.response, prior, shown=run.stimulus)
    assert found.excluded.tolist() == list(range(19))
    assert set(found.table.source) == {str(tmp_path / "others.mp4")}
    with pytest.raises(cal.InputError, match=r"a copy\.mp4 at .* shown=stimulus"):
        of_movies.reconstruct(run.response, prior).score(run.stimulus)
    allowed = of_movies.reconstruct(run, prior, exclude_shown=False)
    assert allowed.score().pixels.r > found.score().pixels.r


def test_a_training_run_is_reconstructed_but_scored_only_if_asked(of_images):
    prior = cal.Prior(cal.Stream.from_array(blobs(200, 50), 1))
    found = of_images.reconstruct(trials(150, 0), prior, top=5)
    with pytest.raises(cal.InputError, match="fitted on samples of this run"):
        found.score()
    assert found.score(allow_fitted=True).pixels.r > 0.3 and "training run" in repr(found)


def test_a_stimulus_that_is_not_pictures_is_reconstructed_with_a_shared_baseline(tmp_path):
    rng = np.random.default_rng(0)
    values, tuning = rng.normal(50, 1, (900, 3)), rng.normal(size=(3, 20))
    counts = rng.poisson(np.maximum(100 + 15 * (values - 50) @ tuning, 0))
    runs = [
        cal.Run(cal.Stream.from_array(values[a:b], 10), cal.Stream.from_array(counts[a:b], 10))
        for a, b in ((0, 400), (400, 800), (800, 900))
    ]
    decoder = cal.Decoder(cal.Encoder(cal.Raw()).fit(runs[:2])).fit(runs[:2])
    found = decoder.reconstruct(runs[2], cal.Prior(cal.Stream.from_array(values, 10)), method="map")
    assert found.excluded.tolist() == list(range(800, 900))
    assert np.abs(np.asarray(found) - values[800:]).mean() < 0.3
    with pytest.raises(cal.InputError, match="not pictures"):
        found.save(tmp_path / "seen.mp4")


def test_a_removed_file_leaves_the_cached_projection(of_images, tmp_path):
    run = trials(12, 10)
    for number, picture in enumerate(np.asarray(run.stimulus)):
        Image.fromarray(picture).save(tmp_path / f"{number}.png")
    prior = cal.Prior(tmp_path)
    found = of_images.reconstruct(run.response, prior, method="map")
    assert found.clips[:, 0].tolist() == list(range(12))
    (tmp_path / "3.png").unlink()
    sources = of_images.reconstruct(run.response, prior, method="map").table.source
    assert sources[3] != str(tmp_path / "3.png")
    assert sources[4] == str(tmp_path / "4.png")


def test_movies_and_sheets_are_written_and_replace_nothing(of_movies, tmp_path):
    run = watch(film(6, 10), 10, PROFILE)
    found = of_movies.reconstruct(run, cal.Prior(film(60, 20)))
    for name in ("a.mp4", "a.gif", "a.png"):
        found.save(tmp_path / name, title="$imulated$")
        with pytest.raises(FileExistsError):
            found.save(tmp_path / name)
    movie = cal.read_video(tmp_path / "a.mp4")
    assert (len(movie), movie.rate) == (30, Fraction(RATE))
    frame = np.asarray(movie)[12, 26:212:12, :, 1].astype(float)
    np.testing.assert_allclose(frame[:, 12:198:12], np.asarray(run.stimulus)[12], atol=8)
    np.testing.assert_allclose(frame[:, 210:396:12], np.asarray(found)[12], atol=8)
    with Image.open(tmp_path / "a.gif") as gif:
        assert sum(gif.seek(n) or gif.info["duration"] for n in range(gif.n_frames)) == 6000
    with pytest.raises(cal.InputError, match=r"must end in \.mp4"):
        found.save(tmp_path / "a.txt")


def test_other_channels_are_refused_by_name_before_any_indexing(of_movies, cache):
    response = cal.Stream.from_array(np.zeros((20, 59)), 1, name="other.nii")
    with pytest.raises(cal.InputError, match=r"other\.nii.*59 channels against 60"):
        of_movies.reconstruct(response, cal.Prior(film(10, 0)))
    assert not (cache / "priors").exists()
