"""Nyström and Volterra models take more runs."""

from dataclasses import replace

import numpy as np
import pytest

import calcarine as cal
from encoding.solvers.kernel import engine
from encoding.solvers.kernel.nystrom.direct import Sums
from encoding.solvers.volterra import descent, resuming
from streams.compute import work

ALPHAS = 10.0 ** np.arange(-3, 3)
PLAIN = cal.Cleaning(None, "run", False)


def day(seed, length=400, dtype=np.float64, noise=0.3, shift=0.2):
    """Each day's stimulus has another mean and contrast, and its response another baseline."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((length, 4)) * (1 + shift * seed / 2) + shift * seed
    y = x[:, :3] + x[:, :1] * np.roll(x[:, 1:], 1, axis=0) + seed
    y += noise * rng.standard_normal(y.shape)
    return cal.Run(*(cal.Stream.from_array(each.astype(dtype), 1) for each in (x, y)))


def with_response(run, change):
    values = np.array(run.response)
    change(values)
    return cal.Run(run.stimulus, cal.Stream.from_array(values, 1))


def nystrom(solver="direct", kernel="rbf", cleaning=PLAIN, **more):
    regressor = cal.KernelRidgeCV(
        kernel,
        **{
            "gamma": "scale",
            "n_centers": 60,
            "solver": solver,
            "alphas": ALPHAS,
            "tol": 1e-6,
            **more,
        },
    )
    return cal.Encoder(cal.Raw(), cal.Lags(0, 1), regressor, cleaning=cleaning)


@pytest.fixture(params=["sums", "samples", "iterative"])
def solver(request, monkeypatch):
    """By what a fit keeps."""
    monkeypatch.setattr(engine, "_QUICKLY_SUMMED", 0 if request.param == "sums" else 10**6)
    return "iterative" if request.param == "iterative" else "direct"


def predicted(model, run, **options):
    return np.asarray(model.predict(run, **options))


def reference(first, runs, alphas, test):
    """In plain NumPy, with the `first` model's centres, kernel and scaling: predictions for `test`,
    and the leave-one-run-out error of each of ALPHAS. Each run has its own baseline."""
    fit, centre = first.regressor, first.solution.centres[0]

    def kernel(a, b):
        return np.exp(-fit.kernel.gamma * ((a[:, None] - b) ** 2).sum(axis=2))

    def columns(run, before):
        x = np.asarray(run.stimulus, float)
        rows = np.hstack([x - centre, np.vstack([before, x[:-1]]) - centre])
        return kernel(rows * first.solution.factors, fit.centres)

    whole = [(columns(r, np.mean(r.stimulus, axis=0)), np.asarray(r.response, float)) for r in runs]
    parts = [(K - K.mean(axis=0), y - y.mean(axis=0)) for K, y in whole]

    def solved(parts, alpha):
        gram = sum(K.T @ K for K, _ in parts) + alpha * kernel(fit.centres, fit.centres)
        return np.linalg.solve(gram, sum(K.T @ y for K, y in parts))

    errors = [
        sum(
            ((y - K @ solved(parts[:i] + parts[i + 1 :], alpha)) ** 2).sum(axis=0)
            for i, (K, y) in enumerate(parts)
        )
        for alpha in ALPHAS
    ]
    duals = np.transpose([solved(parts, alpha)[:, i] for i, alpha in enumerate(alphas)])
    K, y = (np.vstack(each).mean(axis=0) for each in zip(*whole, strict=True))
    return (columns(test, centre) - K) @ duals + y, np.array(errors)


def test_a_nystrom_update_is_the_fit_to_all_the_runs_with_those_centres(solver, tmp_path):
    runs, test = [day(seed) for seed in range(5)], day(2, 50)
    first = nystrom(solver).fit(runs[:2])
    assert isinstance(first.solution.past.state, Sums) == (not engine._QUICKLY_SUMMED)
    first.update(runs[2]).save(tmp_path / "three")
    model = cal.load(tmp_path / "three").update(runs[3:])
    expected, errors = reference(first, runs, model.alpha, test)
    np.testing.assert_allclose(predicted(model, test), expected, atol=1e-4)
    assert np.abs(predicted(first, test) - expected).max() > 0.5
    assert {*map(tuple, model.regressor.centres)} == {*map(tuple, first.regressor.centres)}
    if solver == "direct":
        np.testing.assert_array_equal(model.alpha, ALPHAS[errors.argmin(axis=0)])
    assert "centres" in model.info()["updated"] and "updated" not in first.info()
    with pytest.raises(cal.InputError, match="count twice"):
        model.update(runs[2])


@pytest.mark.parametrize("kernel", ["rbf", "linear", "polynomial", "tanh"])
def test_sums_and_samples_give_one_update_whatever_the_runs_hold(kernel, monkeypatch):
    """A channel that a run lacks, one that begins to vary, drift, censoring and a repeat."""
    runs = [with_response(day(seed), lambda y: y[:, 2].fill(0)) for seed in range(2)]
    runs.append(with_response(day(2), lambda y: y[:, 1].fill(np.nan)))
    runs.append(cal.Run(day(3).stimulus, day(3).response, valid=np.arange(400) % 7 > 0))
    runs.append(cal.Run(runs[0].stimulus, day(0, noise=0.5).response))
    models = []
    for most in (0, 15, 10**6):  # with 15, the first update goes from samples to sums
        monkeypatch.setattr(engine, "_QUICKLY_SUMMED", most)
        first = nystrom(kernel=kernel, cleaning=cal.Cleaning(100.0, "run", False)).fit(runs[:2])
        assert list(first.unfitted) == [2]
        models.append(first.update(runs[2]).update(runs[3:]))
    for model in models[:2]:
        assert not model.unfitted and isinstance(model.solution.past.state, Sums)
        np.testing.assert_allclose(*(predicted(m, runs[1]) for m in (model, models[2])), atol=1e-6)
        np.testing.assert_allclose(model.cv_r2, models[2].cv_r2, atol=1e-6)


def test_a_model_of_one_run_takes_more_in_single_precision(solver, as_if_large):
    runs, test = [day(seed, dtype=np.float32) for seed in range(3)], day(1, 50, np.float32)
    first = nystrom(solver, tol=1e-5).fit(runs[0])
    model = first.update(runs[1]).update(runs[2], checkpoint=True)
    assert model.regressor.blocks[0].dtype == np.float32
    expected, _ = reference(first, runs, model.alpha, test)
    np.testing.assert_allclose(predicted(model, test), expected, atol=0.02)


def test_a_nystrom_update_reads_no_old_file(solver, tmp_path):
    runs = []
    for seed in range(2):
        np.save(tmp_path / f"x{seed}.npy", day(seed).stimulus)
        np.save(tmp_path / f"y{seed}.npy", day(seed).response)
        runs.append(cal.Run(*(cal.read_array(tmp_path / f"{n}{seed}.npy", rate=1) for n in "xy")))
    model = nystrom(solver).fit(runs)
    expected = predicted(model.update(day(2)), day(3))
    for file in tmp_path.glob("*.npy"):
        np.load(file, mmap_mode="r+")[:] = 0
    np.testing.assert_array_equal(predicted(model.update(day(2)), day(3)), expected)


def test_a_nystrom_model_is_updated_on_any_device(solver, other_device):
    runs, encoder = [day(seed) for seed in range(3)], nystrom(solver)
    there = encoder.fit(runs[:2], device=other_device).update(runs[2], device=other_device)
    here = encoder.fit(runs[:2], device="cpu").update(runs[2], device="cpu")
    np.testing.assert_allclose(predicted(there, runs[0]), predicted(here, runs[0]), atol=1e-4)


@pytest.mark.parametrize("name", ["nystrom", "volterra"])
def test_a_feature_that_only_varies_later_is_named(name, caplog):
    still = cal.Stream.from_array(np.asarray(day(0).stimulus) * [1, 1, 0, 1], 1)
    encoder = nystrom() if name == "nystrom" else volterra(max_rounds=1)
    model = encoder.fit(cal.Run(still, day(0).response)).update(day(1))
    assert all("vary now: features[2]. Fit again" in t for t in (caplog.text, str(model.info())))
    assert "unused" not in encoder.fit(day(0)).update(day(1)).info()["updated"]


def test_a_model_that_keeps_nothing_says_so(tmp_path):
    model = nystrom().fit([day(0), day(1)])
    model.save(tmp_path / "bare", updatable=False)
    for each in (cal.load(tmp_path / "bare"), nystrom(n_centers=None).fit(day(0))):
        with pytest.raises(cal.InputError, match=r"keeps nothing of its runs.*n_centers"):
            each.update(day(2))


def volterra(lags=None, features=None, **more):
    regressor = cal.BoostedVolterra(**{"n_units": 8, "max_rounds": 4, **more})
    return cal.Encoder(features or cal.Raw(), lags or cal.Lags(0, 1), regressor, cleaning=PLAIN)


def steady(seed, length, **more):
    return day(seed, length, **{"shift": 0, "noise": 1.0, **more})


def test_boosting_carries_on_and_says_so(tmp_path, caplog):
    test, first = steady(9, 2000, noise=0), volterra().fit(steady(0, 250))
    first.save(tmp_path / "first")
    assert "fresh fit" not in caplog.text and "updated" not in first.info()
    cal.load(tmp_path / "first").update(steady(1, 3000)).save(tmp_path / "both")
    model = cal.load(tmp_path / "both")
    said = (caplog.text, model.info()["updated"], *model.solution.remarks())
    assert len(said) == 3 and all("not a fresh fit" in each for each in said)
    np.testing.assert_array_equal(
        predicted(model, test), predicted(first.update(steady(1, 3000)), test)
    )
    before, after = (1 - each.score(test).r2 for each in (first, model))
    assert np.all(after < before / 2) and after.max() < 0.06
    linear = [each.at_order(1).score(test).r2.mean() for each in (first, model)]
    assert linear[0] < linear[1] == pytest.approx(0.5, abs=0.05)
    # The level is that of all the samples, and the kernels are those of the whole ensemble.
    assert predicted(model, test).mean() == pytest.approx(3000 / 3250, abs=0.1)
    assert 2 * cal.volterra(model, 0).kernel(2).reshape(8, 8)[0, 5] == pytest.approx(1, abs=0.15)


def test_a_short_odd_day_counts_only_by_its_share():
    test, model = steady(9, 2000, noise=0), volterra().fit(steady(0, 3600))
    odd = with_response(steady(10, 400), lambda y: np.negative(y, out=y))
    before, after = (predicted(each, test) for each in (model, model.update(odd)))
    gains = [np.polyfit(a, b, 1)[0] for a, b in zip(before.T, after.T, strict=True)]
    np.testing.assert_allclose(gains, 0.9 - 0.1, atol=0.06)


@pytest.mark.parametrize("case", ["lags", "timeless", "wide", "cut", "spaces"])
def test_new_networks_start_in_the_earlier_directions(case, monkeypatch):
    """The layers that a round starts from give the drives of the earlier network."""
    mixing = np.random.default_rng(0).standard_normal((4, 20))

    def run(seed):
        made = steady(seed, 1500, noise=0.3)
        x = np.asarray(made.stimulus)
        y = x[:, :1] * x[:, 1:2] + x[:, :1]
        x = x @ mixing if case in ("wide", "cut") else x * [1, 2, 3, 4]
        return cal.Run(*(cal.Stream.from_array(each, 1) for each in (x, y)))

    spaces = {"a": cal.Raw(), "b": cal.Function(np.tanh, version=1)} if case == "spaces" else None
    lags = cal.Lags(0, 0 if case == "timeless" else 1)
    model = volterra(lags, spaces, n_components=4 if case == "cut" else 512).fit(run(0))
    directions, checked = resuming._directions, []

    def checking(ensemble, design, network, whitenings):
        layers = directions(ensemble, design, network, whitenings)
        filters, weights = network.unfactored({name: each[0] for name, each in layers.items()})
        pairs = enumerate(zip(filters, whitenings, strict=True))
        filters = [w.fold(f) * resuming.Frames.of(design, i).to_design for i, (f, w) in pairs]
        chosen = ensemble.outputs[-1, :, 1].any(axis=1).argmax()
        start = replace(ensemble, filters=filters, weights=weights[None])
        frames = np.asarray(run(5).stimulus)[: design.bands[0].n_lags]
        drives = [
            sum(
                np.einsum("utk,kf,tf->u", mix[at], own[at], frames / design.scales[i])
                for i, (mix, own) in enumerate(resuming._by_band(each, design.bands))
            )
            for each, at in ((start, 0), (ensemble, chosen))
        ]
        checked.append(np.abs(drives[0] - drives[1]).max() / np.abs(drives[1]).max())
        return layers

    monkeypatch.setattr(resuming, "_directions", checking)
    assert model.update(run(1)).score(run(2)).r2[0] > 0.97
    assert len(checked) == 1 and checked[0] < 0.01


def test_channels_and_features_may_come_and_go():
    def spoil(y):
        y[:, 0], y[5, 1] = np.nan, np.nan

    def still(run):
        x = np.array(run.stimulus)
        x[:, 3] = 1
        return cal.Run(cal.Stream.from_array(x, 1), run.response)

    test = steady(9, 1000, noise=0)
    first = volterra().fit(with_response(still(steady(0, 1500)), lambda y: y[:, 2].fill(0)))
    model = first.update(with_response(steady(1, 1500), spoil))
    assert first.unfitted == {2: "constant"} and model.unfitted == {1: "not finite"}
    np.testing.assert_allclose(predicted(model, test)[:, 0], predicted(first, test)[:, 0])
    assert model.score(test).r2[2] > 0.4  # half of it needs the feature that was still
    np.testing.assert_array_equal(predicted(model, test), predicted(model, still(test)))
    assert model.update(steady(2, 500)).at_order(1).update(steady(3, 500)).regressor.order == 1


def test_networks_with_other_numbers_of_filters_are_joined():
    """Frames that were cut to a few components at first, and are then too noisy to be cut."""
    mixing = np.random.default_rng(0).standard_normal((4, 20))

    def run(seed, length, noise):
        made = steady(seed, length)
        x = np.asarray(made.stimulus) @ mixing
        x += noise * np.random.default_rng(seed).standard_normal(x.shape)
        return cal.Run(cal.Stream.from_array(x, 1), made.response)

    first = volterra(n_units=16, n_components=6).fit(run(0, 300, 0))
    model, test = first.update(run(1, 3000, 1.0)), run(2, 1000, 1.0)
    counts = [
        len(e.filters[0]) // len(e.weights) for m in (first, model) for e in m.regressor.ensembles
    ]
    assert counts[0] < counts[-1]
    assert model.score(test).r2.mean() > first.score(test).r2.mean() > 0.2
    old, new = (each.regressor.ensembles[0] for each in (first, model))
    kept = replace(
        new, outputs=new.outputs * (np.arange(len(new.weights)) < len(old.weights))[:, None, None]
    )
    bands = model.solution.bands
    np.testing.assert_allclose(
        *(e.polynomial(2, bands).volterra_kernel(2) for e in (old, kept)), atol=1e-7
    )


def test_boosting_carries_on_on_any_device(other_device, monkeypatch):
    monkeypatch.setattr(descent, "_MOST_CHECKS", 3)
    first, test = volterra(max_rounds=1).fit(steady(0, 250), device="cpu"), steady(9, 500)
    here, there = (first.update(steady(1, 1000), device=d) for d in ("cpu", other_device))
    assert np.abs(predicted(here, test) - predicted(first, test)).max() > 0.5
    np.testing.assert_allclose(predicted(there, test), predicted(here, test), atol=0.05)


@pytest.mark.parametrize("name", ["direct", "iterative", "boosting"])
def test_an_interrupted_update_carries_on(name, tmp_path, monkeypatch):
    encoder = volterra(max_rounds=1) if name == "boosting" else nystrom(name, n_centers=12)
    first = encoder.fit(day(0))
    first.save(tmp_path / "first")
    runs, store, finished = [day(1), day(2)], work._run_and_store, []

    def counted(place, *arguments):
        if len(finished) == allowed:
            raise KeyboardInterrupt
        store(place, *arguments)
        finished.append(place.name)

    monkeypatch.setattr(work, "_run_and_store", counted)
    allowed = 5
    with pytest.raises(KeyboardInterrupt):
        first.update(runs, checkpoint=tmp_path / "steps")
    allowed = None
    model = cal.load(tmp_path / "first").update(runs, checkpoint=tmp_path / "steps")
    assert len(set(finished)) == len(finished) > 5
    expected = predicted(first.update(runs), runs[0])
    np.testing.assert_allclose(
        predicted(model, runs[0]), expected, atol=1e-5 * (name != "boosting")
    )
