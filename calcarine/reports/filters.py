"""What each regressor's fit says of a channel's tuning, as weights by lag and feature."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import calcarine as cal  # `volterra` loads on first use, as it brings scikit-learn
from encoding.design.bands import band_slices
from encoding.model import Model
from encoding.solvers.kernel.function import TILE, KernelFit
from encoding.solvers.ridge.solution import Solution
from encoding.solvers.volterra.ensemble import Boosted
from encoding.solvers.windowed import GeneralSolution, Linear
from streams.sources import spans

Filters = list[NDArray[Any]]
"""For each feature space, (channels, lags, features)."""

_MOST_DECOMPOSED, _DECOMPOSING_OPERATIONS = 200, 2e10


def is_linear(model: Model) -> bool:
    return isinstance(model.solution, Solution) or isinstance(model.regressor, Linear)


def has_filters(model: Model) -> bool:
    return is_linear(model) or isinstance(model.regressor, KernelFit | Boosted)


def linear_filters(
    model: Model, channels: NDArray[np.intp], resources: Mapping[str, Any]
) -> Filters:
    """The weights or, of a nonlinear fit, its slope at the mean stimulus."""
    spaces = model.design.spaces
    if is_linear(model):
        weights = (model.weights(name, channels=channels, **resources) for name in spaces)
        filters = [each.values.transpose(2, 0, 1) for each in weights]
    elif isinstance(model.regressor, KernelFit):
        assert isinstance(model.solution, GeneralSolution)
        slopes = _kernel_slopes(model.regressor, channels) * model.solution.factors
        filters = []
        for band, place in zip(model.design.bands, band_slices(model.design.bands), strict=True):
            terms = slopes[:, place].reshape(len(channels), band.n_terms, band.width)
            filters.append(terms if band.basis is None else band.basis @ terms)
    else:
        slopes = np.array([cal.volterra(model, int(each)).kernel(1).ravel() for each in channels])
        filters = _by_space(model, slopes)
    return [each * spread for each, spread in zip(filters, _spreads(model), strict=True)]


def quadratic_filters(
    model: Model, ranked: NDArray[np.intp]
) -> tuple[NDArray[np.intp], Filters, NDArray[np.float64]]:
    """For as many of the `ranked` channels as is quick: the second-order kernel's leading
    eigenvector, and its eigenvalue. A complex cell has no slope, and shows only here."""
    fit = None if is_linear(model) else model.regressor
    curved = isinstance(fit, KernelFit) and fit.kernel.name == "polynomial"
    size = sum(band.n_lags * band.width for band in model.design.bands)
    channels, vectors, values, left = [], [], [], _DECOMPOSING_OPERATIONS
    for channel in ranked[:_MOST_DECOMPOSED] if curved or isinstance(fit, Boosted) else ():
        series = None if curved else cal.volterra(model, int(channel))
        units = len(model.regressor.centres if series is None else series.network.outputs)
        left -= 10 * units * size * min(units, size)
        if left < 0:
            break
        series = series or cal.volterra(model, int(channel))
        if series.order > 1 and len(found := series.components(2, 1)):
            channels.append(channel)
            vectors.append(found.vectors[0].ravel())
            values.append(found.values[0])
    filters = _by_space(model, np.reshape(vectors, (len(vectors), size)))
    return np.array(channels, np.intp), filters, np.array(values)


def _by_space(model: Model, rows: NDArray[Any]) -> Filters:
    bands = model.design.bands
    parts = np.split(rows, np.cumsum([band.n_lags * band.width for band in bands])[:-1], axis=1)
    return [p.reshape(len(rows), b.n_lags, b.width) for p, b in zip(parts, bands, strict=True)]


def _spreads(model: Model) -> list[Any]:
    """What makes features of different units comparable. Events stay in their own."""
    solution, bands = model.solution, model.design.bands
    if isinstance(solution, Solution):
        spreads = [np.nan_to_num(each, posinf=0) for each in solution.scales]
    else:
        inverse = 1 / np.where(solution.factors > 0, solution.factors, np.inf)
        spreads = [inverse[at][: b.width] for at, b in zip(band_slices(bands), bands, strict=True)]
    return [
        1 if b.categorical else s.astype(np.float32) for b, s in zip(bands, spreads, strict=True)
    ]


def _kernel_slopes(fit: KernelFit, channels: NDArray[np.intp]) -> NDArray[np.float64]:
    """∇ Σ_j a_j φ(w_j·x + b_j) = Σ_j a_j φ′(b_j) w_j at x = 0, for `channels` in rising order."""
    edges = np.cumsum([0, *map(len, fit.blocks)])
    rows = []
    for block, first, last in zip(fit.blocks, edges, edges[1:], strict=False):
        if len(inside := channels[(channels >= first) & (channels < last)] - first):
            rows.append(block[inside[0] : inside[-1] + 1][inside - inside[0]])
    duals, kernel = np.concatenate(rows), fit.kernel
    slopes = np.zeros((len(channels), fit.centres.shape[1]))
    for first, last in spans(0, len(fit.centres), max(64, TILE // slopes.shape[1])):
        weights, biases = kernel.affine(fit.centres[first:last])
        if kernel.name == "rbf":
            gains = np.exp(biases)
        elif kernel.name == "tanh":
            gains = 1 - np.tanh(biases) ** 2
        else:
            gains = kernel.degree * biases ** (kernel.degree - 1)
        slopes += (duals[:, first:last] * gains) @ weights
    return slopes
