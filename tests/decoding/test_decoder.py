"""The Decoder, identification and linear-Gaussian reconstruction, on simulated responses."""

from itertools import combinations

import numpy as np
import pytest
from metered import metered
from PIL import Image
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor

import calcarine as cal
from decoding.likelihood import identification
from decoding.likelihood.noise import autocorrelation, whitener

SHARED = cal.Cleaning(None, "shared", False)


def stream(values, **options):
    return cal.Stream.from_array(values, rate=1, **options)


class Brain:
    """Channels 0 to 39 follow 12 features at lags 1 and 2. All 60 share two sources of noise."""

    def __init__(self, noise=0.5, seed=0):
        self.rng, self.noise = np.random.default_rng(seed), noise
        self.weights = self.rng.standard_normal((2, 12, 60)) / 5 * (np.arange(60) < 40)
        self.sources = 2 * self.rng.standard_normal((2, 60))

    def run(self, x=None, length=150, **options):
        x = self.rng.standard_normal((length, 12)) if x is None else x
        y = self.rng.standard_normal((len(x), 60))
        y = 5 + self.noise * (y + self.rng.standard_normal((len(x), 2)) @ self.sources)
        y[1:] += x[:-1] @ self.weights[0]
        y[2:] += x[:-2] @ self.weights[1]
        return cal.Run(stream(x), stream(y, channels=[f"v{i}" for i in range(60)]), **options)

    def decoder(self, regressor=None, cleaning=None, n_channels=40, **options):
        runs = [self.run() for _ in range(3)]
        model = cal.Encoder(cal.Raw(), cal.Lags(1, 2), regressor, cleaning=cleaning).fit(runs)
        return cal.Decoder(model, n_channels, **options).fit(runs)


@pytest.fixture(scope="module")
def fitted():
    brain = Brain()
    return brain.decoder(), brain.run()


@pytest.fixture(scope="module")
def noisy():
    brain = Brain(noise=2.0)
    return brain.decoder(cleaning=SHARED), brain.run(length=60)


def test_driven_channels_are_chosen_and_held_out_noise_is_white(fitted):
    decoder, run = fitted
    assert np.isin(decoder.channels, range(40)).sum() >= 39
    errors = decoder.whitened(run) - decoder.predict(run)
    assert errors.var() == pytest.approx(1, abs=0.2)
    assert np.linalg.eigvalsh(np.cov(errors.T)).max() < 4  # 100 before whitening
    assert np.abs(decoder.autocorrelation[1:]).max() < 0.1


def test_the_covariance_holds_with_fewer_samples_than_channels():
    rng = np.random.default_rng(0)
    sources, gains = rng.standard_normal((3, 200)), rng.uniform(0.1, 10, 200)

    def noise(count):
        return gains * (rng.normal(size=(count, 200)) + rng.normal(size=(count, 3)) @ sources)

    white = noise(2000) @ whitener(noise(90))
    assert white.var() == pytest.approx(1, abs=0.15)
    assert np.linalg.eigvalsh(np.cov(white.T)).max() < 8


@pytest.mark.parametrize(
    ("regressor", "least"),
    [
        (cal.KernelRidgeCV("polynomial", degree=2), 0.9),
        (Ridge(), 0.9),
        (KNeighborsRegressor(10), 0.2),
    ],
)
def test_any_regressor_can_be_decoded(regressor, least):
    brain = Brain()
    assert brain.decoder(regressor).identify(brain.run()).accuracy > least


def test_a_volterra_model_identifies_what_a_linear_one_cannot():
    rng = np.random.default_rng(0)
    directions = rng.standard_normal((2, 2))
    stimuli = rng.standard_normal((4, 200, 2))
    runs = [
        cal.Run(stream(x), stream((x @ directions) ** 2 + 0.02 * rng.standard_normal((200, 2))))
        for x in stimuli
    ]
    ranks = []
    for regressor in (cal.BoostedVolterra(order=2, max_rounds=2), None):
        model = cal.Encoder(cal.Raw(), cal.Lags(0, 0), regressor).fit(runs[:3])
        ranks.append(np.median(cal.Decoder(model).fit(runs[:3]).identify(runs[3]).rank))
    assert ranks[0] < 10 < 40 < ranks[1]


