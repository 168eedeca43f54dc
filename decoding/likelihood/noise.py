"""A covariance that can be inverted, from fewer samples than it has entries.

The sample covariance has usable eigenvectors, but its large eigenvalues are too large and its
small ones too small. So each is replaced by the variance that held-out samples have along that
direction. Shared sources keep their size, as in a low-rank model, and the rest shrink to a floor.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from streams.compute.algebra import add_to_diagonals, column_sums, eigh
from streams.compute.devices import HOST, Array, Device, add_up, to_host
from streams.compute.memory import with_room
from streams.compute.resident import fetch
from streams.matrices import Matrix, Values
from streams.sources import block_bytes, spans

_FOLDS = 3
# No direction is trusted to be quieter than this share of a channel's own variance.
_FLOOR = 1e-3
_FEWEST_SAMPLES = 4 * _FOLDS
# The matrices that are held while one is decomposed, with the decomposition's own.
_MATRICES, _BY_CHANNELS = 10, 8


def whitener_bytes(count: int, width: int) -> int:
    """What `whitener` holds at once on the host, for `count` samples of `width` channels."""
    if count - count // _FOLDS >= width:
        return 8 * _BY_CHANNELS * width**2
    rank = min(count, width)
    return 8 * (count * width + count**2 + max(6 * rank**2, 2 * rank * width + 2 * width**2))


def _step(width: int, device: Device) -> int:
    """How many samples to take at a time."""
    return max(1, (block_bytes() // 4 if device.is_host else device.tile(0)) // width)


def whitener(residuals: Matrix, device: Device = HOST) -> Values:
    """W, (channels, channels), such that noise @ W has unit covariance: W Wᵀ = Σ⁻¹.

    `residuals` are (samples, channels), about zero and in the order of time. Column j of W is
    the whitened direction that lies nearest to channel j. Samples stream through a card, but one
    that cannot hold the decompositions leaves them to the processor.
    """
    count, width = residuals.shape
    working = 8 * _MATRICES * width * min(count, 3 * width // 2)
    with with_room(device, 2 * working + 16 * width**2).keeping(working + 16 * width**2) as kept:
        return _whitener(residuals, kept)


def _whitener(residuals: Matrix, device: Device) -> Values:
    xp, (count, width) = device.xp, residuals.shape
    step = _step(width, device)

    def blocks(first: int, last: int) -> Iterator[Array]:
        return (fetch(residuals, device, slice(*span)) for span in spans(first, last, step))

    power = add_up(xp.sum(each * each, axis=0, dtype=xp.float64) for each in blocks(0, count))
    spread = np.sqrt(to_host(power) / count)
    spread = np.maximum(spread, 1e-6 * spread.max() or 1.0)
    if count < _FEWEST_SAMPLES:
        return np.diag(1 / spread)
    units = device.put(spread)

    def samples(first: int, last: int) -> Iterator[Array]:
        return (each / units for each in blocks(first, last))

    edges = [fold * (count // _FOLDS) + min(fold, count % _FOLDS) for fold in range(_FOLDS + 1)]
    if count - count // _FOLDS < width:
        whole = xp.concat(list(samples(0, count)))
        products = whole @ whole.T
        folds = [_by_samples(products, *fold, device) for fold in pairwise(edges)]
        sizes, directions = _principal(products if count < width else whole.T @ whole, device)
        if count < width:
            directions = (directions / device.put(np.sqrt(sizes)[:, None])) @ whole
    else:
        by_fold = [add_up(each.T @ each for each in samples(*fold)) for fold in pairwise(edges)]
        products = add_up(by_fold)
        folds = [_by_channels(products, by_fold.pop(0), device) for _ in range(_FOLDS)]
        sizes, directions = _principal(products, device)
    del products
    gains = 1 / np.sqrt(_held_out_variances(folds, count, width))
    # Directions outside the samples' span share the smallest variance. So the matrix is the
    # largest gain times the identity, less a correction along the directions inside the span.
    directions = directions * device.put(np.sqrt(gains[-1] - gains[: len(sizes), None]))
    matrix = add_to_diagonals(directions.T @ directions, -float(gains[-1]), device)
    matrix /= -units[:, None]
    return to_host(matrix)


def _principal(products: Array, device: Device) -> tuple[Values, Array]:
    """The eigenvalues that are more than rounding, the largest first, and their vectors as rows.

    `products` may be overwritten.
    """
    sizes, vectors = eigh(products, device)
    real = np.flatnonzero(sizes > 1e-9 * sizes[-1])[::-1]
    return sizes[real], device.xp.take(vectors, device.put(real), axis=0)


def _by_samples(products: Array, first: int, last: int, device: Device) -> tuple[Values, float]:
    """The power of samples [first, last) along the others' principal directions, and in all.

    `products` are those of all pairs of samples.
    """
    xp, rest = device.xp, device.put(np.r_[:first, last : products.shape[0]])
    others = xp.take(products, rest, axis=1)
    sizes, vectors = _principal(xp.take(others, rest, axis=0), device)
    along = to_host(column_sums(others[first:last, :] @ vectors.T, device, squared=True))
    return along / sizes, float(xp.linalg.trace(products[first:last, first:last]))


def _by_channels(products: Array, held: Array, device: Device) -> tuple[Values, float]:
    """The same, from the products of all pairs of channels: in all samples, and in those `held`."""
    vectors = _principal(products - held, device)[1]
    along = device.xp.vecdot(vectors @ held, vectors)
    return to_host(along), float(device.xp.linalg.trace(held))


def _held_out_variances(folds: list[tuple[Values, float]], count: int, width: int) -> Values:
    """Along the first, the second, … principal direction of the other samples."""
    from scipy.optimize import isotonic_regression

    power = np.zeros(width)
    for along, total in folds:
        power[: len(along)] += along
        power[len(along) :] += (total - along.sum()) / max(1, width - len(along))
    variances = isotonic_regression(power / count, increasing=False).x
    return np.asarray(np.maximum(variances, _FLOOR))


def autocorrelation(
    runs: Sequence[Matrix], matrix: NDArray[np.float32], lags: int, device: Device
) -> Values:
    """Of `run @ matrix` at 0 to `lags` samples, pooled over channels and within runs.

    Invalid samples hold zero.
    """
    device = with_room(device, 2 * matrix.nbytes)
    xp, whitening, width = device.xp, device.put(matrix), len(matrix)
    step = max(16 * lags, _step(width, device))
    total = device.zeros((lags + 1,), np.float64)
    for run in runs:
        for first, last in spans(0, len(run), step):
            flat = xp.reshape(device.put(run[first : last + lags]) @ whitening, (-1,))
            for lag in range(min(lags + 1, len(run) - first)):
                size = (min(last, len(run) - lag) - first) * width
                total[lag] += xp.vecdot(flat[:size], flat[lag * width : lag * width + size])
    sums = to_host(total)
    return np.asarray(sums / sums[0] if sums[0] > 0 else np.eye(1, lags + 1)[0])
