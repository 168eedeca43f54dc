"""The Gaussian readout, on simulated units that read a small network at known places."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
from budget import traced_peak
from numpy.testing import assert_allclose, assert_array_equal
from tiny_networks import convnet, hub_folder

import calcarine as cal
from encoding.features.maps import FeatureMap
from encoding.solvers.readout import engine

PLAIN, LAGS = cal.Cleaning(None, "shared", False), cal.Lags(0, 1)
PLACES = np.array([[1.5, 1.5], [5.5, 2.5], [2.5, 5.5]]) / 7
LAYER = FeatureMap("maps", 8, 7, 7)


@dataclass(frozen=True)
class Maps(cal.Raw):
    """Stands for a network, so that most tests need none."""

    needs_readout = True

    def shares_scale(self, stimulus):
        return True

    def maps(self, stimulus):
        return (LAYER,)


def gaussians(side, size=0.1):
    """(places, rows, columns)"""
    y, x = (np.indices((side, side))[:, None] + 0.5) / side - PLACES.T[::-1, :, None, None]
    return np.exp(-(x**2 + y**2) / (2 * size**2))


def simulated(seed, samples=120):
    """Three units that follow their places by one sample, and a constant one."""
    rng, tuning = np.random.default_rng(seed), np.random.default_rng(99).normal(size=(3, 8))
    maps = rng.normal(5, 3, (samples, 8, 7, 7))
    drive = np.einsum("tcij,uc,uij->tu", maps - 5, tuning, gaussians(7))
    y = np.c_[np.roll(drive, 1, axis=0) + 10 + rng.normal(0, 4, drive.shape), np.ones(samples)]
    return cal.Run(stream(maps.reshape(samples, -1).astype(np.float32)), stream(y))


def stream(values):
    return cal.Stream.from_array(np.asarray(values), 1)


*TRAIN, TEST = map(simulated, range(4))


def encoder(regressor=None):
    return cal.Encoder(Maps(), LAGS, regressor, cleaning=PLAIN)


@pytest.fixture(scope="module")
def model():
    return encoder().fit(TRAIN)


def test_each_unit_finds_its_place_and_is_predicted_better_than_by_ridge(model):
    fields = cal.receptive_fields(model)
    assert_allclose(np.c_[fields.x, fields.y][:3], PLACES, atol=0.02)
    assert_array_equal(fields.size, [0.1, 0.1, 0.1, np.nan])
    assert_array_equal(fields.lag, [1, 1, 1, np.nan])
    ridge = encoder(cal.RidgeCV()).fit(TRAIN).score(TEST).r2[:3]
    assert (model.score(TEST).r2[:3] > ridge + 0.2).all()
    assert model.unfitted == {3: "constant"} and model.fresh_regressor() == cal.GaussianReadout()


def test_a_unit_is_a_ridge_fit_to_its_pooled_features(model):
    from sklearn.linear_model import Ridge

    group = next(each for each in model.solution.regressor.groups if 0 in each.targets)
    pooled = [
        (run.stimulus.read().reshape(-1, 8, 49) @ group.poolings[0][0]).reshape(120, -1)
        for run in [*TRAIN, TEST]
    ]
    scale = np.sqrt(np.concatenate(pooled[:3]).var(axis=0).mean())
    rows = [np.c_[z, np.r_[z.mean(axis=0, keepdims=True), z[:-1]]] / scale for z in pooled]
    y = np.concatenate([run.response.read()[:, 0] for run in TRAIN])
    expected = Ridge(model.alpha[0]).fit(np.concatenate(rows[:3]), y).predict(rows[3])
    assert_allclose(model.predict(TEST).read()[1:, 0], expected[1:], atol=0.02)


def test_its_weights_give_its_predictions(model):
    weights, x = model.weights().values[..., :3], TEST.stimulus.read()
    rest = model.predict(TEST).read()[1:, :3] - x[1:] @ weights[0] - x[:-1] @ weights[1]
    assert rest.std(axis=0).max() < 1e-3
    assert_allclose(model.weights(channels=[2, 0]).values, weights[..., [2, 0]], atol=1e-6)


def test_it_finds_nothing_in_noise():
    rng = np.random.default_rng(0)
    *train, test = (cal.Run(r.stimulus, stream(rng.normal(size=(120, 20)))) for r in [*TRAIN, TEST])
    noise = encoder().fit(train)
    assert abs(noise.score(test).r.mean()) < 0.05 and noise.cv_r2.mean() < 0.01


def test_a_lone_channel_of_noise_is_seldom_given_a_field():
    maps, noises = simulated(0, 40).stimulus, np.random.default_rng(0).normal(size=(8, 40, 1))
    fits = [encoder().fit(cal.Run(maps, stream(noise))) for noise in noises]
    assert np.isfinite([cal.receptive_fields(fit).size for fit in fits]).sum() <= 1


def test_a_small_budget_and_small_steps_change_nothing(model, monkeypatch):
    monkeypatch.setattr(engine, "_WEIGHTS_A_STEP", 2 * 784)
    runs = [cal.Run(r.stimulus, stream(np.tile(r.response.read(), 3))) for r in TRAIN]
    roomy, found = encoder().plan(runs), []
    budget = roomy.memory - roomy.disk // 2
    assert encoder().plan(runs, memory=budget).spills and "finding fields" in str(roomy)
    assert traced_peak(lambda: found.append(encoder().fit(runs, memory=budget))) < budget
    assert len(found[0].solution.regressor.groups) == 6
    assert_allclose(found[0].predict(TEST).read()[:, 8:], model.predict(TEST), atol=0.01)
    with pytest.raises(cal.OutOfMemoryError, match="regressor=RidgeCV"):
        encoder().plan(runs, memory="20MB")


def test_another_device_gives_the_same(model, other_device):
    other = encoder().fit(TRAIN, device=other_device)
    assert_allclose(other.predict(TEST, device=other_device), model.predict(TEST), atol=0.05)


def test_a_saved_model_predicts_and_takes_more_runs_as_a_fresh_fit_would(model, tmp_path):
    encoder().fit(TRAIN[:2]).save(tmp_path / "two")
    updated = cal.load(tmp_path / "two", features={"features": Maps}).update(TRAIN[2])
    updated.save(tmp_path / "three", updatable=False)
    loaded = cal.load(tmp_path / "three", features={"features": Maps})
    assert_allclose(loaded.predict(TEST), model.predict(TEST), atol=0.01)
    assert_allclose(loaded.weights().values, model.weights().values, atol=1e-3)


def test_a_checkpoint_keeps_the_search(model, tmp_path, monkeypatch):
    def stop(stage, done, total):
        if stage == "Fitting":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        encoder().fit(TRAIN, checkpoint=tmp_path, progress=stop)
    monkeypatch.delattr("encoding.solvers.readout.search._reduced")
    resumed = encoder().fit(TRAIN, checkpoint=tmp_path)
    assert_allclose(resumed.predict(TEST), model.predict(TEST), atol=1e-3)


def test_each_unit_weighs_the_spaces_and_may_lack_a_run():
    def with_speed(run, absent=False):
        speed, y = (
            np.random.default_rng(len(made)).normal(size=(120, 1)),
            run.response.read()[:, :2],
        )
        y = y + speed * [0, 30] + [np.nan if absent else 0, 0]
        made.append(cal.Run({"maps": run.stimulus, "speed": stream(speed)}, stream(y)))

    made = []
    for run in [*TRAIN, TEST]:
        with_speed(run, absent=run is TRAIN[0])
    both = cal.Encoder({"maps": Maps(), "speed": cal.Raw()}, LAGS, cleaning=PLAIN).fit(made[:3])
    parts = both.score(made[3]).r2_by_space
    assert parts["maps"][0] > 0.7 > 0.05 > parts["speed"][0] and parts["speed"][1] > 0.6
    assert both.weights("speed").values[0, 0, 1] == pytest.approx(30, abs=1.5)


@pytest.mark.parametrize(
    "settings",
    [
        {"cleaning": cal.Cleaning(60, "run", True)},
        {"cleaning": PLAIN, "standardize": False},
        {"cleaning": PLAIN, "nonlinearity": True},
    ],
    ids=["drift", "unscaled", "nonlinearity"],
)
def test_fields_are_found_under_other_settings_and_on_part_of_the_samples(settings, monkeypatch):
    monkeypatch.setattr("encoding.solvers.readout.search.MOST_SAMPLES", 192)
    runs = [cal.Run(run.stimulus, stream(run.response.read()[:, 0:1])) for run in [*TRAIN, TEST]]
    other = cal.Encoder(Maps(), LAGS, **settings).fit(runs[:3])
    fields = cal.receptive_fields(other)
    assert_allclose([fields.x[0], fields.y[0]], PLACES[0], atol=0.02)
    assert other.score(runs[3]).r2[0] > 0.7


def test_blank_maps_predict_the_mean_and_a_few_samples_can_be_fitted():
    blank = [cal.Run(stream(np.ones((120, 392))), run.response) for run in TRAIN]
    mean = np.mean([run.response.read()[:, :3] for run in TRAIN], axis=(0, 1))
    assert_allclose(encoder().fit(blank).predict(TEST).read()[5, :3], mean, rtol=1e-4)
    assert np.isfinite(encoder().fit(simulated(0, 12)).predict(TEST).read()[:, :3]).all()


def test_statistics_decoders_and_the_report_take_it(model, tmp_path):
    assert cal.permutation_test(model, TEST, block=5).p[:3].max() < 0.01
    found = cal.Decoder(model).fit(TRAIN).identify(TEST)
    assert found.accuracy > 5 * found.chance
    cal.report(model, [TEST], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "field_size" in page and "no weights to show" not in page


def network_runs(network, layer, side):
    """Units that read a layer's first channels at the `PLACES`."""
    rng, runs = np.random.default_rng(0), []
    for frames in rng.integers(256, size=(3, 80, 32, 32, 3), dtype=np.uint8):
        maps = cal.Network(network, layer, grid=side)(stream(frames)).read()
        y = np.einsum("tcij,uij->tu", maps.reshape(80, -1, side, side)[:, :2], gaussians(side))
        runs.append(cal.Run(stream(frames), stream(y + rng.normal(size=y.shape) * y.std(0) / 5)))
    return runs