def test_a_banded_model_is_identified_and_reconstructed():
    brain = Brain()
    whole = [brain.run() for _ in range(4)]
    halves = [np.split(np.asarray(run.stimulus), 2, axis=1) for run in whole]
    runs = [
        cal.Run({"a": stream(a), "b": stream(b)}, run.response)
        for (a, b), run in zip(halves, whole, strict=True)
    ]
    lags = {"a": cal.Lags(0, 2), "b": cal.Lags(1, 3)}
    model = cal.Encoder({"a": cal.Raw(), "b": cal.Raw()}, lags).fit(runs[:3])
    decoder = cal.Decoder(model).fit(runs[:3])
    assert decoder.identify(runs[3]).accuracy > 0.9
    found = cal.LinearGaussian(decoder).fit(runs[:3]).reconstruct(runs[3].response, "b")
    assert np.corrcoef(np.ravel(found), halves[3][1].ravel())[0, 1] > 0.85


def test_ranks_match_a_plain_gaussian_likelihood(noisy, monkeypatch):
    decoder, run = noisy
    extra = np.random.default_rng(1).standard_normal((42, 12))
    precision = decoder.whitener @ decoder.whitener.T
    predicted = [np.asarray(decoder.model.predict(x))[2:] for x in (run.stimulus, stream(extra))]
    errors = (np.asarray(run.response)[2:, None] - np.concatenate(predicted))[..., decoder.channels]
    expected = -np.einsum("tci,ij,tcj->tc", errors, precision, errors) / 2
    near = np.abs(np.arange(58)[:, None] - np.arange(98)) <= 1
    near[:, 58:] = False
    ranks = 1 + np.sum(expected > np.where(near, expected, -np.inf).max(1, keepdims=True), axis=1)
    for tile in (2**23, 300):
        monkeypatch.setattr(identification, "_TILE_VALUES", tile)
        found = decoder.identify(run, tolerance=1.0, distractors=iter([stream(extra)]))
        assert found.rank.tolist() == ranks.tolist()
        np.testing.assert_allclose(found.log_likelihood, expected[:, :58], atol=1e-3)
    assert 0.2 < found.accuracy == pytest.approx(np.mean(ranks == 1))
    assert found.chance == pytest.approx(near.mean())
    assert found.choice.tolist() == np.where((best := expected.argmax(1)) < 58, best, -1).tolist()


def test_accuracy_by_set_size_is_the_mean_over_all_subsets(noisy):
    decoder, run = noisy
    short = cal.Run(run.stimulus[:12], run.response[:12])
    found = decoder.identify(short)
    scores = found.log_likelihood
    assert found.accuracy < 1
    wins = [
        scores[t, t] > scores[t, list(others)].max()
        for t in range(10)
        for others in combinations(set(range(10)) - {t}, 3)
    ]
    table = found.by_set_size([4, 10])
    assert table.accuracy.tolist() == pytest.approx([np.mean(wins), found.accuracy])
    assert table.chance.tolist() == pytest.approx([0.25, 0.1])
    assert len(found.plot().axes) == 3


def test_repeats_are_one_candidate_and_shown_distractors_are_left_out(fitted):
    decoder, run = fitted
    again = Brain().run(np.asarray(run.stimulus) * (1 + 1e-7))
    found = decoder.identify([run, again], distractors=run.stimulus[:50])
    assert (found.n_candidates, found.n_excluded, len(found.rank)) == (148, 48, 296)
    assert found.accuracy > 0.95


def test_shuffled_responses_score_at_chance_even_with_a_long_blank():
    brain, rng = Brain(), np.random.default_rng(0)
    decoder, x = brain.decoder(cleaning=cal.Cleaning()), rng.standard_normal((600, 12))
    x[300:] = 0
    run = brain.run(x)
    mixed = cal.Run(run.stimulus, stream(rng.permutation(np.asarray(run.response))))
    found = decoder.identify(mixed, distractors=stream(rng.standard_normal((500, 12))))
    assert found.accuracy < 0.01 < 0.9 < decoder.identify(run).accuracy
    assert found.by_set_size(2).accuracy.item() == pytest.approx(0.5, abs=0.06)


def test_invalid_samples_are_skipped_and_other_missing_values_refused(fitted):
    decoder, run = fitted
    y = np.asarray(run.response)
    y[7, 3] = np.nan
    with pytest.raises(cal.InputError, match=r"channel 3 \(v3\) is nan at sample 7"):
        decoder.whitened(stream(y))
    found = decoder.identify(cal.Run(run.stimulus, stream(y), valid=np.arange(150) != 7))
    assert 7 not in found.time
    assert found.accuracy > 0.95


