"""The weightings of the bands that banded ridge tries."""

import numpy as np

from streams.matrices import Values

# A band that is "off" keeps this share, so that its penalty stays finite.
OFF = 1e-4
_MANY_BANDS = 6


def default_candidates(n_bands: int) -> int:
    return 1 if n_bands == 1 else min(4 * n_bands, 2 * n_bands + 16)


def learns_weightings(n_bands: int) -> bool:
    """Whether by default each target learns its own, as no list could cover so many bands."""
    return n_bands >= _MANY_BANDS


def band_weightings(sizes: Values, count: int) -> Values:
    """γ, (candidates, bands), for bands whose columns have total variance `sizes`.

    The first candidate is plain ridge, so banding can only add to it. The others share out the
    variance of the prediction, whatever the bands' units and widths: evenly, to each band
    alone, and then in mixtures, each as far as can be from those before it.
    """
    n_bands = len(sizes)
    if count == 1 or n_bands == 1 or not sizes.any():
        return np.ones((1, n_bands))
    sizes = np.where(sizes > 0, sizes, sizes.max())
    shares = [sizes / sizes.sum()]
    pool = np.random.default_rng(0).exponential(size=(64 * count, n_bands))
    pool = np.concatenate([pool, pool**3])
    fixed = [np.ones(n_bands), *np.maximum(np.eye(n_bands), OFF)]
    pool = np.maximum(pool / pool.sum(axis=1, keepdims=True), OFF)
    shares += [
        share / share.sum() for share in fixed if not np.allclose(share / share.sum(), shares[0])
    ]
    # Cube roots make small shares count: a band at 1% still moves the fit.
    roots, nearest = np.cbrt(pool), np.full(len(pool), np.inf)
    for index in range(count - 1):
        nearest = np.minimum(nearest, np.linalg.norm(roots - np.cbrt(shares[index]), axis=1))
        if index == len(shares) - 1:
            shares.append(pool[nearest.argmax()])
    return np.asarray(np.array(shares[:count]) * sizes.sum() / sizes)
