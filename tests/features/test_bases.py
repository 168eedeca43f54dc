from fractions import Fraction

import numpy as np
import pytest
from scipy.interpolate import BSpline

import calcarine as cal
from encoding.features.bases.functions import bumps, over_lags

X = np.linspace(0, 1, 101)


def test_splines_are_scipys():
    expected = BSpline.design_matrix(X, np.arange(-3, 8) / 4, 3).toarray()
    np.testing.assert_allclose(bumps("spline", 7, X), expected, atol=1e-12)


def test_circular_splines_wrap_and_sum_to_one():
    np.testing.assert_allclose(bumps("circular", 6, X - 3), bumps("circular", 6, X), atol=1e-12)
    np.testing.assert_allclose(bumps("circular", 4, X).sum(axis=1), 1)


def test_raised_cosines_peak_at_even_or_logarithmic_centres():
    even = bumps("raised_cosine", 6, X)
    assert even.argmax(axis=0).tolist() == [0, 20, 40, 60, 80, 100]
    np.testing.assert_allclose(even[20:81].sum(axis=1), 2)
    centres = (51 ** np.linspace(0, 1, 5) - 1) / 50
    np.testing.assert_allclose(bumps("log_cosine", 5, centres).diagonal(), 1)


@pytest.mark.parametrize("shape", ["spline", "raised_cosine", "log_cosine", "circular"])
@pytest.mark.parametrize("n_lags", [1, 8, 9, 12, 200])
def test_functions_of_lags_are_independent(shape, n_lags):
    assert np.linalg.matrix_rank(over_lags(shape, 8, n_lags)) == min(8, n_lags)


def test_a_lag_basis_recovers_a_smooth_filter(tmp_path):
    rng = np.random.default_rng(0)
    lags = cal.LagBasis(0, 0.3, n=6)
    kernel = lags.basis(Fraction(100)) @ [0, 1, 2, -1, -0.5, 0]
    x = rng.standard_normal(4000)
    y = np.convolve(x, kernel)[:4000] + 0.5 * rng.standard_normal(4000)
    run = cal.Run(*(cal.Stream.from_array(each[:, None], 100) for each in (x, y)))
    cal.Encoder(cal.Raw(), lags).fit(run).save(tmp_path / "model")
    found = cal.load(tmp_path / "model").weights().values.ravel()
    np.testing.assert_allclose(found, kernel, atol=0.03)


def test_columns_add_unless_each_has_its_own_n():
    values = np.random.default_rng(0).random((50, 2))
    stream = cal.Stream.from_array(values, 10, channels=["x", "y"])
    x, y = bumps("spline", 5, values[:, 0]), bumps("spline", 5, values[:, 1])
    apart, joint = (cal.Basis(n=n, span=(0, 1))(stream) for n in (5, (5, 5)))
    np.testing.assert_allclose(apart, np.hstack([x, y]), atol=1e-6)
    np.testing.assert_allclose(joint, (x[:, :, None] * y[:, None]).reshape(50, 25), atol=1e-6)
    assert apart.channels.describe()["name"][6] == "y[1]"
    assert joint.channels.describe()["name"][7] == "x,y[1,2]"


def test_the_span_is_learnt_from_the_training_runs_and_saved(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.uniform(2, 5, (500, 1))
    run = cal.Run(cal.Stream.from_array(x, 10), cal.Stream.from_array(np.sin(2 * x), 10))
    cal.Encoder(cal.Basis(), cal.Lags(0, 0)).fit(run).save(tmp_path / "model")
    new = cal.Stream.from_array(np.array([[3.0], [x.max()], [90.0]]), 10)
    predicted = np.asarray(cal.load(tmp_path / "model").predict(new)).ravel()
    np.testing.assert_allclose(predicted, np.sin([6, 2 * x.max(), 2 * x.max()]), atol=0.03)


def test_angles_are_not_averaged_across_the_wrap():
    times = np.arange(100) / 50
    heading = cal.Stream.from_samples(np.tile([359.0, 1.0], 50), times, rate=5)
    basis = cal.Basis("circular", 8, span=(0, 360))
    np.testing.assert_allclose(basis(heading[2:]), basis.evaluate(np.zeros(8)), atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shape": "circular"}, "one whole turn"),
        ({"shape": "cubic"}, "shape must be"),
        ({"n": 3}, "4 or more"),
        ({"n": 5.0}, "whole number"),
        ({"span": (1, 1)}, "span must be"),
        ({"n": (5, 5), "shape": ("spline",) * 3}, "once for each column"),
        ({"n": (5, 5, 5)}, "takes 3 columns"),
        ({"n": (500, 500)}, "the limit"),
        ({"span": (100, 200)}, "all outside the span"),
        ({}, "column 1 of array is always 1"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(cal.InputError, match=message):
        cal.Basis(**settings)(cal.Stream.from_array(np.c_[X, np.ones(101)], 10))
