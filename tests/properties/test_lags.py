from fractions import Fraction

import numpy as np
import reference
from hypothesis import given
from hypothesis import strategies as st

import calcarine as cal
from encoding.design.bands import Band

FIRSTS, SPANS = st.integers(-6, 6), st.integers(0, 4)


@given(st.integers(1, 3000), FIRSTS, SPANS)
def test_lags_typed_in_seconds_include_both_ends(milliseconds, first, span):
    lags = cal.Lags(first * milliseconds / 1000, (first + span) * milliseconds / 1000)
    assert lags.samples(Fraction(1000, milliseconds)) == range(first, first + span + 1)


@given(FIRSTS, SPANS, st.integers(1, 12), st.integers(1, 12), st.booleans())
def test_blocks_see_rest_beyond_a_run_however_short_it_is(first, span, length, block, categorical):
    features = 1.0 + np.arange(2 * length).reshape(length, 2)
    band = Band("x", 2, first, first + span, categorical=categorical)
    centre, rest = np.array([0.5, -2]), np.array([100.0, 200])
    windows = [
        band.window(features, start, min(start + block, length), centre, rest, float)
        for start in range(0, length, block)
    ]
    rows = np.vstack([np.hstack(band.terms_of(window)) for window in windows])
    expected = reference.lagged(features, band.lags, 0 if categorical else rest)
    np.testing.assert_array_equal(rows + np.tile(centre, span + 1), expected)


@given(FIRSTS, SPANS, st.lists(st.integers(12, 60), min_size=2, max_size=4), st.integers(1, 70))
def test_runs_of_any_length_are_lagged_one_by_one(first, span, lengths, chunk):
    rng, lags = np.random.default_rng(sum(lengths)), range(first, first + span + 1)
    stimuli = [rng.standard_normal((n, 2)) + 3 * at for at, n in enumerate(lengths)]
    responses = [rng.standard_normal((n, 1)) for n in lengths]
    runs = [
        cal.Run(*(cal.Stream.from_array(values, 1, chunk=chunk) for values in pair))
        for pair in zip(stimuli, responses, strict=True)
    ]
    model = cal.Encoder(
        cal.Raw(),
        cal.Lags(first, first + span),
        cal.RidgeCV([2.0]),
        cleaning=cal.Cleaning(None, "run", False),
        standardize=False,
    ).fit(runs)
    X = np.vstack([reference.lagged(each, lags, each.mean(axis=0)) for each in stimuli])
    baselines = np.repeat(np.eye(len(runs)), lengths, axis=0)
    weights, _ = reference.ridge(X, np.vstack(responses), 2.0, baselines)
    np.testing.assert_allclose(np.ravel(model.weights().values), weights.ravel(), atol=1e-8)
