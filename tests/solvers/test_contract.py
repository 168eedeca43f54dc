"""Every regressor meets one contract, a user's own too. The data are simulated."""

import os
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import dask.array
import numpy as np
import pytest
from sklearn.linear_model import Lasso, Ridge
from sklearn.neighbors import KNeighborsRegressor
from toy_regressor import Clipped, FixedRidge, Line

import calcarine as cal
from streams.storage.records import decode, encode

LAGS, PLAIN = cal.Lags(1, 2), cal.Cleaning(None, "shared", False)


@pytest.fixture(scope="module")
def runs():
    """The last of 21 channels is constant."""
    rng, made = np.random.default_rng(0), []
    weights = rng.standard_normal((5, 21))
    for _ in range(4):
        x = rng.standard_normal((80, 5))
        y = np.roll(x, 1, axis=0) @ weights + 3 + 0.5 * rng.standard_normal((80, 21))
        y[:, -1] = 1
        made.append(cal.Run(cal.Stream.from_array(x, 1), cal.Stream.from_array(y, 1)))
    return made


def encoder(regressor, space=None):
    return cal.Encoder(space or cal.Raw(), LAGS, regressor, cleaning=PLAIN)


@pytest.mark.parametrize(
    ("regressor", "penalised"),
    [
        (cal.RidgeCV([1, 10]), True),
        (cal.KernelRidgeCV("polynomial", degree=2, n_centers=70), True),
        (cal.BoostedVolterra(1, max_rounds=2, n_units=4), False),
        (Lasso(0.01, max_iter=500), False),
    ],
    ids=lambda each: type(each).__name__,
)
def test_each_is_planned_and_a_saved_model_keeps_its_settings(runs, tmp_path, regressor, penalised):
    assert "240 samples in 3 runs x 10 columns x 21 targets" in str(
        encoder(regressor).plan(runs[:3])
    )
    with pytest.raises(cal.OutOfMemoryError, match="pass memory="):
        encoder(regressor).plan(runs[:3], memory="20kB")
    encoder(regressor).fit(runs[:3]).save(tmp_path / "model")
    model = cal.load(tmp_path / "model")
    fresh = model.fresh_regressor()
    assert type(fresh) is type(regressor) and fresh.get_params() == regressor.get_params()
    assert model.unfitted == {20: "constant"} and model.score(runs[3]).r[:20].min() > 0.7
    if penalised:
        assert np.isfinite(model.alpha).tolist() == np.isfinite(model.cv_r2).tolist()
        assert np.isfinite(model.alpha).sum() == 20
    else:
        with pytest.raises(cal.InputError, match="keeps no penalties"):
            _ = model.alpha


def test_a_decoder_refits_its_model_s_own_regressor(runs, tmp_path):
    encoder(Lasso(0.3)).fit(runs[:3]).save(tmp_path / "model")
    model = cal.load(tmp_path / "model")
    own, told, other = (
        cal.Decoder(model, regressor=each).fit(runs[:3]).whitener
        for each in (None, Lasso(0.3), cal.RidgeCV())
    )
    assert np.array_equal(own, told) and not np.allclose(own, other, atol=0.01)


def test_an_estimator_that_is_not_plain_data_is_refused_when_saved(runs, tmp_path):
    model = encoder(KNeighborsRegressor(3)).fit(runs[:3])
    assert model.regressor.n_neighbors == 3
    with pytest.raises(cal.InputError, match="KNeighborsRegressor cannot be stored"):
        model.save(tmp_path / "model")


@pytest.fixture(scope="module")
def own(runs):
    return encoder(FixedRidge(2.0), Clipped(0.9)).fit(runs[:3])


def test_a_user_s_regressor_and_space_fit_as_scikit_learn_does(runs, own):
    expected = encoder(Ridge(2.0), Clipped(0.9)).fit(runs[:3]).weights().values
    np.testing.assert_allclose(own.weights().values, expected, atol=0.01)
    assert "summing products" in str(encoder(FixedRidge()).plan(runs))
    assert cal.cross_validate(encoder(FixedRidge()), runs).r[:20].min() > 0.7


def test_they_load_in_a_fresh_process_given_their_classes(runs, own, tmp_path):
    own.save(tmp_path / "model")
    np.savez(tmp_path / "data", x=runs[3].stimulus, y=own.predict(runs[3]))
    with pytest.raises(cal.InputError, match="your own Clipped, whose code is never saved"):
        cal.load(tmp_path / "model")
    script = """
import dask.array
import numpy as np, calcarine as cal
from toy_regressor import Clipped, FixedRidge, Line
model = cal.load("model", features={"features": Clipped}, regressor=FixedRidge)
data = np.load("data.npz")
np.testing.assert_array_equal(model.predict(cal.Stream.from_array(data["x"], 1)), data["y"])
assert model.fresh_regressor() == FixedRidge(2.0)
"""
    paths = os.pathsep.join(str(Path(__file__).parents[up]) for up in (1, 2))
    environment = os.environ | {"PYTHONPATH": paths}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)


