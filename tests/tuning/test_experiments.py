"""Each cell is a function with planted tuning, made a Model by fitting it to its own output."""

import io

import numpy as np
import pytest
from scipy import ndimage
from sklearn.kernel_ridge import KernelRidge

import calcarine as cal
from streams.frames import lab

SIZE, RATE = 24, 30
ROW, COLUMN = 10, 13
Y, X = np.indices((SIZE, SIZE))
X, Y = X - COLUMN, ROW - Y
R, THETA = np.hypot(X, Y), np.arctan2(Y, X)
BLOB = np.exp(-(R**2) / (2 * 3.0**2))


def movie(frames=200, colour=True, seed=0, size=SIZE):
    noise = np.random.default_rng(seed).normal(size=(frames, size, size, 3))
    values = np.clip(128 + 40 * noise, 0, 255).astype(np.uint8)
    return cal.Stream.from_array(values if colour else values[..., 0], RATE)


def model_of(cell, colour=True):
    def features(frames):
        return np.asarray(cell(frames), np.float64)[:, None]

    stimulus = movie(colour=colour)
    response = cal.Stream.from_array(features(np.asarray(stimulus)), RATE)
    return cal.Encoder(features, regressor=cal.RidgeCV([1e-6])).fit(cal.Run(stimulus, response))


def linear(frames, weights):
    return np.tensordot(frames - 128.0, weights, weights.ndim)


def along_hue(frames, hue, weights):
    axis = [0, np.cos(np.radians(hue)), np.sin(np.radians(hue))]
    return np.tensordot(lab(frames) @ axis, weights, 2)


def energy(phase):
    wave = np.exp(1j * phase - R**2 / (2 * 4.5**2))
    return lambda frames: np.abs(linear(frames, wave - BLOB * wave.sum() / BLOB.sum()))


def apart(first, second):
    return abs((first - second + 180) % 360 - 180)


@pytest.mark.parametrize("hue", [3, 140, 262])
def test_hue_and_field(hue):
    tuning = cal.probe(model_of(lambda f: along_hue(f, hue, BLOB)), 0, experiments=["colour"])
    assert apart(tuning.colour.hue, hue) < 3 and tuning.colour.strength > 0.9
    assert (tuning.field.row, tuning.field.column) == pytest.approx((ROW, COLUMN), abs=0.5)
    assert 3 < tuning.field.radius < 7 and tuning.shape is None
    shown = lab(tuning.colour.colours[None, None])[0, 0]
    assert np.ptp(shown[:, 0]) < 0.01 and np.ptp(np.hypot(shown[:, 1], shown[:, 2])) < 0.01


@pytest.mark.parametrize("surround", [0, 0.5, 1])
def test_constancy_is_the_weight_of_the_surround(surround):
    centre, ring = R < 2.5, R > 7
    weights = centre / centre.sum() - surround * ring / ring.sum()
    tuning = cal.probe(model_of(lambda f: along_hue(f, 40, weights)), 0, experiments="constancy")
    assert tuning.constancy.index == pytest.approx(surround, abs=0.1)


def edge_cell(curvature, angle):
    """It sums the light just inside an arc, less the light just outside."""
    cos, sin = np.cos(np.radians(angle)), np.sin(np.radians(angle))
    along, across = X * cos + Y * sin, Y * cos - X * sin
    distance, length = along, across
    if curvature:
        ahead = np.sign(curvature) * along + 1 / abs(curvature)
        distance = np.sign(curvature) * (np.hypot(ahead, across) - 1 / abs(curvature))
        length = np.arctan2(across, ahead) / curvature
    weights = -distance * np.exp(-(distance**2) / (2 * 1.2**2) - (length / 7) ** 4)
    return lambda frames: np.maximum(linear(frames, weights), 0)