def test_it_is_a_networks_default_unless_the_field_is_given_or_there_is_no_map():
    runs = network_runs(convnet(), "late", 8)

    def solver(*layers, regressor=None, **settings):
        space = cal.Network(convnet(), layers, **settings)
        return cal.Encoder(space, cal.Lags(0, 0), regressor).plan(runs).solver

    assert solver("late", "head") == solver("late", grid=2) == "readout"
    assert "readout" not in [
        *(solver("late", field=(0.5, 0.5, 0.3)), solver("late", grid=1), solver("head")),
        solver("late", regressor=cal.RidgeCV()),
    ]
    bands = cal.Encoder(cal.Network(convnet(), ["late", "head"]).bands(), cal.Lags(0, 0))
    assert cal.cross_validate(bands, runs).r.min() > 0.85
    fields = cal.receptive_fields(bands.fit(runs), "late")
    assert_allclose(np.c_[fields.x, fields.y], PLACES, atol=0.15)


def test_it_runs_on_a_cluster():
    from distributed import Client, LocalCluster

    *runs, test = network_runs(convnet(), "late", 8)
    recipe = cal.Encoder(cal.Network(convnet(), "late"), cal.Lags(0, 0))
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster, Client(cluster):
        shared = recipe.fit(runs)
        ran = {name.strip("_") for name in cluster.scheduler.task_prefixes}
    assert {"find_fields", "weights"} <= ran
    assert_allclose(shared.predict(test), recipe.fit(runs).predict(test), atol=1e-3)


def test_a_study_gets_it_by_default_and_one_that_was_fitted_by_ridge_carries_on(tmp_path):
    hub_folder(tmp_path / "net")
    runs, study = network_runs(tmp_path / "net", "stages.0", 8), tmp_path / "study.toml"

    def write(number):
        np.save(tmp_path / f"x{number}.npy", runs[number].stimulus)
        np.save(tmp_path / f"y{number}.npy", runs[number].response)

    text = """lags = [0, 0]
    held_out = [0]
    stimulus = { path = "x{run}.npy", rate = 1 }
    response = { path = "y{run}.npy", rate = 1 }
    features.network = { network = "net", layers = "stages.0" }
    """
    write(0), write(1)
    study.write_text(text + "output = 'new'")
    assert cal.fit_study(study).model.solution.solver == "GaussianReadout"
    study.write_text(text + "regressor = 'ridge'")
    summary = json.dumps(cal.fit_study(study).summary["settings"])
    write(2), study.write_text(text)
    model = cal.update_study(study).model
    assert "RidgeCV" in summary and len(model.runs) == 2 and not model.solution.fields
