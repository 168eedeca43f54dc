"""Repeats are found from the stimulus, and held-out scores leave them out. All is simulated."""

import io
import itertools
import pickle

import av
import numpy as np
import pytest
from null_sweep import DESIGNS, frames, null_runs, sounds, tables, vectors
from PIL import Image
from scipy.ndimage import gaussian_filter

import calcarine as cal
from encoding.holdout.showings import first_showings
from encoding.scorer import Scorer
from streams.io.video import frames as video

S = cal.Stream.from_array
SEEDS = itertools.count()  # no test depends on the noise, but no two runs may share it
NOW, PLAIN = cal.Lags(0, 0), cal.Cleaning(None, "shared", False)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def silent(stimulus, rate=1, **options):
    """A run whose response is noise."""
    samples = int(stimulus.duration * rate)
    noise = np.random.default_rng(next(SEEDS)).standard_normal((samples, 2))
    return cal.Run(stimulus, S(noise, rate), trim=True, **options)


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize(
    ("space", "maker"),
    [
        (cal.Raw(), vectors),
        (cal.Pixels(8), frames),
        (cal.Spectrogram(24, 150, 3800), sounds),
        (cal.Categories(taxonomy="flat"), tables),
    ],
)
def test_a_response_that_is_only_locked_to_the_stimulus_is_not_predicted(space, maker, design):
    *runs, last = null_runs(maker, design, 200, 0)
    spaces = {"shown": space} | ({"speed": cal.Raw()} if design == "added covariate" else {})
    encoder = cal.Encoder(spaces, cal.Lags(1, 3), cal.RidgeCV())
    assert abs(cal.cross_validate(encoder, runs).r.mean()) < 0.035
    model = encoder.fit(runs)
    new, retest = model.score(last), model.score(last, repeats="apart")
    assert abs(new.r.mean()) < 0.035 and new.n_samples + new.n_left_out == 120
    assert new.n_left_out == pytest.approx(63, abs=1)  # half the run, and the longest lag
    assert (retest.n_samples, retest.n_left_out) == (120, 0)
    assert model.cv_r2.mean() < 0.05


@pytest.mark.parametrize("sides", [(0, 1), (6, 0), (1, 2)])
def test_covariates_in_the_same_array_hide_no_repeat(rng, sides):
    images = rng.standard_normal((140, 40))

    def run(order):
        before, after = (rng.standard_normal((100, width)) for width in sides)
        return silent(S(np.hstack([before, images[order], after]), 1))

    model = cal.Encoder(cal.Raw(), NOW).fit(run(rng.permutation(100)))
    assert model.score(run(40 + rng.permutation(100))).n_left_out == 60


def _z_scored(values):
    return (values - values.mean(axis=0)) / values.std(axis=0)


IMAGES = {
    "z-scored in each run": (lambda rng: rng.standard_normal((140, 100)), _z_scored),
    "centred in each run": (lambda rng: rng.gamma(2, size=(140, 20)), lambda x: x - x.mean(axis=0)),
    "a gain in each run": (lambda rng: rng.standard_normal((140, 30)), lambda x: x / x.std()),
    "sparse units": (lambda rng: (rng.standard_normal((140, 500)) - 1.75).clip(0), np.copy),
    "a few labels of many": (lambda rng: rng.random((140, 300)).argsort() < 8, np.copy),
    "three numbers": (lambda rng: rng.standard_normal((140, 3)), np.copy),
}


@pytest.mark.parametrize("form", IMAGES)
def test_images_are_known_by_features_of_any_form(rng, form):
    images, prepared = IMAGES[form][0](rng), IMAGES[form][1]
    orders = rng.permutation(100), 40 + rng.permutation(100)
    first, second = (silent(S(prepared(images[order]), 1)) for order in orders)
    (seen,) = Scorer.of(cal.Encoder(cal.Raw(), NOW).fit(first)).trained_on([second])
    assert seen.tolist() == (orders[1] < 100).tolist()


def test_slow_clips_are_known_though_each_run_is_z_scored(rng):
    clips = gaussian_filter(rng.standard_normal((6, 60, 30)), (0, 8, 0))
    first, second = (silent(S(_z_scored(np.vstack(clips[o])), 1)) for o in ([0, 1, 2], [4, 1, 5]))
    (seen,) = Scorer.of(cal.Encoder(cal.Raw(), NOW).fit(first)).trained_on([second])
    assert np.flatnonzero(seen).tolist() == list(range(60, 120))


