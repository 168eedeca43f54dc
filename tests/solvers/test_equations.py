"""The core of each ridge solver, called by itself."""

import doctest

import numpy as np
import pytest
import scipy.linalg

from encoding.solvers.ridge import equations

ALPHA = np.array([30.0, 0.1, 30.0, 2.0])
each_shape = pytest.mark.parametrize("shape", [(40, 12), (12, 40)], ids=["long", "wide"])


def problem(shape):
    rng = np.random.default_rng(0)
    X = rng.standard_normal(shape)
    X[:, -1] = X[:, 0]
    return X, rng.standard_normal((len(X), len(ALPHA))), rng.uniform(0.2, 5, shape[1])


def by_scipy(X, Y, factors):
    pairs = zip(ALPHA, Y.T, strict=True)
    return [scipy.linalg.solve(X.T @ X + np.diag(a / factors**2), X.T @ y) for a, y in pairs]


@each_shape
@pytest.mark.parametrize("n_baselines", [0, 1])
def test_dual(shape, n_baselines):
    X, Y, _ = problem(shape)
    X -= n_baselines * X.mean(axis=0)
    baselines = np.full((n_baselines, len(X)), len(X) ** -0.5)
    values, vectors = equations.kernel_spectrum(X @ X.T, baselines)
    assert vectors.shape == (len(X) - n_baselines, len(X))
    np.testing.assert_allclose(baselines @ vectors.T, 0, atol=1e-12)
    dual = equations.solve_spectral(Y.T @ vectors.T, values, ALPHA, vectors)
    np.testing.assert_allclose(dual @ X, by_scipy(X, Y, np.ones(shape[1])), atol=1e-10)


@each_shape
def test_primal(shape):
    X, Y, factors = problem(shape)
    scaled = X * factors
    values, vectors, to_weights = equations.design_spectrum(X, scaled.T @ scaled, factors)
    singular = scipy.linalg.svdvals(scaled)
    np.testing.assert_allclose(values[::-1], singular[singular > 1e-8] ** 2)
    weights = equations.solve_spectral(Y.T @ vectors.T, values, ALPHA, to_weights)
    np.testing.assert_allclose(weights, by_scipy(X, Y, factors), atol=1e-10)


@each_shape
def test_moments(shape):
    X, Y, factors = problem(shape)
    values, axes = equations.gram_spectrum(X.T @ X * np.outer(factors, factors), factors)
    weights = equations.solve_spectral(Y.T @ X @ axes.T, values, ALPHA, axes)
    np.testing.assert_allclose(weights, by_scipy(X, Y, factors), atol=1e-10)


@each_shape
@pytest.mark.parametrize("rank", [4, 12])
def test_iterative(shape, rank):
    X, Y, _ = problem(shape)
    probes = np.random.default_rng(1).standard_normal((rank, shape[1]))

    def scatter(rows):
        return rows @ X.T @ X

    values, axes = equations.sketch_spectrum(scatter, probes)
    strongest = scipy.linalg.svdvals(X)[: len(values)] ** 2
    assert np.all(values[::-1] < strongest + 1e-8)
    if rank == min(shape):
        np.testing.assert_allclose(values[::-1], strongest)
    weights = equations.solve_sketched(scatter, Y.T @ X, ALPHA, values, axes, tol=1e-12)
    np.testing.assert_allclose(weights, by_scipy(X, Y, np.ones(shape[1])), atol=1e-9)


def test_the_example_runs():
    assert tuple(doctest.testmod(equations)) == (0, 3)
