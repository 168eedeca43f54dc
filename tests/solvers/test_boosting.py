import tracemalloc
from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
from metered import metered
from sklearn.utils.estimator_checks import parametrize_with_checks
from threadpoolctl import threadpool_limits

import calcarine as cal
from encoding.design.bands import Band
from encoding.design.lazy import LazyDesign
from encoding.design.recording import Inputs
from encoding.design.resources import Resources
from encoding.design.task import Task
from encoding.holdout.folds import one_group_out
from encoding.solvers.driver import fit_task
from encoding.solvers.volterra import descent as boosting_descent
from encoding.solvers.volterra import engine as boosting
from encoding.solvers.volterra import needs
from encoding.solvers.volterra.network import VolterraNetwork
from encoding.solvers.volterra.samples import STOP, TRAIN, RowLayout, Samples, roles
from encoding.solvers.volterra.stores import FramesOnDisk
from encoding.solvers.volterra.whitening import (
    Frames,
    learn_whitening,
    learn_whitenings,
    whitened_frames,
)
from streams.compute.devices import Device
from streams.compute.work import Workspace


@pytest.fixture
def brief(monkeypatch):
    """Short descents, for tests of plumbing."""
    monkeypatch.setattr(boosting_descent, "_MOST_CHECKS", 2)


def small(order=2, **settings):
    return cal.BoostedVolterra(order, **{"n_units": 8, "max_rounds": 2, **settings})


def quadratic(count=600, seed=0):
    X = np.random.default_rng(seed).standard_normal((count, 4))
    return X, X[:, 0] * X[:, 1] + X[:, 2]


def design_of(features, bands, groups=None):
    inputs = [Inputs("run", each, each[0][:, :1], "all") for each in features]
    folds = None if groups is None else one_group_out(groups)
    task = Task(inputs, bands, Resources(Device(), 10**9), folds)
    plan = cal.BoostedVolterra().plan_design(task)
    return LazyDesign.survey(task, plan, Workspace(), "BoostedVolterra", True)


def run_of(stimulus, response, kind=None, valid=None, **labels):
    response = replace(cal.Stream.from_array(response, rate=10), kind=kind or "signal")
    return cal.Run(cal.Stream.from_array(stimulus, rate=10), response, valid=valid, labels=labels)


def delayed(values, lag):
    return np.pad(values, (lag, 0))[: len(values)]


@parametrize_with_checks([small(1, max_rounds=1)])
def test_scikit_learn_conventions(estimator, check, brief):
    check(estimator)


def test_a_planted_kernel_is_recovered_in_the_inputs_units():
    rng = np.random.default_rng(0)
    units, offset = np.array([1e-3, 1, 50, 1]), np.array([1, -100, 0, 5])
    Z = rng.standard_normal((1500, 4)) @ (np.eye(4) + 0.8)
    kernel = rng.standard_normal((4, 4))
    kernel += kernel.T
    y = np.sum(Z @ kernel * Z, axis=1) + Z[:, 0] + 1000
    fit = cal.BoostedVolterra(n_units=16).fit(Z * units + offset, y)
    assert fit.volterra_kernel(2) * np.outer(units, units) == pytest.approx(kernel, abs=0.03)
    assert fit.volterra_kernel(1, about=offset) * units == pytest.approx([1, 0, 0, 0], abs=0.05)
    assert fit.volterra_kernel(0, about=offset) == pytest.approx(1000, abs=0.1)


def test_each_order_adds_its_own_term():
    rng = np.random.default_rng(1)
    X = rng.uniform(-1, 1, (2500, 5))
    terms = [np.polynomial.Legendre.basis(k)(X[:, k - 1]) * (2 * k + 1) ** 0.5 for k in range(1, 6)]
    y = np.sum(terms, axis=0)
    # So short a search misses the fifth direction from about one random start in four.
    fit = cal.BoostedVolterra(5, n_units=16, max_rounds=4, random_state=2).fit(X[:1000], y[:1000])
    scores = cal.score_orders(fit, X[1000:], y[1000:])
    assert scores.r2[:, 0] == pytest.approx([0.2, 0.4, 0.6, 0.8, 1], abs=0.07)
    assert scores.table.loc[0, "r_5"] == pytest.approx(
        np.corrcoef(fit.predict(X[1000:]), y[1000:])[0, 1]
    )
    assert scores.plot().axes[0].lines[0].get_ydata() == pytest.approx(scores.r[:, 0])
    assert fit.stopping_r2_ == pytest.approx(scores.r2[:, 0], abs=0.15)