@pytest.mark.parametrize("kinds", [1, 10])
def test_a_long_sequence_of_a_few_labels_is_a_repeat(rng, kinds):
    movie = cal.EventTable(np.cumsum(rng.uniform(1, 3, 150)), 1, rng.integers(kinds, size=150))
    first, again = (cal.Run(movie, S(rng.standard_normal((320, 2)), 1)) for _ in range(2))
    with pytest.raises(cal.InputError, match="nothing is left"):
        cal.Encoder(cal.Events(), NOW).fit(first).score(again)


@pytest.mark.parametrize("events", [False, True])
def test_a_ceiling_takes_many_named_conditions_in_shuffled_trials(rng, events):
    evoked, runs = rng.standard_normal((40, 200)), []
    for order in (rng.permutation(40) for _ in range(4)):
        shown = cal.EventTable(range(40), 1, order) if events else S(np.eye(40)[order], 1)
        runs.append(cal.Run(shown, S(evoked[order] + rng.normal(size=(40, 200)), 1, kind="trials")))
    assert cal.noise_ceiling(runs).explainable_variance.mean() == pytest.approx(0.5, abs=0.03)


@pytest.fixture
def sessions(rng):
    """Two sessions of 100 images, of which 60 are in both, and a model of the first."""
    images, evoked = rng.standard_normal((140, 300)), rng.standard_normal((140, 30))
    orders = [rng.permutation(100), 40 + rng.permutation(100)]
    runs = [
        cal.Run(S(images[o], 1), S(evoked[o] + 0.3 * rng.standard_normal((100, 30)), 1))
        for o in orders
    ]
    encoder = cal.Encoder(cal.Raw(), NOW, cal.RidgeCV([1.0]), cleaning=PLAIN)
    return encoder, runs, orders[1] >= 100


def test_a_score_is_that_of_the_new_images_and_says_so(sessions, caplog, tmp_path):
    encoder, (first, second), new = sessions
    encoder.fit(first).save(tmp_path / "model", updatable=False)
    model = cal.load(tmp_path / "model")
    scores = model.score(second)
    assert "60 of 100 held-out samples are not scored" in caplog.text
    assert "40 samples, and 60 left out as repeats" in repr(scores)
    by_hand = cal.Run(second.stimulus, second.response, valid=new)
    np.testing.assert_allclose(scores.r, model.score(by_hand, repeats="apart").r)
    assert model.score(second, repeats="apart").r.mean() > 0.4 > 0.06 > abs(scores.r.mean())
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).score(second).r, scores.r)


def test_statistics_leave_out_what_either_model_has_seen(sessions, rng):
    encoder, (first, second), _ = sessions
    model = encoder.fit(first)
    other = encoder.fit(cal.Run(S(rng.standard_normal((100, 300)), 1), first.response))
    scores = model.score(second)
    np.testing.assert_allclose(cal.permutation_test(model, second).r, scores.r, atol=1e-5)
    np.testing.assert_allclose(cal.bootstrap(model, second).r, scores.r, atol=1e-5)
    np.testing.assert_allclose(cal.compare(other, model, second).b, scores.r, atol=1e-5)
    predicted = np.asarray(model.predict(second))
    assert np.abs(cal.compare(predicted, model, second).difference).max() < 1e-5


def test_with_nothing_left_the_refusal_names_the_setting(sessions, rng):
    encoder, (first, _), _ = sessions
    again = cal.Run(first.stimulus, S(rng.standard_normal((100, 30)), 1))
    model = encoder.fit(first)
    for call in (cal.Model.score, cal.permutation_test, cal.bootstrap):
        with pytest.raises(cal.InputError, match='repeats="apart"'):
            call(model, again)
    encoder.repeats = "apart"
    assert encoder.fit(first).score(again).n_samples == 100


def test_an_update_remembers_its_stimuli_too(sessions, rng):
    encoder, (first, second), _ = sessions
    model = encoder.fit(first).update(second)
    np.testing.assert_allclose(model.cv_r2, encoder.fit([first, second]).cv_r2, atol=1e-5)
    with pytest.raises(cal.InputError, match="nothing is left"):
        model.score(cal.Run(second.stimulus, S(rng.standard_normal((100, 30)), 1)))


def test_a_backward_model_scores_only_new_images(sessions):
    _, (first, second), _ = sessions
    decoder = cal.BackwardModel(lags=NOW, cleaning=PLAIN).fit(first)
    scores = decoder.score(second)
    assert scores.n_left_out == 60 and abs(scores.r.mean()) < 0.05
    assert decoder.score(second, repeats="apart").r.mean() > 0.15


