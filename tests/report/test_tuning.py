import numpy as np
import pytest
from report_fits import fitted, following, stream
from sklearn.neighbors import KNeighborsRegressor

import calcarine as cal
from calcarine.reports import tuning
from calcarine.reports.filters import linear_filters


def fit(runs, last, features=None, **options):
    return cal.Encoder(features or cal.Raw(), cal.Lags(0, last), **options).fit(runs)


def test_named_features_get_lags_and_bars_however_many_are_read_at_a_time(written, monkeypatch):
    monkeypatch.setattr(tuning, "_BYTES_AT_A_TIME", 1000)
    names = [f"word {number}" for number in range(20)]
    model, run = fitted(cal.Columns(5, {}), names)
    weights = model.weights().values * model.solution.scales[0][:, None]
    lines, bars = written(model, run)["tuning"][0]["panels"].values()
    assert lines["x"] == [0, 1, 2]
    for channel in range(5):
        own = weights[..., channel]
        shown = [names.index(lines["labels"][at]) for at in lines["picks"][channel]]
        assert shown == sorted(np.argsort(-np.abs(own).max(axis=0))[:8])
        np.testing.assert_allclose(lines["values"][channel], own[:, shown].T, rtol=1e-4)
        assert bars["values"][channel].max() == pytest.approx(own.max(), rel=1e-4)
        assert bars["labels"][bars["picks"][channel, 0]] == names[own.max(axis=0).argmax()]


@pytest.mark.parametrize("planes", [(), (3,)])
def test_pixels_get_frames_the_right_way_up(written, planes):
    weights = np.zeros((7, 4, 5, *planes, 1))
    weights[(3, 0, 4, *(n - 1 for n in planes))] = -2
    model = fit(following(weights, length=400), 6)
    panel = written(model)["tuning"][0]["panels"]["Receptive field"]
    (images,) = panel["values"]
    item, row, column = np.unravel_index(images.argmin(), images.shape)
    assert (row, column) == (0, 4) and panel["aspect"] == 1.25
    assert panel["labels"][panel["picks"][0, item]] == "plane 2, " * len(planes) + "lag 3 s"


def test_motion_energy_gets_its_place_direction_and_frequencies(written):
    bank = cal.MotionEnergy(spatial_frequencies=[0, 2, 8])
    columns = bank(stream(np.zeros((20, 32, 32), np.float32), 15)).channels
    table = columns.table
    liked = table.eval("x > 0.6 and y < 0.4 and direction == 90 and frequency == 8")
    liked &= table.temporal_frequency == table.temporal_frequency.max()
    weights = np.stack([0 * liked, 1.0 * liked])[..., None]
    model = fit(following(weights, None, columns, length=600, noise=0.1), 1)
    panels = written(model)["tuning"][0]["panels"]
    field = panels["Receptive field"]["values"][0, 0]
    down, across = np.unravel_index(field.argmax(), field.shape) / np.array(field.shape)
    assert down < 0.4 and across > 0.6
    peaks = {name: p["x"][p["values"].argmax()] for name, p in panels.items() if "x" in p}
    assert list(peaks.values()) == [90, 8, table.temporal_frequency.max(), 1]


def test_banded_fits_have_tuning_and_a_penalty_for_each_space(written):
    runs = following(np.array([[[2.0], [0], [0]]]))
    spaces = {"used": cal.Function(lambda x: x[:, :1]), "idle": cal.Function(lambda x: x[:, 1:])}
    model = fit(runs[:2], 0, spaces, regressor=cal.BandedRidgeCV())
    found = written(model, runs[2])
    used, idle = (group["panels"]["Features"]["values"] for group in found["tuning"])
    assert used[0, 0] == pytest.approx(2, abs=0.3) and np.abs(idle).max() < 0.2
    assert found["maps"]["penalty_idle"] == pytest.approx(model.band_alphas["idle"], rel=1e-4)
    assert found["maps"]["r2_used"] > 0.6 > 0.05 > found["maps"]["r2_idle"]


@pytest.mark.parametrize("kernel", ["linear", "polynomial", "rbf", "tanh"])
def test_a_kernel_fit_shows_its_slope_at_the_mean_stimulus(kernel):
    runs = following(np.random.default_rng(0).standard_normal((2, 3, 3)), runs=2, length=60)
    runs = [
        cal.Run(
            stream(np.asarray(r.stimulus) * [1, 5, 0.2] + 1),
            stream(np.asarray(r.response) * [0, 1, 1]),
        )
        for r in runs
    ]
    model = fit(runs, 1, regressor=cal.KernelRidgeCV(kernel=kernel))
    (slopes,) = linear_filters(model, np.array([2]), {})
    shown = np.concatenate([run.stimulus for run in runs])
    for feature, step in enumerate(0.02 * np.diag(shown.std(axis=0))):
        probes = np.tile(shown.mean(axis=0), (2, 4, 1))
        probes[:, 1] += [step, -step]
        high, low = (np.asarray(model.predict(stream(each)))[1:3, 2] for each in probes)
        np.testing.assert_allclose(slopes[0, :, feature], (high - low) / 0.04, atol=0.01)


@pytest.mark.parametrize(
    "regressor",
    [cal.BoostedVolterra(order=2, max_rounds=1), cal.KernelRidgeCV(kernel="polynomial", degree=2)],
)
def test_a_cell_with_no_linear_field_shows_its_second_order_one(written, regressor):
    field, runs = np.zeros((2, 10, 1)), []
    field[1, 3], field[0, 6] = 1, 1
    for run in following(field, noise=0.1, runs=2, length=300):
        runs.append(cal.Run(run.stimulus, stream(np.asarray(run.response) ** 2)))
    _, second = written(fit(runs, 1, regressor=regressor))["tuning"]
    image = second["panels"]["Receptive field"]["values"][0, 0]
    np.testing.assert_allclose(image, field[..., 0] / 2**0.5, atol=0.15)
    assert second["effects"] == ["excites"]


def test_a_learned_kernel_shows_its_leading_direction(written):
    field, runs = np.zeros((2, 10, 1)), []
    field[1, 3], field[0, 6] = 1, 1
    for run in following(field, noise=0.1, runs=3, length=150):
        runs.append(cal.Run(run.stimulus, stream(np.abs(run.response))))
    _, leading = written(fit(runs, 1, regressor=cal.KernelRidgeCV()))["tuning"]
    image = leading["panels"]["Receptive field"]["values"][0, 0]
    np.testing.assert_allclose(np.abs(image), field[..., 0] / 2**0.5, atol=0.15)


def test_any_other_regressor_has_scores_and_responses(written):
    runs = following(np.ones((1, 2, 2)))
    found = written(fit(runs[:2], 0, regressor=KNeighborsRegressor()), runs[2])
    assert found["maps"]["r"].min() > 0.6 and found["traces"]["predicted"].shape == (2, 120)
    assert not found["tuning"] and "has no weights to show" in found["said"]