@pytest.mark.parametrize(("curvature", "angle"), [(1 / 6, 60), (0, 180), (-1 / 6, 290)])
def test_curvature_and_angular_position(curvature, angle):
    cell = edge_cell(curvature, angle)
    # Dimming is of no use to it, so that the shapes are light and their inside is not in doubt.
    model = model_of(lambda frames: cell(np.maximum(frames, 128)), colour=False)
    tuning = cal.probe(model, 0, experiments=["shape"])
    assert apart(tuning.shape.angle, angle) < 10
    assert tuning.shape.curvature / tuning.field.radius == pytest.approx(curvature, abs=0.07)


@pytest.mark.parametrize(
    ("kind", "phase", "form"),
    [
        ("cartesian", 1.2 * R * np.cos(THETA - np.radians(30)), 30),
        ("polar", 1.2 * R, 0),
        ("polar", 0.8 * R + 4 * THETA, 4),
        ("hyperbolic", 1.4 * np.sqrt(np.abs(2 * X * Y)), 0),
    ],
)
def test_gratings(kind, phase, form):
    gratings = cal.probe(model_of(energy(phase), False), 0, experiments=["gratings"]).gratings
    assert gratings.preferred == kind and (gratings.index < 0) == (kind == "cartesian")
    assert gratings.table.loc[0, ["kind", "form"]].tolist() == [kind, form]


@pytest.mark.parametrize("rectify", [np.abs, np.positive])
def test_a_cell_that_only_sums_has_no_preference(rectify):
    def cell(frames):
        return np.tensordot(rectify(frames @ np.full(3, 1 / 3) - 128), BLOB, 2)

    tuning = cal.probe(model_of(cell), 0, experiments=["constancy", "shape", "gratings"])
    summary = tuning.summary()
    assert np.isnan([summary[key] for key in ("hue", "constancy", "curvature", "angle")]).all()
    assert summary["grating"] is None and abs(summary["non_cartesian"]) < 0.1


def test_the_best_stimulus_is_the_filter_within_range_and_contrast():
    weights = BLOB * np.cos(0.7 * X + 0.3 * Y + 1)
    model = model_of(lambda frames: np.maximum(linear(frames, weights), 0) ** 2, colour=False)
    tuning = cal.probe(model, 0, experiments=["best_stimulus"], contrast=0.5)
    best, field = tuning.best_stimulus, tuning.field
    pattern = best.frame - tuning.screen.background * 255
    assert best.frame.dtype == np.uint8 and best.frame.shape == (SIZE, SIZE)
    assert np.corrcoef(pattern.ravel(), weights.ravel())[0, 1] > 0.97
    assert np.sqrt(np.sum(pattern**2) / np.pi) / (1.3 * field.radius) == pytest.approx(20, rel=0.05)
    shown = cal.Stream.from_array(best.frame[None], RATE)
    assert np.asarray(model.predict(shown))[0, 0] == pytest.approx(best.response, rel=1e-4)


@pytest.fixture(scope="module")
def fitted():
    """Ridge on noisy responses: a transient red cell, a sustained blue one, and a silent one."""
    stimulus, rng = movie(4000, size=6), np.random.default_rng(1)
    spot = np.exp(-((np.indices((6, 6)).T - (2, 3)) ** 2).sum(axis=2).T / 2)[..., None]
    frames, responses = np.asarray(stimulus), np.zeros((4000, 3))
    for at, (colour, course) in enumerate(
        [([1, -1, 0], [0, 0, 1, -0.6, -0.4]), ([0, -1, 1], [0, 1, 0.5])]
    ):
        drive = np.convolve(linear(frames, spot * colour), course)[:4000]
        responses[:, at] = drive / drive.std() + 0.3 * rng.normal(size=4000)
    response = cal.Stream.from_array(responses, RATE, channels=["red", "blue", "mute"])
    run = cal.Run(stimulus, response)
    return cal.Encoder(cal.Raw(), lags=cal.Lags(1 / RATE, 4 / RATE)).fit(run), run