def test_other_channels_and_unusable_settings_are_refused(fitted):
    decoder, run = fitted
    y, names = np.asarray(run.response), [f"v{i}" for i in range(60)]
    for wrong, words in [
        (stream(y[:, :59], name="day2.nii"), "day2.nii.*59 channels against 60"),
        (stream(y, channels=names[::-1]), "channel 0 has name v59 against v0"),
        (cal.Stream.from_array(y, 2), "sampled every 0.5 s"),
        (stream(y[:1]), "one sample alone"),
    ]:
        with pytest.raises(cal.InputError, match=words):
            decoder.whitened(wrong)
    for options, words in [
        ({"tolerance": -1}, "0 or more seconds"),
        ({"tolerance": 1000}, "every candidate"),
        ({"distractors": []}, "no candidate"),
    ]:
        with pytest.raises(cal.InputError, match=words):
            decoder.identify(run, **options)
    with pytest.raises(cal.InputError, match="not fitted"):
        cal.Decoder(decoder.model).identify(run)


def test_linear_gaussian_is_the_posterior_mean(noisy):
    decoder, run = noisy
    rng, length = np.random.default_rng(0), 20
    smooth = np.cumsum(rng.standard_normal((6, 30, 12)), axis=1) @ rng.normal(size=(12, 12)) / 9
    method = cal.LinearGaussian(decoder).fit([stream(x) for x in smooth])
    (prior,) = method.priors
    np.testing.assert_allclose(prior.axes.T @ prior.axes, np.cov(np.vstack(smooth).T), atol=1e-4)
    assert prior.persistence.min() > 0.3

    # The stimulus at samples -2 to 18, as one long Gaussian vector.
    apart = np.abs(np.subtract.outer(*[np.arange(length + 1)] * 2))
    covariance = sum(
        np.kron(rho**apart, np.outer(axis, axis))
        for rho, axis in zip(prior.persistence, prior.axes, strict=True)
    )
    filters = decoder.filters()
    forward = sum(np.kron(np.eye(length, length + 1, 1 - k), filters[k].T) for k in (0, 1))
    noise = np.kron(max(decoder.autocorrelation[1], 0) ** apart[1:, 1:], np.eye(filters.shape[2]))
    expected = decoder.predict(stream(np.tile(prior.mean, (3, 1))))[2]
    surprise = (decoder.whitened(run.response[:length]) - expected).ravel()
    gain = np.linalg.solve(forward @ covariance @ forward.T + noise, surprise)
    posterior = prior.mean + (covariance @ forward.T @ gain).reshape(-1, 12)
    found = np.asarray(method.reconstruct(run.response[:length]))
    np.testing.assert_allclose(found[:-1], posterior[2:], atol=2e-3)


def test_images_come_back_as_images_and_beat_the_mean_image():
    rng = np.random.default_rng(0)
    images = rng.standard_normal((400, 5)) @ rng.standard_normal((5, 24)) + 3
    y = images @ rng.standard_normal((24, 30)) + 3 * rng.standard_normal((400, 30))
    train = cal.Run(stream(images[:300].reshape(-1, 4, 6)), stream(y[:300]))
    decoder = cal.Decoder(cal.Encoder(cal.Raw()).fit(train)).fit(train)
    method = cal.LinearGaussian(decoder).fit(train)

    def error(responses):
        found = np.asarray(method.reconstruct(stream(responses)))
        return np.mean((found - images[300:].reshape(-1, 4, 6)) ** 2) / images.var()

    assert error(y[300:]) < 0.05 < 1 < error(rng.permutation(y[300:]))


def test_a_handful_of_repeated_images_is_enough_to_fit():
    rng = np.random.default_rng(0)
    images = np.tile(rng.standard_normal((8, 5)), (6, 1))
    y = images @ rng.standard_normal((5, 20)) + 0.1 * rng.standard_normal((48, 20))
    train, test = (cal.Run(stream(images[s]), stream(y[s])) for s in (slice(40), slice(40, 48)))
    assert cal.Decoder(cal.Encoder(cal.Raw()).fit(train)).fit(train).identify(test).accuracy > 0.8