def test_they_decode_and_appear_in_a_report(runs, own, tmp_path):
    decoder = cal.Decoder(own).fit(runs[:3])
    found = decoder.identify(runs[3])
    assert found.accuracy > 0.8 > 0.02 > found.chance
    decoder.save(tmp_path / "decoder")
    loaded = cal.load_decoder(tmp_path / "decoder", classes=[Clipped, FixedRidge])
    np.testing.assert_array_equal(loaded.identify(runs[3]).rank, found.rank)
    cal.report(own, runs[3:], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "FixedRidge" in page and "Clipped(share=0.9" in page and "no weights to show" not in page


def test_a_user_s_steps_resume_from_a_checkpoint_unless_a_setting_changed(runs, tmp_path):
    def steps_done(alpha):
        done = []
        options = {"checkpoint": tmp_path, "progress": lambda *step: done.append(step)}
        encoder(FixedRidge(alpha)).fit(runs, **options)
        return sum(stage == "Summing products" and count > 0 for stage, count, _ in done)

    assert [steps_done(alpha) for alpha in (1.0, 1.0, 2.0)] == [4, 1, 4]


def test_a_user_s_steps_run_on_a_cluster(runs, own):
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster, Client(cluster):
        shared = encoder(FixedRidge(2.0), Clipped(0.9)).fit(runs[:3])
    assert os.getpid() not in shared.regressor.processes
    np.testing.assert_allclose(shared.weights().values, own.weights().values, atol=1e-9)


def gradient(design, run, weights):
    X, Y = design.whole_run(run)
    return X.T @ (Y - design.level - X @ weights)


class Descent(cal.Regressor):
    def __init__(self, **options):
        self.options = options

    def fit_design(self, design):
        weights = np.zeros((design.shape[1], len(design.level)))
        for _ in range(self.options["passes"]):
            steps = {f"run/{run}": (run, weights) for run in range(len(design.recordings))}
            parts = design.work.map("Descending", partial(gradient, design), steps)
            weights = weights + 0.5 * sum(map(np.asarray, parts)) / design.shape[0]
        return cal.PredictorFit.of(design, Penalised(weights.T, design.level, (), alpha=2.0))


@dataclass(frozen=True, slots=True)
class Penalised(Line):
    alpha: float


def test_a_step_that_is_mapped_again_is_run_again_in_a_checkpoint(runs):
    plain, kept = (
        encoder(Descent(passes=8)).fit(runs[:3], checkpoint=each) for each in (False, True)
    )
    assert np.nanmin(kept.score(runs[3]).r2) > 0.5
    np.testing.assert_allclose(kept.score(runs[3]).r2, plain.score(runs[3]).r2, atol=1e-6)


def test_options_slots_and_one_penalty_for_all_survive_saving(runs, tmp_path):
    encoder(Descent(passes=1)).fit(runs[:3]).save(tmp_path / "m")
    model = cal.load(tmp_path / "m", regressor=Descent)
    assert model.fresh_regressor().options == {"passes": 1}
    np.testing.assert_array_equal(model.alpha, [2] * 20 + [np.nan])


def test_large_arrays_of_a_users_class_load_as_arrays():
    data = encode(Line(np.eye(2), np.zeros(2), ()), lambda array: array, own=True)
    assert type(decode(data, dask.array.from_array, [Line]).weights) is np.ndarray


@pytest.mark.parametrize(
    ("regressor", "fitted"),
    [
        (FixedRidge(), False),
        (Ridge(), False),
        (None, True),
        (cal.KernelRidgeCV(), True),
        (cal.BoostedVolterra(1, max_rounds=2, n_units=4), True),
    ],
)
def test_a_channel_that_a_run_lacks_is_fitted_only_by_those_that_allow_it(runs, regressor, fitted):
    values = np.array(runs[0].response)
    values[:, 0] = np.nan
    lacking = cal.Run(runs[0].stimulus, cal.Stream.from_array(values, 1))
    r = encoder(regressor).fit([lacking, *runs[1:3]]).score(runs[3]).r
    assert np.isfinite(r[0]) == fitted and np.isfinite(r[1])


@pytest.mark.parametrize(
    ("regressor", "says"),
    [
        (Lasso(0.05, random_state=np.random.RandomState(0)), "not plain data"),
        (Ridge(np.arange(1.0, 21)), "noise is measured with ridge"),
        (cal.KernelRidgeCV(random_state=np.random.RandomState(0)), "not plain data"),
    ],
)
def test_a_regressor_that_cannot_be_made_again_still_decodes(
    runs, tmp_path, caplog, regressor, says
):
    encoder(regressor).fit(runs[:3]).save(tmp_path / "m")
    decoder = cal.Decoder(cal.load(tmp_path / "m"), among=[0, 1, 2]).fit(runs[:3])
    assert decoder.r.min() > 0.5 and says in caplog.text


def test_a_subclass_of_ridge_updates_with_the_penalties_that_it_was_fitted_with(runs, tmp_path):
    class Strong(cal.RidgeCV):
        def __init__(self, strengths):
            super().__init__(strengths)

    strengths = np.array([50.0])
    model = encoder(Strong(strengths)).fit(runs[:3])
    strengths *= 100
    model.save(tmp_path / "m")
    for each in (model, cal.load(tmp_path / "m")):
        np.testing.assert_allclose(each.update(runs[3]).alpha[:-1], 50)


def test_a_users_feature_space_reconstructs_a_movie():
    rng = np.random.default_rng(0)
    weights, runs = rng.standard_normal((192, 60)), []
    for frames in rng.integers(0, 255, (4, 80, 8, 8, 3), np.uint8):
        y = np.roll(frames.reshape(80, -1), 1, axis=0) @ weights / 50
        y += rng.standard_normal(y.shape)
        runs.append(cal.Run(cal.Stream.from_array(frames, 1), cal.Stream.from_array(y, 1)))
    model = cal.Encoder(Clipped(0.9), cal.Lags(1, 1), cleaning=PLAIN).fit(runs[:3])
    decoder = cal.Decoder(model).fit(runs[:3])
    seen = decoder.reconstruct(runs[3].response, cal.Prior([runs[3].stimulus]), top=1)
    assert np.mean(seen.clips[:, 0] == np.arange(len(seen.clips))) > 0.5  # chance is 1 in 80
