"""Exact held-out errors for every fold and penalty, from one eigendecomposition.

With K = U diag(λ) Uᵀ, the fit to all samples leaves residuals r = G y, where
G = I − U diag(λ / (λ + α)) Uᵀ. The fit without the samples b leaves (G_bb)⁻¹ r_b on them.
Baselines are directions with λ = ∞, which keeps them unpenalised and the identity exact.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoding.solvers.search import Indices, rows_of
from encoding.solvers.spectrum import generalised_loss
from streams.devices import Array, Device, to_host
from streams.matrices import Matrix
from streams.records import storable
from streams.threads import run_jobs

_SHORTEST_THREADED = 100
# Beyond this share of rounding error in G_bb⁻¹, a held-out error could come out far too small.
_MOST_ERROR = 0.1


@dataclass(frozen=True, eq=False)
class HeldOut:
    """A fold: the samples that it does not train on, of which the first `tested` are scored."""

    samples: Indices
    tested: int
    unseen: Indices
    """The baselines that none of its training samples share."""

    def of(self, array: Array, device: Device) -> Array:
        """Its columns of an (anything, samples) array."""
        first = int(self.samples[0])
        if np.array_equal(self.samples, np.arange(first, first + len(self.samples))):
            return array[:, first : first + len(self.samples)]
        return device.xp.take(array, device.put(self.samples), axis=1)


@storable("sample factor")
@dataclass(frozen=True, eq=False)
class SampleFactor:
    values: NDArray[np.float64]
    """λ, (directions,), with the baselines first."""
    vectors: Matrix
    """Uᵀ, (directions, samples)."""
    to_weights: Matrix | None
    """(directions, columns), or None where the coefficients are dual."""
    alphas: NDArray[np.float64]
    corrections: list[Matrix]
    """For each penalty, every fold's G_bb⁻¹ − I, one under the other. Empty if unresolved."""
    smoothness: NDArray[np.float64]
    """Each direction's correlation with itself one sample later."""


def _filter(
    values: NDArray[np.float64], alpha: float, n_samples: int, dtype: Any
) -> tuple[int, NDArray[np.float64]]:
    """(c, t) such that G = c I + U diag(t) Uᵀ, with the c that keeps t from cancelling it."""
    if (values > 0).any():
        # Below this the fit no longer changes, but rounding errors grow.
        floor = np.finfo(dtype).eps ** 0.6 * values[values > 0].min()
        alpha = max(alpha, floor) if np.isfinite(floor) else alpha
    left = alpha / (values + alpha)
    if len(values) == n_samples and left.mean() < 0.5:
        return 0, left
    with np.errstate(divide="ignore"):
        fitted = 1 / (1 + alpha / values)
    return 1, -np.where(fitted < 1e-12, 0, fitted)


def _inverse(matrix: Array, xp: Any) -> Array:
    """The inverse of a positive definite matrix, by halves, so that products do the work."""
    half = matrix.shape[0] // 2
    if half < 32:
        return xp.linalg.inv(matrix)
    first = _inverse(matrix[:half, :half], xp)
    carried = matrix[half:, :half] @ first
    inverse = xp.empty_like(matrix)
    inverse[half:, half:] = _inverse(matrix[half:, half:] - carried @ matrix[:half, half:], xp)
    inverse[half:, :half] = -(inverse[half:, half:] @ carried)
    inverse[:half, half:] = inverse[half:, :half].T
    inverse[:half, :half] = first - carried.T @ inverse[half:, :half]
    return inverse


def prepare_folds(
    values: NDArray[np.float64],
    vectors: Array,
    alphas: NDArray[np.float64],
    folds: list[HeldOut],
    device: Device,
    dtype: Any,
) -> tuple[list[Matrix], NDArray[np.float64]]:
    """The `corrections` and the `smoothness` of a SampleFactor."""
    xp = device.xp
    n_samples = vectors.shape[1]
    sizes = np.cumsum([0, *(len(fold.samples) for fold in folds)])
    widest = max((fold.tested for fold in folds), default=0)
    corrections = [np.zeros((sizes[-1], widest), dtype) for _ in alphas]
    filters = [_filter(values, alpha, n_samples, dtype) for alpha in alphas]
    unresolved: set[int] = set()

    def prepare(fold: HeldOut, start: int) -> None:
        own = xp.asarray(fold.of(vectors, device), copy=True)
        weighted = xp.empty_like(own)  # reused, as fresh pages cost as much as the product
        identity = device.put(np.eye(len(fold.samples)))
        # A baseline with no training samples is fitted to the held-out ones.
        unseen = xp.astype(xp.take(own, device.put(fold.unseen), axis=0), xp.float64)
        anchor = unseen.T @ unseen
        for penalty, (shift, weights) in enumerate(filters):
            weighted[...] = own
            weighted *= device.put(np.sqrt(np.abs(weights))[:, None], dtype)
            product = xp.astype(weighted.T @ weighted, xp.float64)
            block = anchor + (identity - product if shift else product)
            with device.checked(), np.errstate(all="ignore"):
                inverse = _inverse(block + 1e-15 * identity, xp)
                size = float(xp.linalg.matrix_norm(inverse) * xp.max(xp.abs(product)))
            if not size * np.finfo(dtype).eps < _MOST_ERROR:
                unresolved.add(penalty)
                continue
            correction = to_host((inverse - identity)[:, : fold.tested])
            corrections[penalty][start : start + len(correction), : fold.tested] = correction

    jobs = [partial(prepare, fold, start) for fold, start in zip(folds, sizes, strict=False)]
    if widest < _SHORTEST_THREADED:
        for job in jobs:
            job()
    else:
        run_jobs([jobs], device)
    for penalty in unresolved:
        corrections[penalty] = np.zeros((0, 0), dtype)
    return corrections, _lag_products(vectors, device)


