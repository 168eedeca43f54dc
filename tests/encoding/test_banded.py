import numpy as np
import pytest
import reference

import calcarine as cal


def two_bands(n, widths, targets=60, seed=0):
    """The first half of the targets follow the first band only, and the rest the second."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, sum(widths)))
    owner = np.repeat([0, 1], widths)[:, None] == (np.arange(targets) >= targets // 2)
    weights = rng.standard_normal(owner.shape) * owner / np.sqrt(owner.sum(axis=0))
    return X, X @ weights + rng.standard_normal((n, targets))


@pytest.mark.parametrize(("n", "widths"), [(400, [4, 40]), (240, [4, 150]), (120, [4, 300])])
def test_each_band_has_its_own_penalty(n, widths):
    X, Y = two_bands(n + 300, widths)
    groups = np.arange(n) * 8 // n
    model = cal.BandedRidgeCV(widths).fit(X[:n], Y[:n], groups=groups)
    plain = cal.RidgeCV().fit(X[:n], Y[:n], groups=groups)
    assert model.score(X[n:], Y[n:]) > plain.score(X[n:], Y[n:]) + 0.02
    assert np.all(model.cv_r2_ >= plain.cv_r2_ - 1e-9)
    assert np.median(model.band_alphas_[:30, 1] / model.band_alphas_[:30, 0]) > 100
    for target in (0, 59):
        scale = np.repeat(model.band_alphas_[target], widths) ** -0.5
        expected = reference.predict(X[:n] * scale, Y[:n, [target]], np.ones(1), X[n:] * scale)
        np.testing.assert_allclose(model.predict(X[n:])[:, [target]], expected, atol=1e-7)
    parts = model.predict_bands(X[n:])
    np.testing.assert_allclose(np.ptp(model.predict(X[n:]) - sum(parts), axis=0), 0, atol=1e-9)


def test_spaces_have_their_own_stimuli_lags_and_share_of_r_squared():
    X, Y = two_bands(1500, [3, 30])
    Y[:, :30] = np.roll(Y[:, :30], 2, axis=0)
    runs = [
        cal.Run(
            {"a": cal.Stream.from_array(x[:, :3], 1), "b": cal.Stream.from_array(x[:, 3:], 1)},
            cal.Stream.from_array(y, 1),
        )
        for x, y in zip(np.split(X, 5), np.split(Y, 5), strict=True)
    ]
    lags = {"a": cal.Lags(1, 3), "b": cal.Lags(0, 1)}
    model = cal.Encoder({"a": cal.Raw(), "b": cal.Raw()}, lags).fit(runs[:4])
    scores = model.score(runs[4])
    parts = scores.r2_by_space
    np.testing.assert_allclose(parts["a"] + parts["b"], scores.r2, atol=1e-9)
    assert parts["a"][:30].mean() > 0.35 and abs(parts["a"][30:].mean()) < 0.01
    assert parts["b"][30:].mean() > 0.35 and abs(parts["b"][:30].mean()) < 0.01
    assert model.weights("a").values.shape == (3, 3, 60)
    design = np.hstack(
        [reference.lagged(X[1200:, :3], [1, 2, 3], 0), reference.lagged(X[1200:, 3:], [0, 1], 0)]
    )
    weights = np.vstack([model.weights(name).values.reshape(-1, 60) for name in "ab"])
    offset = np.asarray(model.predict(runs[4].stimulus)) - design @ weights
    np.testing.assert_allclose(np.ptp(offset[3:], axis=0), 0, atol=1e-9)


def test_bands_must_add_up():
    with pytest.raises(cal.InputError, match="add up to X's 44 columns"):
        cal.BandedRidgeCV([4, 4]).fit(*two_bands(50, [4, 40]))
