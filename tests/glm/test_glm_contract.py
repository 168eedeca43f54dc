"""PoissonGLM has what every regressor has. The data are simulated."""

import numpy as np
import pytest
from spiking_network import encoder

import calcarine as cal


def same(model, other, run, tolerance=1e-3):
    np.testing.assert_allclose(model.alpha, other.alpha, rtol=1e-5)
    for history in (False, True):
        np.testing.assert_allclose(
            *(m.predict(run, history=history) for m in (model, other)), tolerance
        )


def test_it_is_planned_within_a_budget_that_changes_nothing(runs):
    recipe = encoder(history=0.05)
    plan = recipe.plan(runs[:2], memory="2MB")
    assert plan.memory <= 2e6 and "10 lags on 8 raised cosines" in str(plan)
    same(recipe.fit(runs[:2], memory="1500kB"), recipe.fit(runs[:2]), runs[3])
    with pytest.raises(cal.OutOfMemoryError, match="couple fewer units"):
        encoder(coupling=0.05).plan(runs, memory="100kB")


def test_a_saved_model_predicts_scores_and_simulates_alike(coupled, runs, tmp_path):
    coupled.save(tmp_path / "model")
    loaded = cal.load(tmp_path / "model")
    same(loaded, coupled, runs[3], 0)
    assert loaded.fresh_regressor().get_params() == cal.PoissonGLM(coupling=0.05).get_params()
    assert cal.spike_filters(loaded).coupling.table.equals(
        cal.spike_filters(coupled).coupling.table
    )
    np.testing.assert_array_equal(
        *(m.simulate(runs[3].stimulus[:300], seed=0) for m in (loaded, coupled))
    )


def test_a_killed_fit_carries_on_from_its_checkpoint(runs, tmp_path):
    recipe, seen = encoder(alphas=[10], history=0.05), []

    def stop(stage, done, total):
        if stage == "Fitting units" and done == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        recipe.fit(runs[0], memory="1MB", checkpoint=tmp_path, progress=stop)
    model = recipe.fit(
        runs[0], memory="1MB", checkpoint=tmp_path, progress=lambda *s: seen.append(s)
    )
    assert next(done for stage, done, _ in seen if stage == "Fitting units") == 1
    same(model, recipe.fit(runs[0]), runs[3])


def test_a_cluster_s_workers_share_the_units(coupled, runs):
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster, Client(cluster):
        assert "4 of the 8 units" in str(encoder(coupling=0.05).plan(runs[:3]))
        shared = encoder(coupling=0.05).fit(runs[:3])
    same(shared, coupled, runs[3], 0.01)


@pytest.mark.parametrize(
    "settings",
    [{"coupling": 0.02}, {"history": 0.02, "link": "softplus", "noise": "negative_binomial"}],
)
def test_another_device_finds_the_same(network, other_device, settings):
    runs = [network.run(5, seed, day=seed % 2) for seed in range(3)]
    absent = np.array(runs[0].response, float)
    absent[:, 3] = np.nan
    runs[0] = cal.Run(
        runs[0].stimulus, cal.Stream.from_array(absent, 200), {"day": 0}, valid=np.arange(1000) > 9
    )
    here, there = (
        encoder(**settings).fit(runs[:2], device=device) for device in ("cpu", other_device)
    )
    np.testing.assert_allclose(
        there.score(runs[2], device=other_device).bits_per_spike,
        here.score(runs[2]).bits_per_spike,
        atol=1e-3,
    )


def test_it_decodes_from_the_stimulus_alone_and_appears_in_a_report(tmp_path):
    rng, runs = np.random.default_rng(0), []
    weights = 0.4 * rng.standard_normal((5, 30))
    for x in rng.standard_normal((4, 150, 5)):
        counts = cal.Stream.from_array(rng.poisson(np.exp(x @ weights + 1)), 10, kind="counts")
        runs.append(cal.Run(cal.Stream.from_array(x, 10), counts))
    model = cal.Encoder(cal.Raw(), cal.Lags(0, 0), cal.PoissonGLM(history=0.2)).fit(runs[:3])
    np.testing.assert_allclose(model.weights().values[0], weights, atol=0.15)
    found = cal.Decoder(model).fit(runs[:3]).identify(runs[3])
    assert found.accuracy > 0.6 > 0.02 > found.chance
    cal.report(model, runs[3:], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "per spike, with measured history" in page and "no weights to show" not in page


def test_study_files_fit_report_and_compare_it(runs, tmp_path):
    for number, run in enumerate(runs[:3]):
        np.save(tmp_path / f"x{number}.npy", run.stimulus[:4000])
        np.save(tmp_path / f"y{number}.npy", run.response[:4000])
    for name, more in (("a", ", coupling = 0.05"), ("b", "")):
        (tmp_path / f"{name}.toml").write_text(
            "held_out = { run = 2 }\nlags = [0, 0.015]\nfeatures.raw = {}\n"
            'stimulus = { path = "x{run}.npy", rate = 200 }\n'
            'response = { path = "y{run}.npy", rate = 200 }\n'
            f'regressor = {{ kind = "poisson_glm"{more} }}'
        )
    a, b = (cal.fit_study(tmp_path / f"{name}.toml") for name in "ab")
    assert "measured spike history" in str(a.summary["findings"]) and not b.summary["findings"]
    page = a.report.read_text("utf-8")
    assert "Goodness of fit" in page and "Spike history and coupling" in page
    found = cal.compare_studies(tmp_path / "b.toml", tmp_path / "a.toml", metric="bits_per_spike")
    np.testing.assert_allclose(found.maps["b"], a.maps["bits_per_spike"])
    assert found.maps["difference"].mean() < 0
    assert "a given the stimulus alone, b the stimulus and" in str(found.summary["findings"])


def test_twenty_trials_of_each_stimulus_in_a_row_leave_stimuli_to_hold_out():
    rng = np.random.default_rng(0)
    trials = [
        cal.Run(*(cal.Stream.from_array(each, 200) for each in (x, rng.poisson(np.exp(x[:, :1])))))
        for x in rng.standard_normal((3, 100, 2))
        for _ in range(20)
    ]
    for regressor in (cal.PoissonGLM(), cal.RidgeCV()):
        assert cal.Encoder(cal.Raw(), cal.Lags(0, 0), regressor).fit(trials).cv_r2[0] > 0.2
