"""What each regressor's fit says of a channel's tuning, as weights by lag and feature."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import calcarine as cal  # `volterra` loads on first use, as it brings scikit-learn
from encoding.model import Model
from streams.compute.devices import resolve_device

Filters = list[NDArray[Any]]
"""For each feature space, (channels, lags, features)."""

_MOST_DECOMPOSED, _DECOMPOSING_OPERATIONS = 200, 2e10
_A_DIRECTION = 1e6  # operations for each column


def linear_filters(
    model: Model, channels: NDArray[np.intp], resources: Mapping[str, Any]
) -> Filters:
    """The weights or, of a nonlinear fit, its slope at the mean stimulus.

    Each is for the unit in which its feature was fitted, so that they compare. Events keep theirs.
    """
    fit, filters = model.solution, []
    if fit.is_linear:
        names = model.design.spaces
        slopes = [model.weights(name, channels=channels, **resources).values for name in names]
    else:
        terms = fit.slopes(channels, resolve_device("cpu"))
        slopes = [band.by_lag(each) for band, each in zip(fit.bands, terms, strict=True)]
    for band, each, unit in zip(fit.bands, slopes, fit.units, strict=True):
        filters.append(each.transpose(2, 0, 1) * (1 if band.categorical else unit.astype("f4")))
    return filters


def quadratic_filters(
    model: Model, ranked: NDArray[np.intp]
) -> tuple[NDArray[np.intp], Filters, NDArray[np.float64]]:
    """For as many of the `ranked` channels as is quick: the second-order kernel's leading
    eigenvector, and its eigenvalue. A complex cell has no slope, and shows only here."""
    size = sum(band.n_lags * band.width for band in model.design.bands)
    channels, vectors, values, left = [], [], [], _DECOMPOSING_OPERATIONS
    for channel in ranked[:_MOST_DECOMPOSED] if model.solution.degree > 1 else ():
        series = cal.volterra(model, int(channel))
        units = len(series.network.outputs)
        left -= 10 * units * size * min(units, size)
        if left < 0:
            break
        if series.order > 1 and len(found := series.components(2, 1)):
            channels.append(channel)
            vectors.append(found.vectors[0].ravel())
            values.append(found.values[0])
    filters = _by_space(model, np.reshape(vectors, (len(vectors), size)))
    return np.array(channels, np.intp), filters, np.array(values)


def leading_directions(model: Model, ranked: NDArray[np.intp]) -> tuple[NDArray[np.intp], Filters]:
    """For as many of the `ranked` channels as is quick, that of a learned kernel's gradients."""
    size, fit = sum(band.n_lags * band.width for band in model.design.bands), model.solution
    count = min(_MOST_DECOMPOSED, int(_DECOMPOSING_OPERATIONS / (_A_DIRECTION * (size + 200))))
    chosen = ranked[:count] if fit.has_gradients and fit.degree < 2 else ranked[:0]
    found = {int(each): cal.kernel_directions(model, int(each), 1) for each in chosen}
    vectors = {channel: each.vectors[0] for channel, each in found.items() if len(each)}
    rows = np.reshape(list(vectors.values()), (len(vectors), size))
    return np.array(list(vectors), np.intp), _by_space(model, rows)


def _by_space(model: Model, rows: NDArray[Any]) -> Filters:
    bands = model.design.bands
    parts = np.split(rows, np.cumsum([band.n_lags * band.width for band in bands])[:-1], axis=1)
    return [p.reshape(len(rows), b.n_lags, b.width) for p, b in zip(parts, bands, strict=True)]
