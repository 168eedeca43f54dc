"""A covariance that can be inverted, from fewer samples than it has entries.

The sample covariance has usable eigenvectors, but its large eigenvalues are too large and its
small ones too small. So each is replaced by the variance that held-out samples have along that
direction. Shared sources keep their size, as in a low-rank model, and the rest shrink to a floor.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_FOLDS = 3
# No direction is trusted to be quieter than this share of a channel's own variance.
_FLOOR = 1e-3
_FEWEST_SAMPLES = 4 * _FOLDS


def whitener(residuals: NDArray[Any]) -> NDArray[np.float64]:
    """W, (channels, channels), such that noise @ W has unit covariance: W Wᵀ = Σ⁻¹.

    `residuals` are (samples, channels), about zero and in the order of time. Column j of W is
    the whitened direction that lies nearest to channel j.
    """
    spread = np.sqrt(np.mean(np.square(residuals), axis=0, dtype=np.float64))
    spread = np.maximum(spread, 1e-6 * spread.max() or 1.0)
    if len(residuals) < _FEWEST_SAMPLES:
        return np.diag(1 / spread)
    samples = residuals / spread
    wide = len(samples) < samples.shape[1]
    products = samples @ samples.T if wide else samples.T @ samples
    sizes, directions = _principal(products)
    directions = samples.T @ (directions / np.sqrt(sizes)) if wide else directions
    gains = 1 / np.sqrt(_held_out_variances(samples, products))
    # Directions outside the samples' span share the smallest variance. So the matrix is the
    # largest gain times the identity, less a correction along the directions inside the span.
    directions = directions * np.sqrt(gains[-1] - gains[: len(sizes)])
    matrix = -(directions @ directions.T)
    matrix[np.diag_indices_from(matrix)] += gains[-1]
    return np.asarray(matrix / spread[:, None])


def _principal(products: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The eigenvalues that are more than rounding, the largest first, and their vectors."""
    sizes, vectors = np.linalg.eigh(products)
    real = np.flatnonzero(sizes > 1e-9 * sizes[-1])[::-1]
    return sizes[real], vectors[:, real]


def _held_out_variances(samples: NDArray[Any], products: NDArray[Any]) -> NDArray[np.float64]:
    """Along the first, the second, … principal direction of the other samples.

    `products` are those of all pairs of channels, or of samples if they are fewer.
    """
    from scipy.optimize import isotonic_regression

    count, width = samples.shape
    power = np.zeros(width)
    if count - count // _FOLDS < width <= count:
        products = samples @ samples.T
    for rows in np.array_split(np.arange(count), _FOLDS):
        held = samples[rows]
        if count - count // _FOLDS < width:
            others = np.delete(products, rows, axis=1)
            sizes, vectors = _principal(np.delete(others, rows, axis=0))
            along = np.sum((others[rows] @ vectors) ** 2, axis=0) / sizes
        else:
            along = np.sum((held @ _principal(products - held.T @ held)[1]) ** 2, axis=0)
        power[: len(along)] += along
        power[len(along) :] += (np.vdot(held, held) - along.sum()) / max(1, len(power) - len(along))
    variances = isotonic_regression(power / len(samples), increasing=False).x
    return np.asarray(np.maximum(variances, _FLOOR))


def autocorrelation(runs: list[NDArray[Any]], lags: int) -> NDArray[np.float64]:
    """At 0 to `lags` samples, pooled over channels and within runs. Invalid samples hold zero."""
    sums = np.array(
        [
            sum(float(np.vdot(run[lag:], run[: len(run) - lag])) for run in runs if len(run) > lag)
            for lag in range(lags + 1)
        ],
        np.float64,
    )
    return np.asarray(sums / sums[0] if sums[0] > 0 else np.eye(1, lags + 1)[0])
