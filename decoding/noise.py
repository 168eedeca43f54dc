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
    variances, directions = held_out_spectrum(residuals / spread.astype(residuals.dtype))
    return np.asarray((directions / np.sqrt(variances)) @ directions.T / spread[:, None])


def held_out_spectrum(samples: NDArray[Any]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The held-out variance along each principal direction, rising, and those directions."""
    from scipy.optimize import isotonic_regression

    parts = [(part.T @ part).astype(np.float64) for part in np.array_split(samples, _FOLDS)]
    total = np.sum(parts, axis=0)
    variances = np.zeros(len(total))
    for part in parts:
        directions = np.linalg.eigh(total - part)[1]
        variances += np.einsum("ij,ij->j", directions, part @ directions) / len(samples)
    sizes, directions = np.linalg.eigh(total)
    variances = isotonic_regression(variances).x
    unseen = sizes <= 1e-6 * sizes[-1]  # no order among these means anything
    if unseen.any():
        variances[unseen] = variances[unseen].mean()
    return np.maximum(variances, _FLOOR), directions


def autocorrelation(runs: list[NDArray[Any]], lags: int) -> NDArray[np.float64]:
    """At 0 to `lags` samples, pooled over channels and within runs. Invalid samples hold zero."""
    sums = np.array(
        [
            sum(float(np.vdot(run[lag:], run[: len(run) - lag])) for run in runs if len(run) > lag)
            for lag in range(lags + 1)
        ],
        np.float64,
    )
    return sums / sums[0] if sums[0] > 0 else np.eye(1, lags + 1)[0]
