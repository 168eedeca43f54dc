import tracemalloc
from dataclasses import replace
from functools import reduce

import numpy as np
import pytest
from sklearn.preprocessing import PolynomialFeatures

import calcarine as cal
from encoding.solvers.factored import FactoredWeights
from encoding.solvers.polynomial import PolynomialNetwork
from encoding.solvers.volterra import descent as boosting_descent
from encoding.tuning.volterra.decomposition import decompose
from encoding.tuning.volterra.series import Components


def series_at(kernels, x):
    return sum(reduce(lambda h, _: h @ x, range(k), h) for k, h in enumerate(kernels))


def tensor(vectors, values, k):
    pairs = zip(vectors, values, strict=True)
    return sum(value * reduce(np.multiply.outer, [vector] * k) for vector, value in pairs)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.fixture(scope="module")
def colour_cell():
    """A cell that one colour pattern excites at 100 ms, and another suppresses at 200 ms."""
    rng = np.random.default_rng(0)
    frames = rng.integers(0, 256, (4000, 4, 5, 3), np.uint8)
    filters = np.linalg.qr(rng.standard_normal((60, 2)))[0].T
    drive = (frames.reshape(4000, -1) - 127.5) @ filters.T
    y = 2e-4 * np.roll(drive[:, 0], 1) ** 2 - 1e-4 * np.roll(drive[:, 1], 2) ** 2
    response = cal.Stream.from_array(np.column_stack([0 * y, y]), rate=10)
    response = replace(response, channels=cal.Columns.of(name=["silent", "cell"]))
    run = cal.Run(cal.Stream.from_array(frames, rate=10), response)
    regressor = cal.BoostedVolterra(n_units=8, max_rounds=4)
    return cal.Encoder(cal.Raw(), cal.Lags(0, 0.2), regressor).fit(run), run, filters


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_coefficients_and_kernels_reproduce_the_predictions(order, monkeypatch):
    monkeypatch.setattr(boosting_descent, "_MOST_CHECKS", 3)
    Z = np.random.default_rng(0).uniform(-1, 1, (500, 3))
    X, y = Z * [1, 10, 0.1] + [2, -5, 0], (Z[:, 0] + Z[:, 1]) ** order + Z[:, 2]
    fit = cal.BoostedVolterra(order, n_units=8, max_rounds=2).fit(X, y)
    series, predicted = cal.volterra(fit, about=0), fit.predict(X)
    assert series.order == order
    coefficients = np.concatenate([series.coefficients(k)[1] for k in range(order + 1)])
    assert len(coefficients) == series.n_coefficients
    assert PolynomialFeatures(order).fit_transform(X) @ coefficients == pytest.approx(
        predicted, abs=1e-9
    )
    for about in (None, X[7]):
        kernels = [fit.volterra_kernel(k, about) for k in range(order + 1)]
        values = [series_at(kernels, x - (0 if about is None else about)) for x in X[:20]]
        assert values == pytest.approx(predicted[:20], abs=1e-9)
    assert kernels[-1] == pytest.approx(kernels[-1].T)
    assert not fit.volterra_kernel(order + 1).any()


@pytest.mark.parametrize(
    ("pixels", "order", "count"),
    [
        (1000, 2, 501_501),
        (1000, 3, 167_668_501),
        (1000, 4, 42_084_793_751),
        (196_608, 2, 1.9328e10),
        (196_608, 3, 1.2667e15),
        (196_608, 4, 6.2261e19),
    ],
)
def test_counts_of_coefficients(pixels, order, count):
    assert cal.count_coefficients(pixels, order) == pytest.approx(count, rel=1e-4 * (pixels > 1000))


@pytest.mark.parametrize(
    "regressor",
    [cal.BoostedVolterra(n_units=4, max_rounds=1), cal.KernelRidgeCV("polynomial", degree=2)],
)
def test_a_models_series_is_exact_over_spaces_and_lag_bases(regressor, monkeypatch):
    monkeypatch.setattr(boosting_descent, "_MOST_CHECKS", 3)
    x = np.random.default_rng(0).standard_normal((400, 6)) + 4
    y = (x[:, :1] - 4) ** 2 + np.roll(x[:, 1:2], 3)
    run = cal.Run(cal.Stream.from_array(x, rate=0.5), cal.Stream.from_array(y, rate=0.5))
    features, lags = (
        {"a": cal.Raw(), "b": cal.Raw()},
        {"a": cal.Lags(0, 2), "b": cal.HRF(length=10)},
    )
    model = cal.Encoder(features, lags, regressor).fit(run)
    series = cal.volterra(model)
    seen = np.concatenate([x[50:48:-1].ravel(), x[50:44:-1].ravel()])
    value = series_at([series.kernel(k) for k in range(3)], seen - series.about)
    assert value == pytest.approx(np.asarray(model.predict(run))[50, 0], abs=1e-6)
    assert series.components(2, 2).by_space["b"].shape == (2, 6, 6)


