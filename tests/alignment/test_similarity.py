import numpy as np
import pytest
from metered import metered
from scipy import stats
from scipy.spatial.distance import pdist, squareform

import calcarine as cal


@pytest.mark.parametrize("metric", ["correlation", "cosine", "euclidean"])
def test_rdm_equals_scipys(metric, other_device):
    X = np.random.default_rng(0).normal(size=(90, 30)) + 5
    padded = np.column_stack([np.full(90, np.nan), X])
    found = cal.rdm(padded, metric, memory="2.5MB", device=other_device)
    np.testing.assert_allclose(found, squareform(pdist(X, metric)), atol=1e-10)


def test_rsa_takes_patterns_or_any_form_of_a_matrix():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, 30))
    Y = X[:, :15] + rng.normal(size=(20, 15))
    a, b = pdist(X, "correlation"), pdist(Y, "correlation")
    assert cal.rsa(X, Y, method="pearson") == pytest.approx(stats.pearsonr(a, b)[0])
    assert cal.rsa(X, Y, method="kendall") == pytest.approx(stats.kendalltau(a, b)[0])
    for form in (b, squareform(b), np.tril(squareform(b)), np.triu(squareform(b))):
        assert cal.rsa(X, dissimilarities=form) == pytest.approx(stats.spearmanr(a, b)[0])
    with pytest.raises(cal.InputError, match="pass it as dissimilarities="):
        cal.rsa(X, squareform(b))
    with pytest.raises(cal.InputError, match="not symmetric"):
        cal.rsa(X, dissimilarities=rng.random((20, 20)))
    with pytest.raises(cal.InputError, match="of 19 samples and of 20"):
        cal.rsa(X[1:], dissimilarities=b)
    b[:9] = np.nan
    assert cal.compare_rdms(a, b) == pytest.approx(stats.spearmanr(a[9:], b[9:])[0])


def test_a_matrix_too_large_for_memory_is_refused():
    with pytest.raises(cal.InputError, match="raise memory"):
        cal.rdm(np.random.default_rng(0).normal(size=(3000, 3)), memory="20MB")


def simulated(noise, repeats=8, images=400, units=12):
    rng = np.random.default_rng(1)
    signal = rng.normal(size=(images, units))
    return signal, signal + noise * rng.normal(size=(repeats, images, units))


def test_each_animal_is_divided_by_its_own_ceiling():
    (signal, quiet), (_, noisy) = simulated(1), simulated(2)
    found = cal.neural_similarity(signal, {"quiet": quiet, "noisy": noisy})
    # With white signal and noise, CKA is the product of the two sides' shares of signal.
    variance = np.array([1, 4])
    np.testing.assert_allclose(found.table.raw, 1 / (1 + variance / 8), atol=0.02)
    np.testing.assert_allclose(found.table.ceiling, 1 / (1 + variance / 4) ** 2, atol=0.02)
    assert found.score == pytest.approx((found.table.raw / found.table.ceiling).mean())
    assert found.table.shuffled.abs().max() < 0.02


@pytest.mark.parametrize("measure", ["cka", "rsa"])
def test_padding_and_unseen_images_are_left_out(measure):
    signal, trials = simulated(1, repeats=2, images=60)
    padded = np.full((5, 70, 13), np.nan)
    padded[:2, 10:40, :12], padded[3:, 40:, :12] = trials[:, :30], trials[:, 30:]
    features = np.vstack([np.ones((10, 12)), signal])
    found = cal.neural_similarity(features, padded, measure=measure).table.iloc[0]
    assert (found.images, found.units) == (60, 12)
    assert found.raw == pytest.approx(getattr(cal, measure)(signal, trials.mean(axis=0)))
    assert found.ceiling == pytest.approx(getattr(cal, measure)(*trials), abs=0.04)


def test_noise_shared_within_trials_makes_no_ceiling():
    rng = np.random.default_rng(0)
    trials = rng.normal(size=(6, 100, 1)) + 0.1 * rng.normal(size=(6, 100, 20))
    found = cal.neural_similarity(rng.normal(size=(100, 5)), {"noise": trials})
    assert np.isnan(found.score) and abs(found.raw) < 0.1


def test_means_have_no_ceiling_and_wrong_layouts_are_refused():
    signal, trials = simulated(1, images=30)
    found = cal.neural_similarity(signal, {"a": trials, "b": trials.mean(axis=0)})
    assert np.isnan(found.score) and found.table.raw[0] == pytest.approx(found.table.raw[1])
    trials[-1, :7] = np.nan
    with pytest.raises(cal.InputError, match="pass its transpose"):
        cal.neural_similarity(signal, trials.T)
    with pytest.raises(cal.InputError, match="repeats, 30 images, units"):
        cal.neural_similarity(signal, trials[0].T)
    trials[:, 4, 2] = np.nan
    with pytest.raises(cal.InputError, match="unit 2 has no trial of image 4"):
        cal.neural_similarity(signal, trials)