def test_a_run_of_old_stimuli_goes_whole_and_the_others_keep_their_numbers(rng):
    clips, weights = rng.standard_normal((3, 80, 12)), rng.standard_normal((12, 20))

    def run(clip):
        return cal.Run(S(clips[clip], 1), S(clips[clip] @ weights + rng.normal(size=(80, 20)), 1))

    training, test = [run(0), run(1)], [run(0), run(2)]
    model = cal.Encoder(cal.Raw(), NOW).fit(training)
    np.testing.assert_allclose(model.score(test).r, model.score(test[1]).r)
    found = cal.Decoder(model).fit(training).identify(test)
    assert set(found.run) == {1} and found.n_left_out == 80


def test_a_recording_that_is_split_by_flags_is_one_showing(rng):
    x, y, early = (
        S(rng.standard_normal((300, 20)), 1),
        S(rng.standard_normal((300, 3)), 1),
        np.arange(300) < 200,
    )
    model = cal.Encoder(cal.Raw(), cal.Lags(0, 3)).fit(cal.Run(x, y, valid=early))
    assert model.score(cal.Run(x, y, valid=~early)).n_samples == 100


@pytest.mark.parametrize("form", ["per sample", "with gaps", "events"])
def test_declared_identities_find_what_the_stimulus_hides(rng, form):
    """Each showing is jittered, so no two are alike."""
    runs = []
    for ids in (rng.permutation(50), 30 + rng.permutation(50)):
        given = {
            "per sample": ids,
            "with gaps": np.where(ids == 30, np.nan, ids) if len(runs) else ids.tolist(),
            "events": cal.EventTable(np.arange(50) + 0.2, 0.5, ids),
        }[form]
        runs.append(silent(S(rng.standard_normal((50, 9)), 1), identity=given))
    scores = cal.Encoder(cal.Raw(), NOW).fit(runs[0]).score(runs[1])
    assert scores.n_left_out == 20 - (form == "with gaps")


def test_declared_identities_overrule_the_stimulus(rng):
    shown = S(rng.standard_normal((50, 30)), 1)
    model = cal.Encoder(cal.Raw(), NOW).fit(silent(shown, identity="attend left"))
    assert model.score(silent(shown, identity="attend right")).n_samples == 50
    with pytest.raises(cal.InputError, match="nothing is left"):
        model.score(silent(S(rng.standard_normal((50, 30)), 1), identity="attend left"))
    with pytest.raises(cal.InputError, match="50 samples, but `identity` has shape"):
        silent(shown, identity=[1, 2])
    with pytest.raises(cal.InputError, match="say when 'forest' began"):
        cal.Run(shown[10:], silent(shown).response[10:], identity="forest")
    assert silent(shown[:2], identity=[b"a", "b"]).identity.tolist() == ["a", "b"]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_study_takes_identities_from_a_table(rng, tmp_path, newline):
    for run, ids in enumerate([range(60), range(45, 105)], 1):
        np.save(tmp_path / f"x{run}.npy", rng.standard_normal((60, 5)))
        np.save(tmp_path / f"y{run}.npy", rng.standard_normal((60, 3)))
        rows = ["trial,image", *(f"{trial},img{each}" for trial, each in enumerate(ids))]
        (tmp_path / f"trials{run}.csv").write_bytes(newline.join(rows).encode())
    (tmp_path / "study.toml").write_text("""
    held_out = [2]
    lags = [0, 0]
    identity = { path = "trials{run}.csv", column = "image" }
    stimulus = { path = "x{run}.npy", rate = 1 }
    response = { path = "y{run}.npy", rate = 1 }
    features.raw = {}
    """)
    result = cal.fit_study(tmp_path / "study.toml")
    assert result.scores.n_left_out == 15 and "15 of 60 held-out samples" in str(result.summary)


def film(seed, seconds=8):
    noise = np.random.default_rng(seed).standard_normal((15 * seconds, 48, 64, 3), "f4")
    smooth = gaussian_filter(noise, (3, 6, 6, 1))
    return (128 + 45 * smooth / smooth.std()).clip(0, 255).astype(np.uint8)


