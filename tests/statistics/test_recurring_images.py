"""Images that recur in a new order, under lags, on simulated responses."""

import numpy as np
import pytest
from scipy.signal import lfilter

import calcarine as cal
from encoding.holdout.showings import first_showings


@pytest.mark.parametrize("blanks", [0, 1])
def test_the_penalty_suits_new_images(sim, blanks):
    """Most of the response to an image is its own, and does not follow from the features."""
    weights = 0.05 * sim.series(100, 20)

    def showings(count, times):
        images = np.vstack([sim.series(count, 100), np.zeros(100)])
        evoked = images @ weights + 0.7 * sim.series(count + 1, 20) * images.any(axis=1)[:, None]
        for _ in range(times):
            order = np.column_stack(
                [sim.rng.permutation(count), *[[count] * count] * blanks]
            ).ravel()
            y = lfilter([0.26, 0.86, 0.43], 1, evoked[order], axis=0)
            yield sim.run(images[order], y + 0.7 * sim.series(len(y), 20), kind="signal")

    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 4))  # three samples
    model = encoder.fit(list(showings(150, 8)))
    r2 = model.score(list(showings(1000, 1))).r2.mean()
    assert r2 > 0.025 and model.cv_r2.mean() < r2 + 0.02


def repeats_among(runs):
    """For each matrix of frames, how many repeat an earlier one."""
    streams = [cal.Stream.from_array(each, 1) for each in runs]
    origins = first_showings([cal.Run(each, each) for each in streams])
    starts = np.cumsum([0, *map(len, runs)])
    return [np.sum(o < at + np.arange(len(o))) for o, at in zip(origins, starts, strict=False)]


@pytest.mark.parametrize(("rank", "offset"), [(1, 5), (3, 5), (12, 5), (12, 100)])
def test_alike_frames_are_no_repeats_but_those_that_differ_by_rounding_are(sim, rank, offset):
    loadings = 1 + sim.series(rank, 200)
    frames = (offset + sim.series(6000, rank, 0.9) @ loadings / rank**0.5).astype(np.float32)
    runs = np.split(frames, 6)
    runs.append(np.nextafter(runs[0], np.inf)[::-1])
    *new, again = repeats_among(runs)
    assert new == [0] * 6
    assert again > 900 or (rank, offset) != (12, 5)


def test_the_places_of_sparse_noise_are_not_held_out(sim):
    frames = np.eye(64).repeat(16, axis=1)[sim.rng.integers(64, size=600)]
    assert repeats_among([frames]) == [0]


@pytest.mark.parametrize("width", [10, 200])
def test_a_short_shared_clip_hardly_moves_the_penalties(sim, width):
    x = np.array([sim.series(100, width) for _ in range(4)])
    x[2, 50:52] = x[0, 20:22]
    y = x @ sim.series(width, 200) * 0.5 / width**0.5 + [sim.series(100, 200, 0.5) for _ in x]
    runs = [sim.run(*pair, kind="bold") for pair in zip(x, 1000 + y, strict=True)]
    together, apart = (
        cal.Encoder(cal.Raw(), cal.Lags(0, 0), repeats=repeats).fit(runs)
        for repeats in ("together", "apart")
    )
    same = together.alpha == apart.alpha
    assert same.mean() > 0.9
    weights = [model.weights(channels=same).values for model in (together, apart)]
    np.testing.assert_allclose(*weights, atol=1e-4)  # the clip is still fitted