def test_shuffled_responses_give_nothing():
    X, y = quadratic(3000)
    rng = np.random.default_rng(0)
    shuffled = np.column_stack([rng.permutation(y) for _ in range(4)])
    predicted = small(3).fit(X[:1000], shuffled[:1000]).predict(X[1000:])
    assert predicted.var(axis=0).max() < 0.02 * y.var()
    assert np.sum(np.ptp(predicted, axis=0) == 0) >= 2


def test_memory_and_chunking_change_nothing(tmp_path, cache, brief, monkeypatch):
    X = np.random.default_rng(0).standard_normal((12_000, 64), np.float32)
    y = X[:, 0] ** 2 + X[:, 1]
    expected = small().fit(X, y).predict(X[:50])
    assert np.corrcoef(expected, y[:50])[0, 1] > 0.5
    reads, read = [], FramesOnDisk.read
    monkeypatch.setattr(FramesOnDisk, "read", lambda *a: reads.append(1) or read(*a))
    np.save(tmp_path / "x.npy", X)
    for lazy in (np.load(tmp_path / "x.npy", mmap_mode="r"), da.from_array(X, chunks=(5001, 64))):
        assert np.array_equal(small(memory="8MB").fit(lazy, y).predict(X[:50]), expected)
    assert reads
    assert not list((cache / "work").glob("*/*whitened*"))
    with pytest.raises(cal.OutOfMemoryError, match=r"needs .* pass memory="):
        small(memory="100kB").fit(X, y)


def test_a_target_is_fitted_as_if_alone(brief):
    X, y = quadratic()
    Y = np.column_stack([X[:, 3], np.zeros_like(y), y, np.where(y > 2, np.nan, y)])
    fit = small().fit(X, Y)
    assert fit.unfitted_ == {1: "constant", 3: "not finite"}
    assert np.isnan(fit.predict(X)[:, [1, 3]]).all()
    assert fit.predict(X)[:, 2] == pytest.approx(small().fit(X, y).predict(X), abs=1e-2)
    with pytest.raises(cal.InputError, match="target 1 was not fitted: it is constant"):
        fit.volterra_kernel(2, target=1)
    with pytest.raises(cal.InputError, match="say which"):
        fit.volterra_kernel(2)


def test_the_number_of_cores_changes_nothing(brief, monkeypatch):
    causes = np.random.default_rng(0).standard_normal((2000, 6), np.float32)
    # Large enough for BLAS to use its threads, which round otherwise.
    X = causes @ np.random.default_rng(1).standard_normal((6, 300), np.float32)
    run = run_of(X, causes + 0.2 * causes**2)
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 0), small(max_rounds=1))
    monkeypatch.setattr(needs, "_HOST_GROUP", 2)
    found, reports = [], []
    for cores in (1, 2):
        reports.clear()
        with threadpool_limits(cores):
            model = encoder.fit(run, progress=lambda *report: reports.append(report))
        found.append(np.asarray(model.predict(run)))
        done = [count for stage, count, _ in reports if stage == "Boosting"]
        assert done == sorted(done) and ("Boosting", 6, 6) in reports
    assert np.array_equal(*found)
    assert np.diag(np.corrcoef(found[0].T, np.asarray(run.response).T), 6).min() > 0.95
    assert np.array_equal(model.predict(run).read(columns=slice(3, 5)), found[0][:, 3:5])


def test_days_gaps_and_absent_units_under_an_encoder(tmp_path):
    rng = np.random.default_rng(0)

    def day(number, baseline, shift=0.0):
        x = rng.standard_normal((700, 3))
        x[:, 2] += shift  # so that the day's mean response is partly the stimulus's doing
        y = delayed(x[:, 0], 1) * delayed(x[:, 1], 2) + x[:, 2] + baseline
        Y = np.column_stack([y, -y if number else y * np.nan, 0 * y])
        valid = np.arange(700) % 50 > 3
        Y[~valid, 0] = 1e6
        return run_of(x, Y, "counts", valid, day=number)

    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 0.2), small(max_rounds=4))
    model, test = encoder.fit([day(0, 0), day(1, 30, 2), day(2, -7, -2)]), day(3, 4)
    assert model.unfitted == {2: "constant"}
    assert model.score(test).r2[:2].min() > 0.99
    assert model.at_order(1).score(test).r2[:2] == pytest.approx([0.5, 0.5], abs=0.1)
    model.save(tmp_path / "model.zarr")
    loaded = cal.load(tmp_path / "model.zarr")
    assert np.array_equal(loaded.predict(test), model.predict(test), equal_nan=True)
    assert cal.volterra(loaded, 1).kernel(2)[1, 0, 2, 1] == pytest.approx(-0.5, abs=0.03)