def compressed(path, pixels, size=(48, 64), quality=30):
    with av.open(str(path), "w") as file:
        # Left to itself, x264 encodes such small frames differently from one run to the next.
        options = {"crf": str(quality), "threads": "1", "x264-params": "asm=0"}
        track = file.add_stream("libx264", 15, options, height=size[0], width=size[1])
        for frame in pixels:
            file.mux(track.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        file.mux(track.encode())
    return cal.read_video(path)


@pytest.mark.parametrize(("gain", "size", "quality"), [(1, (24, 32), 30), (0.7, (48, 64), 20)])
def test_a_smaller_or_paler_copy_with_another_onset_is_a_repeat(tmp_path, gain, size, quality):
    first = compressed(tmp_path / "a.mp4", np.concatenate([film(0), film(1)]), quality=16)
    copy = (128 + gain * (film(0) - 128.0)).astype(np.uint8)
    again = compressed(
        tmp_path / "b.mp4", np.concatenate([film(2)[7:], copy, film(3)[:7]]), size, quality
    )
    model = cal.Encoder(cal.Pixels(4), NOW).fit(silent(first, 5))
    (seen,) = Scorer.of(model).trained_on([silent(again, 5)])
    assert seen[38:77].all() and not seen[:37].any() and not seen[78:].any()


def test_marking_a_video_decodes_no_frame_again(tmp_path, monkeypatch):
    movies = [compressed(tmp_path / f"{seed}.mp4", film(seed)) for seed in range(3)]
    read, counts = video._Video.read, []

    def counted(self, start, stop):
        counts.append(stop - start)
        return read(self, start, stop)

    def frames_decoded(repeats):
        monkeypatch.setenv("CALCARINE_CACHE", str(tmp_path / repeats))
        counts.clear()
        space = cal.MotionEnergy(spatial_frequencies=(0, 2), size=24)
        *training, test = [silent(cal.read_video(each.name)) for each in movies]
        cal.Encoder(space, NOW, cleaning=PLAIN, repeats=repeats).fit(training).score(test)
        return sum(counts)

    monkeypatch.setattr(video._Video, "read", counted)
    assert frames_decoded("together") == frames_decoded("apart")


def test_a_sound_with_another_onset_and_loudness_is_a_repeat(rng):
    play = sounds(rng, 3, 6)
    first, later = np.asarray(play([0, 1])), np.asarray(play([2, 0]))[1234:]
    later = 0.5 * later + 0.02 * rng.standard_normal(later.shape).astype("f4")
    origins = first_showings([silent(S(each, 8000), 2) for each in (first, later)])[1]
    assert np.flatnonzero(origins < 24).tolist() == list(range(12, 23))


def test_a_story_is_known_in_part_and_at_another_onset(rng):
    words, onsets = rng.integers(400, size=600).astype(str), np.cumsum(rng.uniform(0.2, 0.5, 600))
    other = rng.integers(400, size=200).astype(str)
    heard = cal.EventTable(onsets, 0.2, words)
    later = cal.EventTable(
        np.append(0.3 * np.arange(200), onsets[300:] - onsets[300] + 60.7),
        0.2,
        [*other, *words[300:]],
    )
    runs = [
        cal.Run(each, S(rng.normal(size=(int(each.stop) + 1, 2)), 1)) for each in (heard, later)
    ]
    assert cal.Encoder(cal.WordRate(), NOW).fit(runs[0]).score(runs[1]).n_samples == 60


def test_the_photographs_that_a_real_session_shows_twice_are_found(data):
    images = cal.read_images(data / "v4_cowley2023" / "images_190925.zip")
    first = {}
    expected = [first.setdefault(each.tobytes(), at) for at, each in enumerate(np.asarray(images))]
    assert len(first) == 900 and first_showings([silent(images)])[0].tolist() == expected


def test_a_recompressed_copy_of_what_was_shown_is_no_distractor(tmp_path):
    def run(seed):
        shown = S(film(seed), 15)
        return cal.Run(shown, S(film(seed)[:, ::12, ::16].reshape(120, -1) + 0.5, 15))

    training = [run(0), run(1), run(2)]
    decoder = cal.Decoder(cal.Encoder(cal.Pixels(6), NOW).fit(training)).fit(training)
    others = compressed(tmp_path / "a.mp4", np.concatenate([film(4), film(3)]))
    found = decoder.identify(run(3), distractors=others)
    assert (found.n_distractors, found.n_excluded) == (120, 120)


def test_an_aligned_network_knows_smaller_jpeg_copies_of_its_images():
    pytest.importorskip("torch")
    import tiny_networks

    from encoding.alignment.networks.seen import SeenImages

    images, responses = tiny_networks.recording(60, 4, 0)
    network = cal.align_network(tiny_networks.convnet(), "last", [(images, responses)], steps=1)

    def jpeg(image):
        Image.fromarray(image.repeat(3, 0).repeat(3, 1)).save(file := io.BytesIO(), "JPEG")
        return np.asarray(Image.open(file))

    shown = np.array([jpeg(each) for each in [*images[:10], *tiny_networks.pictures(30, 1)]])
    assert SeenImages(network).among(shown).tolist() == [True] * 10 + [False] * 30