def test_real_trials(data):
    trials = np.load(data / "v4_cowley2023/trials_210325.npy").T
    others = np.nanmean(trials[:, :, 25:], axis=0)
    found = cal.neural_similarity(others, {"PE": trials[:, :, :25]}).table.iloc[0]
    assert found.images == 640 and 0.5 < found.ceiling < 1
    assert found.raw == pytest.approx(cal.cka(others, np.nanmean(trials[:, :, :25], axis=0)))
    assert found.raw > 10 * abs(found.shuffled)


def test_units_with_gaps_of_their_own_share_no_trial_between_halves():
    rng = np.random.default_rng(0)
    trials = rng.normal(size=(4, 200, 1)) + 0.1 * rng.normal(size=(4, 200, 20))
    trials[0, :, :10] = np.nan
    assert np.isnan(cal.neural_similarity(trials[1], trials).table.ceiling[0])


def test_units_with_fewer_trials_keep_even_halves():
    signal, trials = simulated(1)
    trials[2:] = np.nan
    trials[2:, :, 0] = signal[:, 0]
    expected = cal.cka(*(np.column_stack([signal[:, 0], half[:, 1:]]) for half in trials[:2]))
    assert cal.neural_similarity(signal, trials).table.ceiling[0] == pytest.approx(
        expected, abs=0.02
    )


def test_noise_with_two_repeats_has_no_ceiling():
    noise = {seed: np.random.default_rng(seed).normal(size=(2, 40, 10)) for seed in range(20)}
    assert cal.neural_similarity(np.arange(40), noise).table.ceiling.isna().all()


def test_whole_trials_with_units_first_are_refused():
    rng = np.random.default_rng(0)
    signal, _ = simulated(0, images=100)
    drift = np.linspace(0.1, -0.1, 6)[:, None, None]
    counts = rng.poisson(np.exp(0.5 * signal + rng.normal(1, 0.7, 12) + drift))
    with pytest.raises(cal.InputError, match=r"looks like \(units, images, repeats\)"):
        cal.neural_similarity(signal, counts.T)
    for each in (counts, stats.zscore(counts, axis=(0, 1))):
        assert cal.neural_similarity(signal, each).raw == pytest.approx(
            cal.cka(signal, each.mean(0))
        )


def test_matrices_in_the_wrong_role_are_refused_and_masks_are_kept():
    X = np.random.default_rng(0).normal(size=(20, 30))
    matrix = cal.rdm(X)
    with pytest.raises(cal.InputError, match="compare_rdms"):
        cal.rsa(matrix, dissimilarities=matrix)
    with pytest.raises(cal.InputError, match="holds similarities"):
        cal.rsa(X, dissimilarities=np.corrcoef(X))
    masked = np.ma.masked_equal(np.where(matrix > 1.1, -99, matrix), -99)
    assert cal.rsa(X, dissimilarities=masked) == pytest.approx(1)


@pytest.mark.parametrize("method", ["spearman", "pearson"])
def test_rsa_with_ties_on_another_device(method, other_device):
    rng = np.random.default_rng(0)
    X, grades = rng.normal(size=(30, 8)), rng.integers(4, size=435)
    found = cal.rsa(X, dissimilarities=grades, method=method, device=other_device)
    expected = getattr(stats, f"{method}r")(pdist(X, "correlation"), grades)[0]
    assert found == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(400, 500), (3000, 40)])
def test_patterns_go_up_once_or_stream_through_a_small_card(monkeypatch, shape):
    X = np.random.default_rng(0).normal(size=shape)
    Y = X[:, :20] ** 3
    card, counts = metered(monkeypatch)
    assert cal.cka(X, Y, device=card) == pytest.approx(expected := cal.cka(X, Y, device="cpu"))
    assert 1 <= counts["uploaded"] / (X.size + Y.size) < 1.1
    card, counts = metered(monkeypatch, 1_200_000)
    assert cal.cka(X, Y, device=card) == pytest.approx(expected)
    assert counts["products"] and counts["largest"] < 300_000
    # The matrix of pairs is the host's, and larger than this card.
    np.testing.assert_allclose(cal.rdm(X[:400], device=card), cal.rdm(X[:400]), atol=1e-12)