def test_slow_and_confounded_features_keep_their_weights(monkeypatch):
    monkeypatch.setattr(boosting_descent, "_MOST_CHECKS", 12)
    rng = np.random.default_rng(0)

    def run(first_missing=False):
        x, time = rng.standard_normal((300, 3)), np.linspace(0, 1, 300)
        x[:, 1] += 3 * np.cos(2 * np.pi * time + rng.uniform(0, 6))
        confounds = 2 * x[:, 2:] + rng.standard_normal((300, 1))
        y = x.sum(axis=1) + 0.5 * x[:, 0] * x[:, 1] + 4 * confounds[:, 0] + 9 * time + 100
        Y, valid = np.column_stack([y * np.nan if first_missing else y, -y]), time % 0.2 > 0.01
        Y[~valid] = 1e6
        streams = (cal.Stream.from_array(each, rate=1) for each in (x, Y))
        return cal.Run(*streams, valid=valid, confounds=confounds)

    cleaning = cal.Cleaning(standardize=False)
    encoder = cal.Encoder(cal.Raw(), cal.Lags(0, 0), small(), cleaning=cleaning)
    model = encoder.fit([run(), run(first_missing=True), run()])
    for channel, sign in enumerate((1, -1)):
        series = cal.volterra(model, channel, about=np.zeros((1, 3)))
        assert sign * series.kernel(1)[0] == pytest.approx([1, 1, 1], abs=0.03)
        assert sign * series.kernel(2)[0, 0, 0, 1] == pytest.approx(0.25, abs=0.01)
    assert model.score(run()).r2.min() > 0.995


def test_the_least_budget_that_is_accepted_holds(monkeypatch):
    monkeypatch.setattr(boosting_descent, "_MOST_CHECKS", 1)
    monkeypatch.setattr(boosting_descent, "islice", lambda batches, _: [next(batches)])
    x = np.random.default_rng(0).standard_normal((1900, 60), np.float32)
    task = design_of([[x]], [Band("X", 60, 0, 19)]).task
    for budget in np.geomspace(3e6, 3e7, 11).astype(int):
        tracemalloc.start()
        try:
            resources = Resources(Device(), budget)
            fit_task(cal.BoostedVolterra(max_rounds=1), replace(task, resources=resources))
        except cal.OutOfMemoryError:
            continue
        else:
            peak = tracemalloc.get_traced_memory()[1]
            break
        finally:
            tracemalloc.stop()
    assert budget / 3 < peak < budget


def test_a_fit_that_found_nothing_is_saved_and_read(tmp_path, brief):
    run = run_of(np.ones((200, 2)), np.random.default_rng(0).standard_normal((200, 1)) + 3)
    cal.Encoder(cal.Raw(), cal.Lags(0, 0.1), small()).fit(run).save(tmp_path / "model.zarr")
    model = cal.load(tmp_path / "model.zarr")
    assert np.asarray(model.predict(run)) == pytest.approx(np.mean(run.response))
    assert not cal.volterra(model).kernel(2).any()
    assert len(cal.volterra(model).components(2)) == 0


def test_another_device_agrees(other_device, monkeypatch):
    monkeypatch.setattr(boosting_descent, "_MOST_CHECKS", 1)
    x = np.random.default_rng(0).standard_normal((300, 12)) + np.linspace(-3, 3, 300)[:, None]
    run = run_of(x, x[:, :2] + delayed(x[:, 5], 1)[:, None] + 0.1 * x[:, :2] ** 2)
    run = cal.Run(run.stimulus, run.response, confounds=x[:, 11:] ** 2)
    features = {"wide": cal.Raw(), "narrow": lambda block: block[:, :2]}
    encoder = cal.Encoder(features, cal.Lags(0, 0.1), small(max_rounds=1, n_components=4))
    expected = np.asarray(encoder.fit(run, device="cpu").predict(run, device="cpu"))
    found = encoder.fit(run, device=other_device).predict(run, device=other_device)
    assert np.corrcoef(expected[:, 0], np.asarray(run.response)[:, 0])[0, 1] > 0.7
    assert np.asarray(found) == pytest.approx(expected, abs=0.01 * expected.std())


