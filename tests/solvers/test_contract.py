"""Every regressor meets one contract, a user's own too. The data are simulated."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import Lasso, Ridge
from sklearn.neighbors import KNeighborsRegressor
from toy_regressor import Clipped, FixedRidge

import calcarine as cal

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
import numpy as np, calcarine as cal
from toy_regressor import Clipped, FixedRidge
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