def test_eigenvectors_are_the_planted_filters_in_the_stimulus_units(colour_cell):
    model, _, filters = colour_cell
    series = cal.volterra(model, "cell")
    found = series.components(2, 2)
    assert found.vectors.shape == (2, 3, 4, 5, 3)
    assert found.values == pytest.approx([2e-4, -1e-4], rel=0.05)
    assert abs(found.excitatory.vectors[0, 1].ravel() @ filters[0]) > 0.99
    assert abs(found.suppressive.vectors[0, 2].ravel() @ filters[1]) > 0.99
    kernel = series.kernel(2).reshape(180, 180)
    assert found.values == pytest.approx(np.linalg.eigvalsh(kernel)[[-1, 0]], rel=1e-8)
    assert found.explained == pytest.approx(np.sum(found.values**2) / np.sum(kernel**2))
    drawn = found.plot().axes
    assert [axes.get_title() for axes in drawn[:3]] == ["0 ms", "100 ms", "200 ms"]
    assert drawn[3].get_ylabel().startswith("suppressive")


def drawn(shape, **options):
    vector = np.random.default_rng(0).standard_normal((1, *shape))
    lags = {"X": np.arange(shape[0]) / 100}
    return vector, Components(2, np.ones(1), vector, 1.0, {"X": shape}, lags).plot(**options)


@pytest.mark.parametrize("shape", [(13, 1), (13, 1, 1), (1, 1)])
def test_a_stimulus_of_one_value_is_drawn_against_its_lags(shape):
    vector, figure = drawn(shape)
    line = figure.axes[0].lines[0]
    assert line.get_xdata() == pytest.approx(10 * np.arange(shape[0]))
    assert line.get_ydata() == pytest.approx(vector.ravel())
    assert line.get_marker() == "."


def test_no_lag_is_left_out_in_silence():
    whole, cut = drawn((13, 2, 2))[1], drawn((13, 2, 2), most_lags=5)[1]
    assert [axes.get_title() for axes in whole.axes] == [f"{10 * lag} ms" for lag in range(13)]
    assert "lags" not in whole.get_suptitle()
    assert len(cut.axes) == 5 and "5 of 13 lags" in cut.get_suptitle()


def test_orders_of_a_model_are_scored(colour_cell):
    model, run, _ = colour_cell
    with pytest.raises(cal.InputError, match="was fitted on"):
        cal.score_orders(model, run)
    orders = cal.score_orders(model, run, allow_fitted=True)
    assert orders.plot()._repr_png_().startswith(b"\x89PNG")
    table = orders.table.set_index("name")
    assert table.loc["cell", "r_1"] < 0.3 < 0.99 < table.loc["cell", "r_2"]
    assert table.loc["silent"].isna().all()


@pytest.mark.parametrize("k", [3, 4])
def test_overlapping_terms_are_recovered_from_many_units(k):
    rng = np.random.default_rng(k)
    planted, values = unit(rng.standard_normal((3, 7)) + 0.4), np.array([3.0, -2.0, 1.0])
    clutter, sizes = unit(rng.standard_normal((40, 7))), 0.005 * rng.standard_normal(40)
    weights, gains = np.vstack([clutter, 2 * planted]), np.concatenate([sizes, values / 2**k])
    found, vectors, explained = decompose(weights, gains, k, 3)
    assert np.abs(np.sum(vectors * planted, axis=1)) == pytest.approx(1, abs=1e-3)
    assert found == pytest.approx(np.abs(values) if k % 2 else values, abs=0.03)
    whole = tensor(weights, gains, k)
    error = np.sum((whole - tensor(vectors, found, k)) ** 2) / np.sum(whole**2)
    assert explained == pytest.approx(1 - error, abs=1e-9)


def test_a_term_that_is_no_unit_is_found():
    """(x + y)³ + (x − y)³ − 2x³ = 6xy², whose best single term lies at atan(√2) from x."""
    weights = np.array([[1.0, 1], [1, -1], [1, 0]])
    values, vectors, _ = decompose(weights, np.array([1.0, 1, -2]), 3, 1)
    assert np.abs(vectors[0]) == pytest.approx(np.sqrt([1 / 3, 2 / 3]), abs=1e-4)
    assert values == pytest.approx([4 / 3**0.5], rel=1e-3)


def test_196608_pixels_are_decomposed_in_little_memory_and_never_built():
    rng = np.random.default_rng(0)
    filters, mixes = unit(rng.standard_normal((4, 196_608))), 0.1 * rng.standard_normal((300, 2, 4))
    mixes[0] = [[0, 0, 0, 0], [0, 2, 0, 0]]
    weights = FactoredWeights([mixes], [filters])
    tracemalloc.start()
    values, vectors, _ = decompose(weights, np.ones(300), 4, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6  # the units' weights alone would take 944 MB
    assert values[0] == pytest.approx(16, rel=0.02)
    assert abs(vectors[0, 196_608:] @ filters[1]) > 0.999
    network = PolynomialNetwork(weights, np.zeros(300), np.full(300, 4), np.ones(300))
    for build in (network.volterra_kernel, network.coefficients):
        with pytest.raises(cal.InputError, match="components"):
            build(2)


def test_mistakes_are_named(colour_cell):
    model, run, _ = colour_cell
    for message, mistake in {
        "say which": lambda: cal.volterra(model),
        "no channel 'other'": lambda: cal.volterra(model, "other"),
        "it is constant": lambda: cal.volterra(model, "silent"),
        "input's shape": lambda: cal.volterra(model, 1, about=[1, 2]),
        "whole number": lambda: cal.volterra(model, 1).components(0),
        "only even orders": lambda: cal.volterra(model, 1).components(1).excitatory,
        "orders 1 to 2": lambda: model.at_order(3),
        "ridge fit": lambda: cal.volterra(cal.Encoder(cal.Raw()).fit(run), 1),
    }.items():
        with pytest.raises(cal.InputError, match=message):
            mistake()