@pytest.mark.parametrize("held", [True, False], ids=["held", "streamed"])
def test_days_and_absent_units_agree_wherever_the_frames_lie(other_device, held, monkeypatch):
    monkeypatch.setattr(boosting_descent, "_MOST_CHECKS", 1)
    monkeypatch.setattr(needs, "_CARD_FRAMES_SHARE", 0.75 * held)
    rng = np.random.default_rng(0)

    def day(number):
        x = rng.standard_normal((200, 3))
        y = x[:, 0] + 0.3 * x[:, 0] * delayed(x[:, 1], 1) + 5 * number
        Y = np.column_stack([y, -y if number else y * np.nan, x[:, 2]])
        return run_of(x, Y + 0.2 * rng.standard_normal(Y.shape), day=number)

    runs, encoder = list(map(day, range(3))), cal.Encoder(cal.Raw(), cal.Lags(0, 0.1), small())
    expected = np.asarray(encoder.fit(runs, device="cpu").predict(runs[1], device="cpu"))
    device, homes, load = (
        replace(other_device, room=10**9 if held else 3 * 10**6),
        [],
        boosting._load,
    )
    monkeypatch.setattr(boosting, "_load", lambda *a: homes.append(load(*a)) or homes[-1])
    found = encoder.fit(runs, device=device).predict(runs[1], device=device)
    assert homes[0].samples.home.is_host != held
    assert np.corrcoef(expected[:, 0], np.asarray(runs[1].response)[:, 0])[0, 1] > 0.9
    assert np.asarray(found) == pytest.approx(expected, abs=0.02)


def test_the_data_go_up_to_a_card_once(brief, monkeypatch):
    X = np.random.default_rng(0).standard_normal((8000, 20), np.float32)
    Y, (card, counts) = X[:, :5] + 0.2 * X[:, :5] ** 2, metered(monkeypatch)
    fit = small(device=card).fit(X, Y)
    assert 1 <= counts["uploaded"] / (X.size + Y.size) < 1.5
    assert fit.score(X, Y) > 0.9


def test_targets_with_unequal_ensembles_are_predicted_together(other_device, brief):
    X, y = quadratic()
    Y = np.column_stack([y, np.random.default_rng(1).standard_normal(len(y)), X[:, 3]])
    fit = small(device="cpu").fit(X, Y)
    counts = [len(each.used(2)) for each in fit.solution_.regressor.ensembles]
    assert min(counts) == 0 < max(counts)
    expected = np.column_stack([fit.solution_.polynomial(each).predict(X) for each in range(3)])
    assert fit.set_params(device=other_device).predict(X) == pytest.approx(expected, abs=1e-9)
    X[7, 2] = np.inf
    with pytest.raises(cal.InputError, match="column 2 of X holds NaN or infinity at sample 7"):
        fit.predict(X)


@pytest.mark.parametrize(
    ("columns", "samples", "batch"), [(20, 10**5, 8192), (64, 10**5, 4096), (20, 2500, 1024)]
)
def test_a_narrow_design_takes_larger_batches_if_it_is_long(columns, samples, batch):
    narrow, wide = (RowLayout([Band("X", n)], [samples], samples) for n in (columns, 300))
    assert (narrow.per_batch * narrow.segment, wide.per_batch * wide.segment) == (batch, 1024)


def test_large_batches_find_a_faint_term():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((20_000, 10), np.float32)
    signal = X[:, 0] * X[:, 1]
    fit = small().fit(X, signal + 4 * rng.standard_normal(len(X), np.float32))
    assert fit.score(X, signal) > 0.9


@pytest.mark.parametrize("units", [4, 6], ids=["thin products", "multiplied out"])
def test_the_gradient_matches_finite_differences(units):
    rng = np.random.default_rng(0)
    bands = [Band("wide", 9, -1, 2), Band("narrow", 2, 0, 4, rng.standard_normal((5, 2)))]
    design = design_of([[rng.standard_normal((90, 9)), rng.standard_normal((90, 2))]], bands)
    role, whitenings = roles(design, rng), learn_whitenings(design, None, rng)
    frames = whitened_frames(design, whitenings, RowLayout(bands, [90], 90).heights)
    samples = Samples(design, role, frames, np.inf)
    network, (batch,) = VolterraNetwork(samples, units, 4), samples.batches(samples.segments[None])
    layers = network.random(rng, 0.5) | {"outputs": rng.standard_normal((1, 4, units))}
    errors = rng.standard_normal((1, batch.size))
    seen = network.forward(layers, batch)
    gradient = network.backward(layers, batch, seen, errors)
    assert gradient.keys() == layers.keys()
    for name, values in layers.items():
        nudge = 1e-7 * rng.standard_normal(values.shape)
        change = network.forward(layers | {name: values + nudge}, batch).values - seen.values
        assert np.vdot(gradient[name], nudge) == pytest.approx(np.vdot(errors, change), rel=1e-3)
    network.paths[0] = replace(network.paths[0], multiplied_out=units == 4)
    assert network.forward(layers, batch).values == pytest.approx(seen.values, abs=1e-5)