def test_stimuli_that_recur_in_new_orders_can_be_decoded():
    brain = Brain()
    frames = brain.rng.standard_normal((60, 12))
    runs = [brain.run(brain.rng.permutation(frames)) for _ in range(4)]
    model = cal.Encoder(cal.Raw(), cal.Lags(1, 2)).fit(runs[:3])
    decoder = cal.Decoder(model).fit(runs[:3])
    assert decoder.identify(runs[3], repeats="apart").accuracy > 0.8
    with pytest.raises(cal.InputError, match='repeats="apart"'):
        decoder.identify(runs[3])


def test_saved_decoders_give_the_same_answers(fitted, tmp_path):
    decoder, run = fitted
    decoder.save(tmp_path / "d")
    loaded = cal.load_decoder(tmp_path / "d")
    np.testing.assert_array_equal(*(d.identify(run).log_likelihood for d in (decoder, loaded)))
    method = cal.LinearGaussian(decoder).fit(run)
    with pytest.raises(FileExistsError):
        method.save(tmp_path / "d")
    method.save(tmp_path / "d", overwrite=True)
    again = cal.load_decoder(tmp_path / "d")
    np.testing.assert_allclose(again.reconstruct(run), method.reconstruct(run), atol=1e-5)
    with pytest.raises(cal.InputError, match="not overwritten"):
        decoder.save(tmp_path, overwrite=True)
    with pytest.raises(cal.InputError, match="not a saved decoder"):
        cal.load_decoder(tmp_path)


def test_another_device_gives_the_same_answers(other_device):
    results = []
    for device in ("cpu", other_device):
        brain = Brain(noise=2.0)
        decoder, run = brain.decoder(device=device), brain.run(length=30)
        found = decoder.identify(run, distractors=brain.run())
        results.append((found.rank, cal.LinearGaussian(decoder).fit(run).reconstruct(run)))
    np.testing.assert_array_equal(results[0][0], results[1][0])
    np.testing.assert_allclose(results[0][1], results[1][1], atol=1e-3)


def test_a_kernel_model_with_a_dead_channel_is_decoded():
    brain = Brain()
    runs = [brain.run(length=60) for _ in range(3)]
    runs = [cal.Run(r.stimulus, stream(np.asarray(r.response) * (np.arange(60) > 0))) for r in runs]
    model = cal.Encoder(cal.Raw(), cal.Lags(1, 2), cal.KernelRidgeCV("linear")).fit(runs)
    channels = cal.Decoder(model, 10).fit(runs).channels
    assert len(channels) == 10 and 0 < channels.min() < channels.max() < 40


def test_the_noise_is_measured_with_the_models_own_settings():
    rng = np.random.default_rng(0)
    runs = [cal.Run(stream(x), stream(x + x**2)) for x in rng.standard_normal((3, 100, 2))]
    kernel = {"kernel": "polynomial", "degree": 2, "gamma": 0.5, "alphas": [1e3]}
    for kind, settings in [
        (cal.BoostedVolterra, {"order": 2, "n_units": 4}),
        (cal.KernelRidgeCV, {**kernel, "fit_intercept": False}),
        (cal.KernelRidgeCV, {"n_centers": 10, "solver": "direct", "fit_intercept": True}),
    ]:
        model = cal.Encoder(cal.Raw(), regressor=kind(**settings)).fit(runs)
        found = model.fresh_regressor().get_params()
        assert {name: found[name] for name in settings} == settings
    model = cal.Encoder(cal.Raw(), regressor=cal.RidgeCV([3])).fit(runs)
    assert list(model.fresh_regressor().alphas) == [3]


