"""Gaussian fields on a map of features, as priors on its weights.

A pool is a Gaussian average of a map's cells, at one of three levels of blur. With a row mₐ for
each pool, a field g gives each channel of the map weights whose covariance between cells is

    C = Σₐ g(a)² · share(a's level) · mₐ mₐᵀ

One coarse pool alone is the plain Gaussian readout, in which all channels have the same spatial
weights. The finer ones let the weights vary within the field.
"""

import numpy as np

from encoding.features.maps import FeatureMap
from streams.matrices import Indices, Values

# Places a side, and the blur in frame heights. The finest level leaves the cells as they are.
_LEVELS = ((7, 0.0), (5, 0.13), (3, 0.25))
# Places a side, and the Gaussian's standard deviation in frame heights.
_FIELDS = ((3, 0.5), (5, 0.3), (7, 0.18), (7, 0.1))

N_LEVELS = len(_LEVELS)
LEVEL_OF_SITE: Indices = np.repeat(np.arange(N_LEVELS), [side**2 for side, _ in _LEVELS])
"""A site is a place at a level. The pools of every map lie on the same sites."""


def _places(rows: int, columns: int, aspect: float) -> Values:
    """(cells, 2): x and y in frame heights, by row and then column."""
    row, column = np.indices((rows, columns)).reshape(2, -1) + 0.5
    return np.stack([column / columns * aspect, row / rows], axis=1)


def _squared_distances(first: Values, second: Values) -> Values:
    return np.asarray(((first[:, None] - second) ** 2).sum(axis=2))


def _gaussians(centres: Values, sizes: Values | float, places: Values) -> Values:
    """(centres, places), each with 1 as its highest value."""
    distances = _squared_distances(centres, places)
    distances -= distances.min(axis=1, keepdims=True)
    return np.asarray(np.exp(-distances / (2 * np.reshape(sizes, (-1, 1)) ** 2)))


def candidate_fields(aspect: float) -> Values:
    """(fields, 3): x, y and size in frame heights. The first is the whole map, of infinite size."""
    grids = [np.c_[_places(side, side, aspect), np.full(side**2, size)] for side, size in _FIELDS]
    return np.concatenate([[[aspect / 2, 0.5, np.inf]], *grids])


def site_weights(fields: Values, aspect: float) -> Values:
    """g², (fields, sites)."""
    sites = np.concatenate([_places(side, side, aspect) for side, _ in _LEVELS])
    return _gaussians(fields[:, :2], fields[:, 2], sites) ** 2


def pools_of(layer: FeatureMap) -> tuple[Values, Indices]:
    """The pools' weights on the cells, (pools, cells), and each one's site."""
    cells = _places(layer.rows, layer.columns, layer.aspect)
    finest, *coarser = (_places(side, side, layer.aspect) for side, _ in _LEVELS)
    blurred = np.concatenate(
        [_gaussians(at, blur, cells) for at, (_, blur) in zip(coarser, _LEVELS[1:], strict=True)]
    )
    pools = np.concatenate([np.eye(len(cells)), blurred / blurred.sum(axis=1, keepdims=True)])
    nearest = _squared_distances(cells, finest).argmin(axis=1)
    return pools, np.r_[nearest, len(finest) + np.arange(len(blurred))]


def square_root(pools: Values, variances: Values, moments: Values, slack: float) -> Values:
    """R, (cells, directions), with R Rᵀ ≈ C for these `variances` of the pools.

    `moments` are the features' covariance between cells. The weakest directions are left out, as
    long as they hold no more than `slack` of the variance that C predicts.
    """
    values, vectors = np.linalg.eigh((pools.T * variances) @ pools)
    root = vectors * np.sqrt(np.maximum(values, 0))
    held, turn = np.linalg.eigh(root.T @ moments @ root)
    dropped = int(np.sum(np.cumsum(np.maximum(held, 0)) <= slack))
    return np.asarray(root @ turn[:, min(dropped, len(held) - 1) :])