def test_tempered_networks_are_turned_into_the_same_function_of_whitened_frames():
    rng = np.random.default_rng(0)
    bands = [Band("wide", 9, -1, 2), Band("narrow", 2, 0, 4, rng.standard_normal((5, 2)))]
    design = design_of([[rng.standard_normal((90, n)).cumsum(axis=0) for n in (9, 2)]], bands)
    whitenings = learn_whitenings(design, None, rng)
    frames = whitened_frames(design, whitenings, RowLayout(bands, [90], 90).heights)
    samples = Samples(design, roles(design, rng), frames, np.inf)
    gains = [each.tempering() for each in whitenings]
    assert gains[0][-1] > 2 * gains[0][0]

    def values(samples, layers):
        batch = samples.batches(samples.segments[None])[0]
        return VolterraNetwork(samples, 4, 2).forward(layers, batch).values

    network = VolterraNetwork(samples, 4, 2)
    layers = network.random(rng, 0.5) | {"outputs": rng.standard_normal((1, 2, 4))}
    expected = values(samples.variant(None, gains), layers)
    assert values(samples, network.from_tempered(layers, gains)) == pytest.approx(
        expected, abs=1e-3
    )


@pytest.mark.parametrize(("fall", "components", "width"), [(1, 8, 8), (1, None, 60), (0, 8, 60)])
def test_only_a_steep_spectrum_is_cut(fall, components, width):
    rng = np.random.default_rng(0)
    turn = np.linalg.qr(rng.standard_normal((60, 60)))[0]
    X = rng.standard_normal((4000, 60)) / np.arange(1, 61) ** (1.5 * fall) @ turn
    frames = Frames.of(design_of([[X]], [Band("X", 60, scaling="together")]), 0)
    whitening = learn_whitening(frames, components, rng)
    block, filters = frames.read(0, 0, 4000), rng.standard_normal((3, whitening.width))
    whitened = whitening.apply(block)
    assert whitened.shape == (4000, width)
    assert np.linalg.eigvalsh(np.cov(whitened.T))[-5:] == pytest.approx(1, abs=0.3)
    assert block @ whitening.fold(filters).T == pytest.approx(whitened @ filters.T, abs=1e-3)


def test_the_stopping_set_is_blocks_with_gaps_and_keeps_repeats_together():
    rng = np.random.default_rng(0)
    clip, other = rng.standard_normal((2, 2000, 8))
    first, again, _ = roles(design_of([[clip], [clip], [other]], [Band("X", 8, 0, 3)]), rng)
    assert np.array_equal(first, again)
    held, trained = np.flatnonzero(first == STOP), np.flatnonzero(first == TRAIN)
    assert len(held) == pytest.approx(400, abs=10)
    assert np.count_nonzero(np.diff(held) > 1) < 5
    assert np.abs(held[:, None] - trained).min() > 3


@pytest.mark.parametrize("sizes", [[450, 50], [400, 50, 50]])
def test_the_largest_of_uneven_groups_is_kept_for_training(sizes):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    design = design_of([[rng.standard_normal((500, 2))]], [Band("X", 2)], groups)
    for _ in range(8):
        np.testing.assert_array_equal(roles(design, rng)[0] == STOP, groups > 0)


def test_the_stopping_set_is_whole_groups_if_they_are_given():
    rng, groups = np.random.default_rng(0), np.arange(500) % 10
    (role,) = roles(design_of([[rng.standard_normal((500, 2))]], [Band("X", 2)], groups), rng)
    assert len(set(groups[role == STOP])) == 2
    assert not set(groups[role == STOP]) & set(groups[role == TRAIN])


@pytest.mark.parametrize(
    "settings",
    [{"order": 0}, {"order": 2.5}, {"order": 99}, {"subsample": 0}, {"learning_rate": np.nan}],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(cal.InputError, match=next(iter(settings))):
        cal.BoostedVolterra(**settings).fit(*quadratic(50))


def test_wide_features_of_low_rank_are_fitted():
    rng = np.random.default_rng(0)
    causes = rng.standard_normal((400, 2))
    X, y = causes @ rng.standard_normal((2, 40)), causes[:, 0] - causes[:, 1]
    assert small(1, n_components=8).fit(X[:300], y[:300]).score(X[300:], y[300:]) > 0.99