def _lag_products(rows: Array, device: Device) -> NDArray[np.float64]:
    return to_host(device.xp.vecdot(rows[:, 1:], rows[:, :-1])).astype(np.float64)


class SampleCandidate:
    """A SampleFactor applied to responses (targets, samples) that are about their baselines."""

    def __init__(
        self,
        factor: SampleFactor,
        folds: list[HeldOut],
        responses: Array,
        freedom: int,
        device: Device,
    ) -> None:
        self.factor, self.folds, self.freedom, self.device = factor, folds, freedom, device
        self.alphas, self.validated = factor.alphas, bool(folds)
        self.responses, self.vectors = responses, device.put(np.asarray(factor.vectors))
        self.dtype = factor.vectors.dtype
        self.coordinates = responses @ self.vectors.T
        self.tested = tested_squares(responses, folds, device)

    def estimate(self) -> NDArray[np.float64]:
        """Generalised cross-validation, with each target's noise taken to be autoregressive.

        Smooth noise has more power along smooth directions, so fitting those overfits sooner.
        """
        device, dtype, xp = self.device, self.dtype, self.device.xp
        values = np.where(np.isfinite(self.factor.values), self.factor.values, 0)
        squares = to_host(xp.vecdot(self.responses, self.responses)).astype(np.float64)
        memory = np.clip(_lag_products(self.responses, device) / squares, -0.9, 0.9)[:, None]
        smoothness = device.put(self.factor.smoothness, dtype)
        noise = 1 / (device.put(1 + memory**2, dtype) - device.put(2 * memory, dtype) * smoothness)
        outside = max(self.freedom - int(np.count_nonzero(values)), 0)
        kept = device.put(values > 0, dtype)
        total = to_host(noise @ kept)[:, None] + outside / (1 + memory**2)
        fitted = device.put(values / (values + self.alphas[:, None]), dtype).T
        explained = to_host((self.coordinates * self.coordinates) @ (fitted * (2 - fitted)))
        return generalised_loss(squares, explained, to_host(noise @ fitted) / total)

    def loss(self, penalty: int, targets: Indices) -> NDArray[np.float64]:
        if not len(self.factor.corrections[penalty]):
            return np.full(len(targets), np.inf)
        device, xp = self.device, self.device.xp
        responses = rows_of(self.responses, targets, device)
        shift, weights = _filter(
            self.factor.values, self.alphas[penalty], responses.shape[1], self.dtype
        )
        # Under a huge penalty only the baselines, which come first, are left.
        used = int(np.flatnonzero(weights).max(initial=0)) + 1
        coordinates = rows_of(self.coordinates[:, :used], targets, device)
        filtered = (coordinates * device.put(weights[:used], self.dtype)) @ self.vectors[:used, :]
        corrections = device.put(np.asarray(self.factor.corrections[penalty]))
        # The gain over predicting zero keeps its precision where the losses themselves would not.
        gain, start = device.zeros((len(targets),), np.float64), 0
        for fold in self.folds:
            measured, change = fold.of(responses, device), fold.of(filtered, device)
            correction = corrections[start : start + len(fold.samples), : fold.tested]
            start += len(fold.samples)
            excess = (measured + change if shift else change) @ correction
            excess += change[:, : fold.tested]
            measured = measured[:, : fold.tested]
            if not shift:
                excess -= measured
            # The held-out residual is measured + excess.
            both = 2 * xp.vecdot(measured, excess) + xp.vecdot(excess, excess)
            gain -= xp.astype(both, xp.float64)
        return np.asarray(self.tested[targets] - to_host(gain))

    def coefficients(self, penalties: Indices, targets: Indices) -> NDArray[Any]:
        device, values = self.device, self.factor.values
        # Directions with λ = 0 add nothing to a prediction but rounding error.
        shrinkage = device.put((values > 0) / (values + self.alphas[:, None]), self.dtype)
        shrunk = device.xp.take(shrinkage, device.put(penalties), axis=0)
        shrunk *= rows_of(self.coordinates, targets, device)
        if self.factor.to_weights is None:
            return to_host(shrunk @ self.vectors)
        return to_host(shrunk @ device.put(np.asarray(self.factor.to_weights)))


def tested_squares(responses: Array, folds: list[HeldOut], device: Device) -> NDArray[np.float64]:
    """Each target's sum of squares over the samples that are scored."""
    squares = np.zeros(responses.shape[0])
    for fold in folds:
        scored = fold.of(responses, device)[:, : fold.tested]
        squares += to_host(device.xp.vecdot(scored, scored))
    return squares