def test_lags_best_frames_and_the_figure(fitted):
    model, run = fitted
    red, blue = cal.probe(model, ["red", 1], [run.stimulus[:2000], run.stimulus[2000:]], top=5)
    assert [round(t * RATE) for t in (red.peak_lag, red.delay, blue.peak_lag, blue.delay)] == [
        2,
        2,
        1,
        2,
    ]
    assert apart(red.colour.hue, 20) < 25 and apart(blue.colour.hue, 305) < 25
    assert (red.field.row, red.field.column) == pytest.approx((2, 3), abs=0.3)
    best, predicted = red.best_frames, np.asarray(model.predict(run))[:, 0]
    frames = 2000 * best.stimulus + best.index
    assert frames[0] == predicted.argmax() - 2 and len(frames) == 5
    np.testing.assert_allclose(best.responses, predicted[frames + 2], rtol=1e-4)
    np.testing.assert_array_equal(best.frames, np.asarray(run.stimulus)[frames])
    figure = red.plot()
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    titles = [ax.get_title("left") for ax in figure.axes if ax.get_title("left")]
    assert len(titles) == 7 and f"hue {red.colour.hue:.0f}°" in titles[1]


def test_what_cannot_be_probed(fitted):
    model, run = fitted
    with pytest.raises(cal.InputError, match="'mute' was not fitted, as it is constant"):
        cal.probe(model, "mute")
    with pytest.raises(cal.InputError, match="'mute' was not fitted"):
        cal.probe(model, model.channels.table["name"])
    with pytest.raises(cal.InputError, match="has 3 channels"):
        cal.probe(model, 3)
    with pytest.raises(cal.InputError, match="no experiment 'motion'"):
        cal.probe(model, 0, experiments=["motion"])
    with pytest.raises(cal.InputError, match="fitted on frames"):
        cal.probe(cal.Encoder(cal.Raw()).fit(cal.Run(run.response, run.response)), 0)


def test_a_slow_response_to_a_fast_movie_beside_events(cache):
    frames = np.random.default_rng(0).uniform(0, 100, (1600, 8, 8)).astype(np.float32)
    stimulus = cal.Stream.from_array(frames, 4)
    slow = np.asarray(cal.resample(stimulus, 1))
    response = np.roll(slow[:, 1:4, 4:7].mean(axis=(1, 2)), 4)[:, None]
    events = cal.EventTable(np.arange(5, 390, 17))
    run = cal.Run({"pixels": stimulus, "cue": events}, cal.Stream.from_array(response, 1))
    model = cal.Encoder({"pixels": cal.Pixels(), "cue": cal.Events()}, cal.Lags(3, 5)).fit(run)
    before = set(cache.rglob("*.npy"))
    tuning = cal.probe(model, 0, experiments=[])
    assert (tuning.field.row, tuning.field.column, tuning.peak_lag) == pytest.approx(
        (2, 5, 4), abs=0.1
    )
    assert set(cache.rglob("*.npy")) == before


def test_a_constant_prediction_has_no_lag_or_field():
    noise = cal.Stream.from_array(np.random.default_rng(0).normal(size=(200, 1)), RATE)
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 0.05), cal.BoostedVolterra(order=1))
    tuning = cal.probe(encoder.fit(cal.Run(movie(size=6), noise)), 0, experiments=[])
    assert np.isnan([tuning.summary()[key] for key in ("peak_lag", "row", "radius")]).all()


def test_a_kernel_model_of_an_energy_cell():
    noise = np.random.default_rng(0).normal(size=(1200, 8, 8))
    frames = ndimage.gaussian_filter(noise, (0, 0.6, 0.6), mode="wrap")
    rows, columns = np.indices((8, 8)) - 3.5
    wave = np.exp(1.4j * rows - (rows**2 + columns**2) / 8)
    response = np.abs(np.tensordot(frames, wave, 2))[:, None] ** 2
    run = cal.Run(cal.Stream.from_array(frames, 1), cal.Stream.from_array(response, 1))
    regressor = KernelRidge(alpha=0.01, kernel="poly", degree=2)
    tuning = cal.probe(cal.Encoder(cal.Raw(), cal.Lags(0, 0), regressor).fit(run), 0)
    assert tuning.gratings.table.loc[0, ["kind", "form"]].tolist() == ["cartesian", 90]
    assert tuning.colour is None and len(tuning.plot().axes) > 4