def test_a_region_of_zeros_and_ones_is_flags_and_not_two_indices(fitted):
    model, runs = fitted[0].model, [Brain().run(), fitted[1]]
    region = (np.arange(60) // 10 == 2).astype(np.uint8)
    for among in (region, region.astype(float), tuple(range(20, 30)), slice(20, 30)):
        assert cal.Decoder(model, among=among).fit(runs).channels.tolist() == list(range(20, 30))


@pytest.mark.parametrize("rate", [0.25, 5])
def test_each_image_file_is_one_stimulus_at_any_rate_of_trials(rate, tmp_path):
    rng = np.random.default_rng(0)
    images, fields = rng.integers(0, 256, (160, 4, 4, 3), np.uint8), rng.normal(size=(48, 20))
    y = images.reshape(160, -1) @ fields + rng.normal(0, 50, (160, 20))
    train, test = (
        cal.Run(cal.Stream.from_array(images[rows], rate), cal.Stream.from_array(y[rows], rate))
        for rows in (slice(100), slice(100, 120))
    )
    (folder := tmp_path / "photographs").mkdir()
    for number, image in enumerate(images[120:]):
        Image.fromarray(image).save(folder / f"{number}.png")
    decoder = cal.Decoder(cal.Encoder(cal.Raw(), cleaning=SHARED).fit(train)).fit(train)
    others = cal.read_images(folder)
    assert decoder.identify(test, distractors=others).n_distractors == 40
    assert len(cal.Prior(others, index=tmp_path / "index").index(decoder.model)) == 40
    (prior,) = cal.LinearGaussian(decoder).fit(others).priors
    assert np.sum(prior.axes**2) == pytest.approx(images[120:].var(axis=0, ddof=1).sum(), 1e-3)
    (folder / "broken.wmv").write_text("no video")
    index = cal.Prior(folder, index=tmp_path / "index").index(decoder.model)
    assert list(index.skipped) == [str(folder / "broken.wmv")]
    for wrong in (folder, [str(folder)], cal.Prior(folder)):
        with pytest.raises(TypeError, match="use a reader"):
            decoder.identify(test, distractors=wrong)


def test_training_runs_are_not_identified(tmp_path):
    brain = Brain()
    runs = [brain.run() for _ in range(3)]
    model = cal.Encoder(cal.Raw(), cal.Lags(1, 2)).fit(runs[:2])
    cal.Decoder(model).fit(runs[1:]).save(tmp_path / "d")
    decoder = cal.load_decoder(tmp_path / "d")
    for run in (runs[0], runs[2]):  # only the model's, and only the decoder's
        with pytest.raises(cal.InputError, match="decoder was fitted on samples"):
            decoder.identify([brain.run(), run])
    assert decoder.identify(runs[0], allow_fitted=True).accuracy > 0.5
    assert decoder.identify(brain.run()).accuracy > 0.5


@pytest.mark.parametrize("count", [8, 40, 70, 300])
def test_the_noise_covariance_on_another_device(other_device, count):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(count, 60)) + rng.normal(size=(count, 3)) @ rng.normal(size=(3, 60))
    noise = noise.astype(np.float32)
    np.testing.assert_allclose(whitener(noise, other_device), whitener(noise), atol=1e-6)


def test_autocorrelation_across_the_edges_of_blocks(other_device, monkeypatch):
    monkeypatch.setattr(type(other_device), "tile", lambda *_: 1)
    rng = np.random.default_rng(0)
    runs = [rng.normal(size=(n, 5)).cumsum(axis=0).astype(np.float32) for n in (98, 2)]
    matrix = rng.normal(size=(5, 5)).astype(np.float32)
    white = [run @ matrix for run in runs]
    sums = [sum(np.sum(w[lag:] * w[: max(len(w) - lag, 0)]) for w in white) for lag in range(4)]
    found = autocorrelation(runs, matrix, 3, other_device)
    np.testing.assert_allclose(found, np.divide(sums, sums[0]), rtol=1e-5)


def test_noise_is_estimated_on_the_card_and_long_runs_stream_through_it(monkeypatch):
    noise = np.random.default_rng(0).normal(size=(6000, 20)).astype(np.float32)
    for free, decomposed, passes in ((10**9, 4, 1), (300_000, 4, 2), (10_000, 0, 0)):
        card, counts = metered(monkeypatch, free)
        np.testing.assert_allclose(whitener(noise, card.within()), whitener(noise), atol=1e-6)
        assert counts["decomposed"] == decomposed and counts["largest"] < free / 4
        assert round(counts["uploaded"] / noise.size) == passes


def test_a_decoder_gives_its_noise_and_its_candidates_to_its_card(monkeypatch):
    card, counts = metered(monkeypatch)
    brain = Brain()
    decoder = brain.decoder(KNeighborsRegressor(), device=card)  # whose refits use no card
    assert counts["decomposed"] == 4
    counts.clear()
    decoder.identify(brain.run(length=200))
    assert counts["products"] >= 198**2 * len(decoder.channels)
